"""Top-k on a CPU, without sorting.

Positive floats are in the same order as their bits read as integers. So the k-th largest is found
by bisection, each step a vectorised count, and ReLU comes free.
"""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba import prange
from numpy.typing import NDArray

Array = NDArray[Any]
F = TypeVar("F", bound=Callable[..., Any])
i32 = np.int32
ROWS_AT_ONCE = 32


def compiled(parallel: bool) -> Callable[[F], F]:
    """The decorator that compiles a kernel with numba, and caches it on disk.

    The cache notices changes to the kernel's own file only. After changing a function or constant
    that it imports, delete `__pycache__`.
    """
    # Sums may be reordered, which vectorises them, but NaN and infinity keep their meaning.
    options = {"fastmath": {"reassoc", "contract", "nsz"}, "error_model": "numpy", "cache": True}
    return cast(Callable[[F], F], numba.njit(parallel=parallel, **options))


@compiled(parallel=False)
def cutoff(bits: Array, k: int) -> int:
    """A positive bound that at most k entries exceed, and k reach if k are positive."""
    low, high, middle = 1, 1 << 31, 1
    while high - low > 1:
        count, bound = i32(0), i32(middle)
        for c in range(len(bits)):
            count = i32(count + (bits[c] >= bound))
        if count == k or (count < k and middle == 1):
            return middle
        low, high = (middle, high) if count > k else (low, middle)
        middle = (low + high) >> 1
    return low


@compiled(parallel=False)
def _shortlist(bits: Array, k: int, maxima: Array, places: Array, kept: Array) -> int:
    """Keep the entries that reach the k-th largest among the maxima of interleaved groups."""
    maxima[:] = 0
    for start in range(0, len(bits), len(maxima)):
        part = bits[start : start + len(maxima)]
        for c in range(len(part)):
            maxima[c] = max(maxima[c], part[c])
    bound, count = cutoff(maxima, k), 0
    for c in range(len(bits)):
        if bits[c] >= bound:
            places[count], kept[count] = c, bits[c]
            count += 1
    return count


@compiled(parallel=False)
def choose(bits: Array, k: int, chosen: Array) -> int:
    """Write the places of the k largest positive entries into `chosen` (k + 1,), and count them."""
    bound, count = cutoff(bits, k), 0
    for c in range(len(bits)):
        chosen[count] = c  # overwritten unless it counts, which saves a branch
        count += bits[c] > bound
    for c in range(len(bits) if count < k else 0):
        if bits[c] == bound and count < k:
            chosen[count] = c
            count += 1
    return count


@compiled(parallel=True)
def top_k(bits: Array, indices: Array, values: Array) -> None:
    """Fill (rows, k) zeros with each row's largest positive entries. Of equals, the first wins."""
    (rows, length), k = bits.shape, indices.shape[1]
    groups = max(4 * k, 128)
    for block in prange(-(-rows // ROWS_AT_ONCE)):
        maxima, places = np.empty(groups, i32), np.empty(length, np.int64)
        kept, chosen = np.empty(length, i32), np.empty(k + 1, np.int64)
        for r in range(block * ROWS_AT_ONCE, min(rows, (block + 1) * ROWS_AT_ONCE)):
            long = length >= 4 * groups
            row = kept[: _shortlist(bits[r], k, maxima, places, kept)] if long else bits[r]
            for e in range(choose(row, k, chosen)):
                indices[r, e] = places[chosen[e]] if long else chosen[e]
                values[r, e] = row[chosen[e]]
