"""Training data: sources that stream images, and the dataset that caches them on disk."""
