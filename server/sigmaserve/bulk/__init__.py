"""Resumable bulk generation into an output directory."""
