"""Parsing and validation of requests, from their fields to an `EngineRequest`."""
