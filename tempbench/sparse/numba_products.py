"""The sparse products on a CPU.

They walk the atoms in order, so the weights stream past once, and work on a tile of columns at a
time, so the rows that they revisit stay in the L2 cache. One thread does each tile, so no sum
depends on the number of threads.
"""

from typing import NamedTuple

import numpy as np
from numba import prange

from tempbench.sparse.numba_selection import Array, compiled
from tempbench.sparse.numba_tiles import (
    TILE,
    add_scaled,
    dot,
    load,
    load_part,
    prefetch,
    store,
    store_part,
    zeros,
)

f32 = np.float32
AHEAD = 12
"""How many atoms ahead to fetch. The CPU does not foresee reads that are a whole row apart."""


class ByAtom(NamedTuple):
    """The non-zero entries of some codes, sorted by atom."""

    atoms: Array
    """The atoms that have any entry, and then AHEAD zeros."""
    starts: Array
    """Where each of those atoms' entries start, and where the last one's end."""
    order: Array
    """Each entry's place in the codes."""
    rows: Array
    values: Array


@compiled(parallel=False)
def by_atom(rows: Array, indices: Array, values: Array, first: int, last: int) -> ByAtom:
    """Sort the non-zero entries of atoms `first` to `last`, by counting."""
    live, total = np.empty(len(values) + 1, np.uint32), 0
    for e in range(len(values)):
        live[total] = e  # overwritten unless it counts, which saves a branch
        total += (values[e] != 0) & (first <= indices[e]) & (indices[e] < last)
    counts = np.zeros(last - first, np.uint32)
    for e in live[:total]:
        counts[indices[e] - first] += 1
    atoms, starts = np.zeros(len(counts) + AHEAD, np.int64), np.zeros(len(counts) + 1, np.uint32)
    free, used = np.empty_like(counts), 0
    for j in range(len(counts)):
        if counts[j]:
            atoms[used], free[j] = first + j, starts[used]
            starts[used + 1] = starts[used] + counts[j]
            used += 1
    order, sorted_rows = np.empty(total, np.uint32), np.empty(total, np.uint32)
    sorted_values = np.empty(total, f32)
    for e in live[:total]:
        place = free[indices[e] - first]
        order[place], sorted_rows[place], sorted_values[place] = e, rows[e], values[e]
        free[indices[e] - first] = place + 1
    return ByAtom(atoms[: used + AHEAD], starts[: used + 1], order, sorted_rows, sorted_values)


@compiled(parallel=False)
def _blank(rows: int) -> Array:
    """An empty matrix (rows, TILE) that starts at a cache line, so that no load spans two lines."""
    memory = np.empty(rows * TILE + 16, f32)
    skip = np.int64(64 - memory.ctypes.data % 64) // 4
    return memory[skip : skip + rows * TILE].reshape(rows, TILE)


@compiled(parallel=False)
def _pack(matrix: Array, start: int, count: int) -> Array:
    """A copy (rows, TILE) of `count` columns of a matrix, padded with zeros."""
    packed = _blank(len(matrix))
    for r in range(len(matrix)):
        prefetch(matrix, r + AHEAD, start)
        store(packed, r, 0, load_part(matrix, r, start, count))
    return packed


@compiled(parallel=True)
def combine(entries: ByAtom, weight: Array, left: int, out: Array) -> None:
    """Set `out` (rows, columns) to codes · weight[:, left:]."""
    atoms, starts, _, rows, values = entries
    for t in prange(-(-out.shape[1] // TILE)):
        start = int(np.int64(t)) * TILE
        count, sums = min(TILE, out.shape[1] - start), _blank(len(out))
        for r in range(len(out)):
            store(sums, r, 0, zeros())
        for j in range(len(starts) - 1):
            prefetch(weight, atoms[j + AHEAD], left + start)
            atom = load_part(weight, atoms[j], left + start, count)
            for e in range(starts[j], starts[j + 1]):
                store(sums, rows[e], 0, add_scaled(load(sums, rows[e], 0), values[e], atom))
        for r in range(len(out)):
            prefetch(out, r + AHEAD, start)
            store_part(out, r, start, count, load(sums, r, 0))


@compiled(parallel=True)
def spread(
    entries: ByAtom, signal: Array, grad: Array, weight: Array, left: int, dots: Array
) -> None:
    """Add codesᵀ · signal to grad[:, left:], and set `dots`. Either may be empty, to leave it out.

    `dots` (tiles, entries) gets each entry's atom times its row of `signal`, within each tile.
    """
    atoms, starts, _, rows, values = entries
    with_grad, with_dots = len(grad) > 0, dots.shape[1] > 0
    for t in prange(len(dots)):
        start = int(np.int64(t)) * TILE
        count, column = min(TILE, signal.shape[1] - start), left + start
        packed, own_dots = _pack(signal, start, count), dots[t]
        for j in range(len(starts) - 1):
            # One loop for both would need more registers than AVX2 has.
            if with_grad:
                prefetch(grad, atoms[j + AHEAD], column)
                sums = load_part(grad, atoms[j], column, count)
                for e in range(starts[j], starts[j + 1]):
                    sums = add_scaled(sums, values[e], load(packed, rows[e], 0))
                store_part(grad, atoms[j], column, count, sums)
            if with_dots:
                prefetch(weight, atoms[j + AHEAD], column)
                atom = load_part(weight, atoms[j], column, count)
                for e in range(starts[j], starts[j + 1]):
                    own_dots[e] = dot(atom, load(packed, rows[e], 0))


@compiled(parallel=False)
def to_dense(rows: Array, indices: Array, values: Array, n_rows: int, latents: int) -> Array:
    """The result of `Codes.to_dense`, as (n_rows, latents)."""
    dense = np.zeros((n_rows, latents), f32)
    for e in range(len(values)):
        dense[np.uint64(rows[e]), np.uint64(indices[e])] += values[e]
    return dense


@compiled(parallel=False)
def pick(rows: Array, indices: Array, values: Array, dense: Array) -> Array:
    """(entries,): what `dense` holds at the place of each non-zero entry, and zero for the rest."""
    picked = np.empty(len(values), f32)
    for e in range(len(values)):
        found = dense[np.uint64(rows[e]), np.uint64(indices[e])]
        picked[e] = found if values[e] != 0 else f32(0)
    return picked


@compiled(parallel=False)
def sum_tiles(entries: ByAtom, dots: Array, count: int) -> Array:
    """(count,): the `dots` that `spread` gave, summed over tiles and in the order of the codes."""
    sums, result = np.zeros(dots.shape[1], f32), np.zeros(count, f32)
    for t in range(len(dots)):
        for e in range(len(sums)):
            sums[e] += dots[t, e]
    for e in range(len(sums)):
        result[entries.order[e]] = sums[e]
    return result
