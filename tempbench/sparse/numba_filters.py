"""The encoder of `filters` on a CPU.

Projections are kept as (latents · rank, tokens), with the stretches laid end to end, so that all
the work on one latent is in a few rows. Each thread has latents of its own, so no sum depends on
the number of threads.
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
PART_FLOATS = 1 << 21
"""The projections are made in parts of this size, which are filtered while still in the cache."""


@compiled(parallel=True)
def _filter(
    projections: Array, filters: Array, bias: Array, length: int, first: int, pre: Array
) -> None:
    """Write the pre-activations of these latents into `pre`, from its column `first`."""
    latents, rank, window = filters.shape
    starts, each = projections.shape[1] - window + 1, length - window + 1
    for block in prange(-(-latents // BLOCK)):
        a, b = block * BLOCK, min((block + 1) * BLOCK, latents)
        sums = np.empty((b - a, starts), f32)
        for h in range(a, b):
            total = sums[h - a]
            total[:] = bias[h]
            for r in range(rank):
                row, f = projections[h * rank + r], filters[h, r]
                for t in range(0, window - 3, 4):
                    p0, p1, p2, p3 = row[t:], row[t + 1 :], row[t + 2 :], row[t + 3 :]
                    f0, f1, f2, f3 = f[t], f[t + 1], f[t + 2], f[t + 3]
                    for i in range(starts):
                        total[i] += f0 * p0[i] + f1 * p1[i] + f2 * p2[i] + f3 * p3[i]
                for t in range(window // 4 * 4, window):
                    p0, f0 = row[t:], f[t]
                    for i in range(starts):
                        total[i] += f0 * p0[i]
        for w in range(len(pre)):
            start, target = np.uint64(w // each * length + w % each), pre[w, first + a : first + b]
            for j in range(len(target)):
                target[j] = sums[j, start]


@compiled(parallel=False)
def _add_tokens(weights: Array, x: Array, grad: Array) -> None:
    """Add weights · x to grad, skipping each four tokens whose weights are all zero."""
    for first in range(0, len(x), TOKENS):
        for j in range(len(grad)):
            target, w = grad[j], weights[j]
            for t in range(first, min(first + TOKENS, len(x)), 4):
                w0, w1, w2, w3 = w[t], w[t + 1], w[t + 2], w[t + 3]
                if abs(w0) + abs(w1) + abs(w2) + abs(w3) != 0:
                    x0, x1, x2, x3 = x[t], x[t + 1], x[t + 2], x[t + 3]
                    for c in range(len(target)):
                        target[c] += w0 * x0[c] + w1 * x1[c] + w2 * x2[c] + w3 * x3[c]


@compiled(parallel=True)
def _backward(
    x: Array,
    projections: Array,
    filters: Array,
    bounds: Array,
    starts: Array,
    values: Array,
    d_directions: Array,
    d_filters: Array,
) -> None:
    """Latent h has the entries bounds[h] to bounds[h + 1]: a window's first token, and a value."""
    latents, rank, window = filters.shape
    for block in prange(-(-latents // BLOCK)):
        a, b = block * BLOCK, min((block + 1) * BLOCK, latents)
        d_projections = np.zeros(((b - a) * rank, len(x)), f32)
        for h in range(a, b):
            for r in range(rank):
                row, d_row = projections[h * rank + r], d_projections[(h - a) * rank + r]
                f, d_f = filters[h, r], d_filters[h, r]
                for e in range(bounds[h], bounds[h + 1]):
                    start, value = np.uint64(starts[e]), values[e]
                    for t in range(np.uint64(window)):
                        d_f[t] += value * row[start + t]
                        d_row[start + t] += value * f[t]
        _add_tokens(d_projections, x, d_directions[a * rank : b * rank])


def _array(tensor: Tensor) -> Array:
    return tensor.detach().contiguous().numpy()


def forward(
    x: Tensor, directions: Tensor, filters: Tensor, bias: Tensor
) -> tuple[list[Tensor], Tensor]:
    """The projections, in parts of whole latents, and the pre-activations (windows, latents)."""
    (stretches, length, _), (latents, rank, window) = x.shape, filters.shape
    tokens, parts = x.flatten(0, 1), []
    pre = x.new_empty(stretches * (length - window + 1), latents)
    size = max(8, PART_FLOATS // (len(tokens) * rank * BLOCK)) * BLOCK
    for a in range(0, latents, size):
        part = kernels_for(x).product(directions[a * rank : (a + size) * rank], tokens.T)
        own = _array(filters[a : a + size]), _array(bias[a : a + size])
        _filter(_array(part), *own, length, a, pre.numpy())
        parts.append(part)
    return parts, pre


def backward(
    x: Tensor, projections: list[Tensor], filters: Tensor, d_pre: Codes, d_directions: Tensor
) -> Tensor:
    """Add the directions' gradient to `d_directions`, and return that of the filters."""
    (latents, rank, window), length = filters.shape, x.shape[1]
    each = length - window + 1
    indices, order = d_pre.indices.sort(stable=True)
    bounds = _array(torch.searchsorted(indices, torch.arange(latents + 1)))
    starts = _array((d_pre.rows // each * length + d_pre.rows % each)[order])
    values, tokens = _array(d_pre.values[order]), x.flatten(0, 1)
    tokens = torch.nn.functional.pad(tokens, (0, 0, 0, -len(tokens) % 4))
    d_filters, a = torch.zeros(filters.shape), 0
    for part in projections:
        b = a + len(part) // rank
        targets = d_directions[a * rank : b * rank].numpy(), d_filters[a:b].numpy()
        own = _array(part), _array(filters[a:b]), bounds[a : b + 1]
        _backward(_array(tokens), *own, starts, values, *targets)
        a = b
    return d_filters
