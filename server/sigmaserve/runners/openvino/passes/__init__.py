"""Graph passes over a converted network."""
