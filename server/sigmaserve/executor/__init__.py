"""Executors: the request queue and the workers that serve it. This module imports nothing, and so never torch."""
