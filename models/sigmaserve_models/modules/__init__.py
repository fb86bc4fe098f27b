"""Building blocks that several families share: encoders, the VAE, and fused layers."""
