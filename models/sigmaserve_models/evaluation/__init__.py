"""Measures how close generated images are to a reference set."""
