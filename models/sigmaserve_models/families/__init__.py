"""One adapter to the `Model` protocol for each family of checkpoints. Adapters take loaded components."""
