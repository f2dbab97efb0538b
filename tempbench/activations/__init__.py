"""Cached activations: their format, and how to sample them."""

from tempbench.activations.cache import Cache, Row
from tempbench.activations.memory import Activations, as_cache, digest, save

__all__ = ["Activations", "Cache", "Row", "as_cache", "digest", "save"]
