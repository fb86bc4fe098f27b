"""Samplers, schedules and preconditioning. Only `step` and `filters` import torch."""
