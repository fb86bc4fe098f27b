"""`evaluate` and `sweep`."""
