"""Cached activations: their format, and how to sample them."""

from tempbench.activations.memory import as_cache

__all__ = ["as_cache"]
