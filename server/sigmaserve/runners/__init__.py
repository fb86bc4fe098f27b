"""Runners: each optimizes a model's network for one kind of device, and executes steps with it."""
