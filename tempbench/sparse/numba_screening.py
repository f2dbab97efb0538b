"""Top-k of the encoder's product, screened in int8.

An int8 product is three or four times as quick as an fp32 one. It gives each pre-activation a lower
and an upper bound. A latent whose upper bound is below the k-th largest lower bound cannot be
kept. The others, the candidates, are computed again in fp32, and the k largest of those are kept.

The bounds are statistical: they take rounding errors to be independent of the other factor.
`benchmarks/screening.py` counts how often the result differs from that of the fp32 product.
"""

from typing import NamedTuple

import numpy as np
import torch
from numba import prange

from tempbench.sparse import numba_int8
from tempbench.sparse.numba_int8 import BLOCK, LANE_NORM, LARGEST_WEIGHT
from tempbench.sparse.numba_selection import Array, choose, compiled, cutoff
from tempbench.sparse.numba_tiles import FEATURES

f32, i32 = np.float32, np.int32
SIGMAS = 3.0
"""Each bound is this many standard deviations from the estimate."""
GROUPS = 8
"""The k-th largest lower bound is estimated, from below, by the maxima of GROUPS · k groups."""
ON_AVX2 = "+avx2" in FEATURES and "+avx512f" not in FEATURES
"""Whether the product is `numba_int8`'s, which needs smaller numbers than torch's."""


class Rounded(NamedTuple):
    """A matrix in int8, and a number for each of its rows."""

    values: Array
    step: Array
    """What one unit of `values` is worth."""
    norm: Array
    error: Array
    """A bound on the product of the rounding errors with a unit vector."""
    offset: Array
    """The row's product with the batch's mean, for a weight."""


@compiled(parallel=False)
def _columns(x: Array) -> tuple[Array, Array]:
    """The mean and the standard deviation (width,) of each column of x."""
    total, squares = np.zeros(x.shape[1], f32), np.zeros(x.shape[1], f32)
    for r in range(len(x)):
        for c in range(len(total)):
            total[c] += x[r, c]
    mean = total / f32(len(x))
    for r in range(len(x)):
        for c in range(len(total)):
            squares[c] += (x[r, c] - mean[c]) * (x[r, c] - mean[c])
    return mean, np.sqrt(squares / f32(len(x)))


@compiled(parallel=False)
def _least_step(row: Array) -> np.float32:
    """The step at which the row, once rounded, has at most LANE_NORM in each lane of each block."""
    most = f32(0)
    for start in range(0, len(row), BLOCK):
        block, both, odd = row[start : start + BLOCK], f32(0), f32(0)
        for c in range(len(block)):
            both += block[c] * block[c]
            odd += block[c] * block[c] * f32(i32(c) >> 1 & 1)
        most = max(most, odd, both - odd)
    # Rounding adds at most 0.5 to each of a lane's entries.
    return f32(np.sqrt(most) / f32(LANE_NORM - 0.5 * (BLOCK / 2) ** 0.5))


@compiled(parallel=True)
def _round(
    matrix: Array,
    centre: Array,
    scale: Array,
    mean: Array,
    limit: int,
    lanes: bool,
    out: Array,
    about: Array,
) -> None:
    """Fill `out` with the values of `_rounded`, and `about` (4, rows) with its other fields."""
    width = matrix.shape[1]
    for r in prange(len(matrix)):
        row, largest, square, offset = np.empty(width, f32), i32(0), f32(0), f32(0)
        for c in range(width):
            row[c] = value = (matrix[r, c] - centre[c]) * scale[c]
            largest = max(largest, f32(abs(value)).view(i32))
            square += value * value
            offset += matrix[r, c] * mean[c]
        step = max(i32(largest).view(f32), f32(1e-30)) / f32(limit)
        step = max(step, _least_step(row)) if lanes else step
        inverse, lost, zeros = f32(1) / step, f32(0), i32(0)
        for c in range(width):
            scaled = row[c] * inverse
            nearest = np.rint(scaled)
            out[r, c] = i32(nearest)
            lost += (scaled - nearest) * (scaled - nearest)
            zeros = i32(zeros + ((nearest == 0) & (scaled != 0)))
        # Where a few huge entries round most others to zero, the errors are those entries
        # themselves, and line up with the other factor. Then only the worst case is safe.
        error = np.sqrt(lost) if 2 * zeros > width else f32(SIGMAS / 12**0.5)
        about[0, r], about[1, r] = step, np.sqrt(square)
        about[2, r], about[3, r] = error * step, offset


