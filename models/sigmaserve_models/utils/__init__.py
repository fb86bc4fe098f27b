"""Errors, file writing and image decoding. No module here imports torch."""
