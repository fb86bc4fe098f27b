"""Fitting a sampler table to one model. It needs no data set and does not change the weights."""