def _rounded(matrix: Array, centre: Array, scale: Array, mean: Array, limit: int) -> Rounded:
    """Round each row of (matrix − centre) · scale to integers within ±limit, by its own step."""
    values, about = torch.empty(matrix.shape, dtype=torch.int8), np.empty((4, len(matrix)), f32)
    _round(matrix, centre, scale, mean, limit, ON_AVX2, values.numpy(), about)
    return Rounded(values.numpy(), *about)


@compiled(parallel=False)
def _bounds(scores: Array, r: int, x: Rounded, w: Rounded, sign: int, out: Array) -> None:
    """Write row r's lower bounds (sign −1) or upper bounds (sign 1) into `out` (latents,)."""
    step, error, norm = x.step[r], x.error[r], x.norm[r]
    steps, errors, norms, offsets = w.step, w.error, w.norm, w.offset
    for j in range(len(out)):
        estimate = f32(scores[r, j]) * steps[j] * step + offsets[j]
        one, other = error * norms[j], norm * errors[j]
        # At least √(one² + other²), as the two errors are independent.
        out[j] = estimate + f32(sign) * (max(one, other) + f32(0.415) * min(one, other))


@compiled(parallel=True)
def _mark(scores: Array, x: Rounded, w: Rounded, k: int, whole_batch: bool, marks: Array) -> None:
    """Set `marks` (rows, latents) to whether each latent is a candidate."""
    rows, latents = scores.shape
    groups = min(latents, max(GROUPS * k, 128))
    maxima = np.zeros((rows, groups), i32)
    for r in prange(rows):
        lower, best = np.empty(latents, f32), maxima[r]
        _bounds(scores, r, x, w, -1, lower)
        for start in range(0, latents, groups):
            part = lower.view(i32)[start : start + groups]
            for j in range(len(part)):
                best[j] = max(best[j], part[j])
    shared = cutoff(maxima.ravel(), k * rows) if whole_batch else 0
    for r in prange(rows):
        upper, bar = np.empty(latents, f32), i32(shared if whole_batch else cutoff(maxima[r], k))
        _bounds(scores, r, x, w, 1, upper)
        bits, row = upper.view(i32), marks[r]
        for j in range(latents):
            row[j] = bits[j] >= bar


def candidates(
    x: Array, weight: Array, bias: Array, k: int, whole_batch: bool, scores: torch.Tensor
) -> Array | None:
    """The candidates' places in the flattened (rows, latents) product, in rising order.

    It overwrites `scores`, an int32 tensor of that shape. None means that an input is not finite.
    """
    # A large mean or a few large columns would use up the eight bits. So the mean moves to the
    # bias, and the two factors share the columns' sizes equally.
    mean, deviation = _columns(x)
    if not np.isfinite(deviation).all():
        return None
    scale, nothing = np.sqrt(deviation + f32(1e-20)), np.zeros_like(mean)
    small_x = _rounded(x, mean, 1 / scale, nothing, 127)
    small_w = _rounded(weight, nothing, scale, mean, LARGEST_WEIGHT if ON_AVX2 else 127)
    small_w = small_w._replace(offset=small_w.offset + bias)
    if not np.isfinite([small_w.norm, small_w.offset]).all():
        return None
    if ON_AVX2:
        numba_int8.product(small_x.values, small_w.values, scores.numpy())
    else:
        a, b = torch.from_numpy(small_x.values), torch.from_numpy(small_w.values)
        torch._int_mm(a, b.T, out=scores)
    marks = torch.empty(scores.shape, dtype=torch.bool).numpy()
    _mark(scores.numpy(), small_x, small_w, k, whole_batch, marks)
    return np.flatnonzero(marks)


@compiled(parallel=False)
def keep(starts: Array, places: Array, bits: Array, kept: Array, values: Array) -> None:
    """Fill (groups, k) zeros with the places and values of each group's k largest candidates."""
    chosen = np.empty(kept.shape[1] + 1, np.int64)
    for g in range(len(kept)):
        group = bits[starts[g] : starts[g + 1]]
        for e in range(choose(group, kept.shape[1], chosen)):
            kept[g, e], values[g, e] = places[starts[g] + chosen[e]], group[chosen[e]]
