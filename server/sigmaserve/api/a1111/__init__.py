"""A1111's API, as its clients use it. This module imports nothing, because image processes import the package."""
