"""The products of `filters` on a CPU.

Projections are kept as (latents · rank, tokens), so that all the work on one latent is in a
few rows. Their tokens are ordered by position and then by stretch, which makes a filter's tap
one shift of a whole row. Each thread has latents or columns of its own, so no sum
depends on the number of threads.
"""

import numpy as np
import torch
from numba import prange
from torch import Tensor

from tempbench.sparse.codes import Codes
from tempbench.sparse.kernels import kernels_for
from tempbench.sparse.numba_selection import Array, compiled

f32 = np.float32
BLOCK = 32
"""Latents that are worked on together."""
TOKENS = 16
"""Tokens that stay in the L1 cache while a block's gradients take them in."""
COLUMNS = 64
"""The decoder works on this many columns at a time, so that a batch's rows stay in the L2 cache."""
PART_FLOATS = 1 << 21
"""The projections are made in parts of this size, which are filtered while still in the cache."""


@compiled(parallel=True)
def _filter(
    projections: Array, filters: Array, bias: Array, stretches: int, first: int, pre: Array
) -> None:
    """Write the pre-activations of these latents into `pre`, from its column `first`."""
    latents, rank, window = filters.shape
    starts, each = len(pre), len(pre) // stretches
    for block in prange(-(-latents // BLOCK)):
        a, b = block * BLOCK, min((block + 1) * BLOCK, latents)
        sums = np.empty((b - a, starts), f32)
        for h in range(a, b):
            total = sums[h - a]
            total[:] = bias[h]
            for r in range(rank):
                row, f = projections[h * rank + r], filters[h, r]
                for t in range(0, window - 3, 4):
                    p0, p1 = row[t * stretches :], row[(t + 1) * stretches :]
                    p2, p3 = row[(t + 2) * stretches :], row[(t + 3) * stretches :]
                    f0, f1, f2, f3 = f[t], f[t + 1], f[t + 2], f[t + 3]
                    for i in range(starts):
                        total[i] += f0 * p0[i] + f1 * p1[i] + f2 * p2[i] + f3 * p3[i]
                for t in range(window // 4 * 4, window):
                    p0, f0 = row[t * stretches :], f[t]
                    for i in range(starts):
                        total[i] += f0 * p0[i]
        for w in range(len(pre)):
            start = np.uint64(w % each * stretches + w // each)
            target = pre[w, first + a : first + b]
            for j in range(len(target)):
                target[j] = sums[j, start]


@compiled(parallel=False)
def _add_tokens(weights: Array, x: Array, grad: Array) -> None:
    """Add weights · x to grad, skipping each four tokens whose weights are all zero.

    Two rows at a time share each load of x. An odd last row is paired with a row of zeros.
    """
    spare = np.zeros(x.shape[1], f32)
    for first in range(0, len(x), TOKENS):
        for j in range(0, len(grad), 2):
            u, v = weights[j], weights[j + 1]
            one, other = grad[j], grad[j + 1] if j + 1 < len(grad) else spare
            for t in range(first, min(first + TOKENS, len(x)), 4):
                u0, u1, u2, u3 = u[t], u[t + 1], u[t + 2], u[t + 3]
                v0, v1, v2, v3 = v[t], v[t + 1], v[t + 2], v[t + 3]
                if u0 or u1 or u2 or u3 or v0 or v1 or v2 or v3:
                    for c in range(len(one)):
                        x0, x1, x2, x3 = x[t, c], x[t + 1, c], x[t + 2, c], x[t + 3, c]
                        one[c] += u0 * x0 + u1 * x1 + u2 * x2 + u3 * x3
                        other[c] += v0 * x0 + v1 * x1 + v2 * x2 + v3 * x3


@compiled(parallel=True)
def _backward(
    x: Array,
    projections: Array,
    filters: Array,
    bounds: Array,
    starts: Array,
    places: Array,
    stretches: np.uint64,
    values: Array,
    d_directions: Array,
    d_filters: Array,
) -> None:
    """Latent h has the entries bounds[h] to bounds[h + 1].

    An entry's window starts at token `starts` of x, and at column `places` of the projections.
    """
    latents, rank, window = filters.shape
    for block in prange(-(-latents // BLOCK)):
        a, b = block * BLOCK, min((block + 1) * BLOCK, latents)
        d_projections = np.zeros(((b - a) * rank + 1, len(x)), f32)
        for h in range(a, b):
            for r in range(rank):
                row, d_row = projections[h * rank + r], d_projections[(h - a) * rank + r]
                f, d_f = filters[h, r], d_filters[h, r]
                for e in range(bounds[h], bounds[h + 1]):
                    start, place, value = np.uint64(starts[e]), np.uint64(places[e]), values[e]
                    for t in range(np.uint64(window)):
                        d_f[t] += value * row[place + t * stretches]
                    for t in range(np.uint64(window)):
                        d_row[start + t] += value * f[t]
        _add_tokens(d_projections, x, d_directions[a * rank : b * rank])


@compiled(parallel=False)
def _atom(directions: Array, taps: Array, h: int, left: int, atom: Array) -> None:
    """Write latent h's atom into `atom` (slots, columns), from column `left`."""
    rank = taps.shape[1]
    atom[:] = 0
    for r in range(rank):
        direction = directions[h * rank + r, left:]
        for s in range(len(atom)):
            tap = taps[h, r, s]
            for c in range(atom.shape[1]):
                atom[s, c] += tap * direction[c]


@compiled(parallel=True)
def _decode(
    bounds: Array, rows: Array, values: Array, directions: Array, taps: Array, out: Array
) -> None:
    """Set `out` (rows, slots, d), building each active atom a tile of columns at a time."""
    count, slots, d = out.shape
    for tile in prange(-(-d // COLUMNS)):
        left, width = tile * COLUMNS, min(COLUMNS, d - tile * COLUMNS)
        sums, flat = np.zeros((count, slots * width), f32), np.empty(slots * width, f32)
        atom = flat.reshape(slots, width)
        for h in range(len(taps)):
            if bounds[h] < bounds[h + 1]:
                _atom(directions, taps, h, left, atom)
            for e in range(bounds[h], bounds[h + 1]):
                row, value = np.uint64(rows[e]), values[e]
                for c in range(len(flat)):
                    sums[row, c] += value * flat[c]
        for i in range(count):
            for s in range(slots):
                target, source = out[i, s, left:], sums[i, s * width :]
                for c in range(width):
                    target[c] = source[c]


@compiled(parallel=True)
def _decode_backward(
    bounds: Array,
    rows: Array,
    values: Array,
    directions: Array,
    taps: Array,
    signal: Array,
    d_values: Array,
    d_directions: Array,
    d_taps: Array,
) -> None:
    """The gradients of `_decode`. `d_values` and `d_taps` get one row for each tile."""
    (count, slots, d), rank = signal.shape, taps.shape[1]
    for tile in prange(len(d_values)):
        left, width = tile * COLUMNS, min(COLUMNS, d - tile * COLUMNS)
        packed = np.empty((count, slots * width), f32)
        for i in range(count):
            for s in range(slots):
                target, source = packed[i, s * width :], signal[i, s, left:]
                for c in range(width):
                    target[c] = source[c]
        flat, d_flat = np.empty(slots * width, f32), np.empty(slots * width, f32)
        atom, d_atom = flat.reshape(slots, width), d_flat.reshape(slots, width)
        for h in range(len(taps)):
            if bounds[h] == bounds[h + 1]:
                continue
            _atom(directions, taps, h, left, atom)
            d_flat[:] = 0
            for e in range(bounds[h], bounds[h + 1]):
                row, value, dot = np.uint64(rows[e]), values[e], f32(0)
                for c in range(len(flat)):
                    dot += packed[row, c] * flat[c]
                    d_flat[c] += value * packed[row, c]
                d_values[tile, e] = dot
            for r in range(rank):
                direction = directions[h * rank + r, left:]
                d_direction = d_directions[h * rank + r, left:]
                for s in range(slots):
                    tap, dot = taps[h, r, s], f32(0)
                    for c in range(width):
                        dot += d_atom[s, c] * direction[c]
                        d_direction[c] += tap * d_atom[s, c]
                    d_taps[tile, h, r, s] = dot


def _by_latent(codes: Codes) -> tuple[Tensor, Array, Array, Array]:
    """The order that sorts the entries by latent, each latent's bounds, and the rows and values."""
    indices, order = codes.indices.int().sort(stable=True)
    bounds = torch.searchsorted(indices, torch.arange(codes.n_latents + 1, dtype=torch.int))
    return order, _array(bounds), _array(codes.rows[order]), _array(codes.values[order])


def decode(codes: Codes, directions: Tensor, taps: Tensor) -> Tensor:
    """Turn codes (rows, latents) into (rows, slots, d), for taps (latents, rank, slots)."""
    out = directions.new_empty(codes.n_rows, taps.shape[2], directions.shape[1])
    _decode(*_by_latent(codes)[1:], _array(directions), _array(taps), out.numpy())
    return out


def decode_backward(
    codes: Codes, directions: Tensor, taps: Tensor, signal: Tensor, d_directions: Tensor
) -> tuple[Tensor, Tensor]:
    """Add the directions' gradient to `d_directions`, and return those of the values and taps."""
    order, bounds, rows, values = _by_latent(codes)
    tiles = -(-directions.shape[1] // COLUMNS)
    dots, d_taps = taps.new_empty(tiles, len(order)), taps.new_zeros(tiles, *taps.shape)
    inputs = bounds, rows, values, _array(directions), _array(taps), _array(signal)
    _decode_backward(*inputs, dots.numpy(), d_directions.numpy(), d_taps.numpy())
    return torch.empty_like(codes.values).index_copy_(0, order, dots.sum(0)), d_taps.sum(0)


def _array(tensor: Tensor) -> Array:
    return tensor.detach().contiguous().numpy()


def forward(
    x: Tensor, directions: Tensor, filters: Tensor, bias: Tensor
) -> tuple[list[Tensor], Tensor]:
    """The projections, in parts of whole latents, and the pre-activations (windows, latents)."""
    (stretches, length, _), (latents, rank, window) = x.shape, filters.shape
    tokens, parts = x.transpose(0, 1).flatten(0, 1), []
    pre = x.new_empty(stretches * (length - window + 1), latents)
    size = max(8, PART_FLOATS // (len(tokens) * rank * BLOCK)) * BLOCK
    for a in range(0, latents, size):
        part = kernels_for(x).product(directions[a * rank : (a + size) * rank], tokens.T)
        own = _array(filters[a : a + size]), _array(bias[a : a + size])
        _filter(_array(part), *own, stretches, a, pre.numpy())
        parts.append(part)
    return parts, pre


def backward(
    x: Tensor, projections: list[Tensor], filters: Tensor, d_pre: Codes, d_directions: Tensor
) -> Tensor:
    """Add the directions' gradient to `d_directions`, and return that of the filters."""
    (_, rank, window), length = filters.shape, x.shape[1]
    each = length - window + 1
    _, bounds, rows, values = _by_latent(d_pre)
    starts, tokens = rows // each * length + rows % each, x.flatten(0, 1)
    places = rows % each * len(x) + rows // each
    tokens = torch.nn.functional.pad(tokens, (0, 0, 0, -len(tokens) % 4))
    d_filters, a = torch.zeros(filters.shape), 0
    for part in projections:
        b = a + len(part) // rank
        targets = d_directions[a * rank : b * rank].numpy(), d_filters[a:b].numpy()
        own = _array(part), _array(filters[a:b]), bounds[a : b + 1]
        _backward(_array(tokens), *own, starts, places, np.uint64(len(x)), values, *targets)
        a = b
    return d_filters
