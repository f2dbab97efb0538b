"""The optimiser's two passes on a CPU. One thread does each row."""

import numpy as np
from numba import prange

from tempbench.sparse.kernels import BETA1, BETA2, EPS, LEAST_MEAN, LEAST_SQUARE, MIXER, STRIDE
from tempbench.sparse.numba_selection import Array, compiled

f32, u32 = np.float32, np.uint32


@compiled(parallel=True)
def measure(weight: Array, grad: Array, project: bool, unscale: np.float32, out: Array) -> None:
    """Write the result of `Kernels.measure` into `out` (2, rows)."""
    for j in prange(len(grad)):
        w, g = weight[j], grad[j]
        square, along = f32(0), f32(0)
        for c in range(len(g)):
            square += (g[c] * unscale) * (g[c] * unscale)
        if project and square != 0:
            for c in range(len(g)):
                along += g[c] * unscale * w[c]
        out[0, j], out[1, j] = square, along


@compiled(parallel=False)
def squared_norm(measured: Array) -> float:
    """The result of `Kernels.squared_norm`, for the measures (2, rows) of all parameters."""
    return float(np.maximum(measured[0] - measured[1] * measured[1], f32(0)).sum())


@compiled(parallel=False)
def _update_row(
    w: Array, g: Array, m: Array, v: Array, along: np.float32, factors: Array, normalise: bool
) -> None:
    """Do `Kernels.update` on one row of the weight, its gradient and its two moments."""
    unscale, clip, rate, correction = factors[0], factors[1], factors[2], factors[3]
    norm = f32(0)
    for c in range(len(w)):
        step = (g[c] * unscale - along * w[c]) * clip
        first = f32(BETA1) * m[c] + f32(1 - BETA1) * step
        second = f32(BETA2) * v[c] + f32(1 - BETA2) * step * step
        first = first if abs(first) > f32(LEAST_MEAN) else f32(0)
        second = second if second > f32(LEAST_SQUARE) else f32(0)
        moved = w[c] - rate * first / (np.sqrt(second) * correction + f32(EPS))
        w[c], g[c], m[c], v[c] = moved, 0, first, second
        norm += moved * moved
    if normalise:
        shrink = f32(1) / max(np.sqrt(norm), f32(EPS))
        for c in range(len(w)):
            w[c] *= shrink


@compiled(parallel=True)
def update(
    weight: Array,
    grad: Array,
    mean: Array,
    square: Array,
    along: Array,
    factors: Array,
    normalise: bool,
) -> None:
    """Do `Kernels.update` in one pass over the matrices, for finite gradients."""
    for j in prange(len(grad)):
        _update_row(weight[j], grad[j], mean[j], square[j], along[j], factors, normalise)


@compiled(parallel=True)
def update_rounded(
    weight: Array,
    grad: Array,
    mean: Array,
    square: Array,
    along: Array,
    factors: Array,
    normalise: bool,
    updates: int,
) -> None:
    """Do `update` for moments in bf16, which are given as uint16."""
    width = grad.shape[1]
    for j in prange(len(grad)):
        m, v = np.empty(width, u32), np.empty(width, u32)
        for c in range(width):
            m[c], v[c] = u32(mean[j, c]) << 16, u32(square[j, c]) << 16
        _update_row(weight[j], grad[j], m.view(f32), v.view(f32), along[j], factors, normalise)
        first = np.int64(j) * width + updates * STRIDE
        for c in range(width):
            bits = u32(first + c)
            bits = u32(u32(bits ^ bits >> 16) * u32(MIXER))
            bits = u32(u32(bits ^ bits >> 16) * u32(MIXER))
            bits = u32(bits ^ bits >> 16)
            mean[j, c] = u32(m[c] + (bits & 0xFFFF)) >> 16
            square[j, c] = u32(v[c] + (bits >> 16)) >> 16
