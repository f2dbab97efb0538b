"""Cached activations: their format, and how to sample them."""
