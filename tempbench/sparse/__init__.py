"""Sparse codes, and the operations that make and use them."""

from tempbench.sparse.codes import Codes

__all__ = ["Codes"]
