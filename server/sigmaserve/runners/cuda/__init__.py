"""The CUDA device: streams, graphs and compilation."""
