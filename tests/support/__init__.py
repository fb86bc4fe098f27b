"""Oracles, test models and real servers for the tests."""
