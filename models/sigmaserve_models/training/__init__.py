"""Trains a denoiser with the same sigma distributions and preconditioning that sampling uses."""
