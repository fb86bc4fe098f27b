"""The synchronous engine: add requests, abort them, and step. It is independent of processes and HTTP."""

from sigmaserve.engine.engine import Engine

__all__ = ["Engine"]
