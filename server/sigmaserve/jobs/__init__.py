"""Durable jobs: requests that are committed to a database, and run by whichever replica claims them."""
