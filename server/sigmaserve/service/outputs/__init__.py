"""Image files, their metadata, and the response schemas."""
