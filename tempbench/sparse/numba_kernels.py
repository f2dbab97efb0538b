"""The kernels on a CPU.

Both sparse products walk the atoms in order, so the weights stream past once, and work on a
tile of columns at a time, so the rows that they revisit stay in the L2 cache. Tiles do not
depend on the number of threads, and so neither does any sum.
"""

import threading
from typing import cast

import numba
import numpy as np
import torch
from llvmlite.binding import get_host_cpu_name
from numba import prange
from torch import Tensor

from tempbench.sparse.codes import Codes
from tempbench.sparse.kernels import BETA1, BETA2, EPS, Block, Kernels, Parameter
from tempbench.sparse.numba_selection import Array, compiled, top_k

ByAtom = tuple[Array, Array, Array, Array]
f32 = np.float32

TILE = 256
LARGE_FLOATS = 1 << 22
"""Fresh arrays above this size cost page faults at every step."""
LARGE_PRODUCT = 1 << 24
"""From this many multiplications up, oneDNN is worth its overhead."""
SMALL_WEIGHT = 1 << 16
"""A toy's weights stay in the cache in any order, so its entries need no sorting."""
ONEDNN = (
    get_host_cpu_name().startswith("znver")
    and torch.backends.cpu.get_cpu_capability() == "AVX512"
    and torch.backends.mkldnn.is_available()
)
"""Whether to use oneDNN, which beats torch's MKL only on AMD processors with AVX-512."""


@compiled(parallel=False)
def _by_atom(rows: Array, indices: Array, values: Array, first: int, last: int) -> ByAtom:
    """Sort the non-zero entries by atom, padding each atom's with zeros to a multiple of four.

    Returns each atom's start, and for each place its entry (−1 for padding), row and value.
    """
    counts = np.zeros(last - first + 1, np.int64)
    for e in range(len(values)):
        if values[e] != 0 and first <= indices[e] < last:
            counts[indices[e] - first + 1] += 1
    starts = np.cumsum((counts + 3) // 4 * 4)
    free, order = starts.copy(), np.full(starts[-1], -1)
    sorted_rows, sorted_values = np.zeros(starts[-1], np.uint32), np.zeros(starts[-1], f32)
    for e in range(len(values)):
        if values[e] != 0 and first <= indices[e] < last:
            place = free[indices[e] - first]
            order[place], sorted_rows[place], sorted_values[place] = e, rows[e], values[e]
            free[indices[e] - first] += 1
    return starts, order, sorted_rows, sorted_values


@compiled(parallel=True)
def _combine(
    starts: Array, rows: Array, values: Array, weight: Array, left: int, out: Array
) -> None:
    """Set `out` (rows, columns) to codes · weight[:, left:], for entries sorted by atom."""
    for t in prange(-(-out.shape[1] // TILE)):
        a, b = t * TILE, min((t + 1) * TILE, out.shape[1])
        sums = np.zeros((len(out), b - a), f32)
        for j in range(len(starts) - 1):
            atom = weight[j, left + a : left + b]
            for e in range(starts[j], starts[j + 1]):
                r, v = rows[e], values[e]
                if v == 0:
                    break
                for c in range(len(atom)):
                    sums[r, c] += v * atom[c]
        for i in range(len(out)):
            target = out[i, a:b]
            for c in range(len(target)):
                target[c] = sums[i, c]


@compiled(parallel=True)
def _spread(
    starts: Array,
    rows: Array,
    values: Array,
    signal: Array,
    grad: Array,
    weight: Array,
    left: int,
    dots: Array,
) -> None:
    """Add codesᵀ · signal to grad[:, left:], for entries sorted by atom.

    Unless it is empty, `dots` (tiles, entries) gets each entry's atom times its row of `signal`.
    """
    for t in prange(len(dots)):
        a, b = t * TILE, min((t + 1) * TILE, signal.shape[1])
        packed = np.empty((len(signal), b - a), f32)
        for i in range(len(signal)):
            source = signal[i, a:b]
            for c in range(len(source)):
                packed[i, c] = source[c]
        for j in range(len(starts) - 1):
            atom, target = weight[j, left + a : left + b], grad[j, left + a : left + b]
            # Four entries at a time share each load of the atom and store of its gradient.
            for e in range(starts[j], starts[j + 1], 4):
                r0, r1, r2, r3 = rows[e], rows[e + 1], rows[e + 2], rows[e + 3]
                v0, v1, v2, v3 = values[e], values[e + 1], values[e + 2], values[e + 3]
                for c in range(len(atom)):
                    target[c] += (
                        v0 * packed[r0, c]
                        + v1 * packed[r1, c]
                        + v2 * packed[r2, c]
                        + v3 * packed[r3, c]
                    )
                if dots.shape[1]:
                    d0 = d1 = d2 = d3 = f32(0)
                    for c in range(len(atom)):
                        d0 += packed[r0, c] * atom[c]
                        d1 += packed[r1, c] * atom[c]
                        d2 += packed[r2, c] * atom[c]
                        d3 += packed[r3, c] * atom[c]
                    dots[t, e], dots[t, e + 1], dots[t, e + 2], dots[t, e + 3] = d0, d1, d2, d3


@compiled(parallel=False)
def _add_rows(targets: Array, sources: Array, values: Array, matrix: Array, out: Array) -> None:
    """For each entry, add its value times row `source` of the matrix to row `target` of `out`."""
    for e in range(len(values)):
        value, target, source = values[e], np.uint64(targets[e]), np.uint64(sources[e])
        for c in range(out.shape[1] if value != 0 else 0):
            out[target, c] += value * matrix[source, c]


@compiled(parallel=False)
def _dot_rows(rows: Array, indices: Array, values: Array, signal: Array, weight: Array) -> Array:
    """(entries,): the product of each non-zero entry's atom with its row of `signal`."""
    dots = np.empty_like(values)
    for e in range(len(values)):
        row, atom, dot = np.uint64(rows[e]), np.uint64(indices[e]), f32(0)
        for c in range(weight.shape[1] if values[e] != 0 else 0):
            dot += signal[row, c] * weight[atom, c]
        dots[e] = dot
    return dots


@compiled(parallel=True)
def _measure(weight: Array, grad: Array, project: bool, unscale: np.float32, out: Array) -> None:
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


@compiled(parallel=True)
def _update(
    weight: Array,
    grad: Array,
    mean: Array,
    square: Array,
    along: Array,
    factors: Array,
    normalise: bool,
) -> None:
    """Do `Kernels.update` in one pass over the matrices, for finite gradients."""
    unscale, clip, rate, correction = factors[0], factors[1], factors[2], factors[3]
    for j in prange(len(grad)):
        w, g, m, v, parallel = weight[j], grad[j], mean[j], square[j], along[j]
        norm = f32(0)
        for c in range(len(w)):
            step = (g[c] * unscale - parallel * w[c]) * clip
            first = f32(BETA1) * m[c] + f32(1 - BETA1) * step
            second = f32(BETA2) * v[c] + f32(1 - BETA2) * step * step
            # An idle atom's moments decay to subnormal numbers, on which many CPUs are slow.
            first = first if abs(first) > f32(1e-30) else f32(0)
            second = second if second > f32(1e-35) else f32(0)
            moved = w[c] - rate * first / (np.sqrt(second) * correction + f32(EPS))
            w[c], g[c], m[c], v[c] = moved, 0, first, second
            norm += moved * moved
        if normalise:
            shrink = f32(1) / max(np.sqrt(norm), f32(EPS))
            for c in range(len(w)):
                w[c] *= shrink


def _array(tensor: Tensor) -> Array:
    return tensor.detach().contiguous().numpy()


def _crowded(codes: Codes, weight: Tensor) -> bool:
    """Whether so many latents are active that a dense product is the quicker.

    A sparse entry costs about as much as six dense ones, and 150 columns' worth to find.
    """
    return codes.n_rows * weight.numel() < 6 * len(codes.values) * (weight.shape[1] + 150)


def _sparse_toy(codes: Codes, weight: Tensor, block: Block) -> bool:
    """Whether the codes are sparse and the whole weight is small enough to skip sorting."""
    sparse = 2 * codes.values.numel() <= codes.n_rows * codes.n_latents
    return sparse and weight.numel() <= SMALL_WEIGHT and block == Block()


def _entries(codes: Codes) -> tuple[Array, Array, Array]:
    return _array(codes.rows), _array(codes.indices), _array(codes.values)


def _sorted(codes: Codes, block: Block) -> ByAtom:
    first, last, _ = block.atoms.indices(codes.n_latents)
    return _by_atom(*_entries(codes), first, last)


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    suits = ONEDNN and not torch.is_autocast_enabled("cpu")
    if not suits or len(x) * weight.numel() < LARGE_PRODUCT:
        return torch.nn.functional.linear(x, weight, bias)
    return cast(Tensor, torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], ""))


class NumbaKernels(Kernels, threading.local):
    """The compiled CPU kernels. Each Python thread has a scratch buffer of its own."""

    def __init__(self) -> None:
        self._scratch = torch.empty(0, dtype=torch.float32, device="cpu")
        self._threads = 0
        self._follow_torch()

    def _follow_torch(self) -> None:
        """Give numba as many threads as torch has."""
        if (threads := torch.get_num_threads()) != self._threads:
            numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
            # Starting numba's threads resets the OpenMP thread count that it shares with torch.
            torch.set_num_threads(threads)
            self._threads = threads

    def product(self, a: Tensor, b: Tensor) -> Tensor:
        return _linear(a, b.T)

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        self._follow_torch()
        size = max(256, LARGE_FLOATS // len(weight))
        if len(x) <= size or torch.is_autocast_enabled("cpu"):
            return _linear(x, weight, bias)
        floats = len(x) * len(weight)
        if len(self._scratch) < floats:  # not resize_, which fails once NumPy has seen the memory
            with torch.inference_mode(False):
                self._scratch = self._scratch.new_empty(floats)
        out = self._scratch[:floats].view(len(x), len(weight))
        if not ONEDNN:
            return torch.addmm(bias, x, weight.T, out=out)
        for part, target in zip(x.split(size), out.split(size), strict=True):
            target.copy_(_linear(part, weight, bias))
        return out

    def largest(self, scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
        values, indices = np.zeros((len(scores), k), f32), np.zeros((len(scores), k), np.int64)
        top_k(_array(scores).view(np.int32), indices, values.view(np.int32))
        return torch.from_numpy(values), torch.from_numpy(indices)

    def combine(self, codes: Codes, weight: Tensor, block: Block) -> Tensor:
        if _sparse_toy(codes, weight, block):
            out = weight.new_zeros(codes.n_rows, weight.shape[1])
            _add_rows(*_entries(codes), _array(weight), out.numpy())
            return out
        if _crowded(codes, weight):
            return super().combine(codes, weight, block)
        starts, _, rows, values = _sorted(codes, block)
        left, right, _ = block.columns.indices(weight.shape[1])
        out = weight.new_empty(codes.n_rows, right - left)
        _combine(starts, rows, values, _array(weight[block.atoms]), left, out.numpy())
        return out

    def spread(
        self, codes: Codes, signal: Tensor, grad: Tensor, block: Block, weight: Tensor | None
    ) -> Tensor | None:
        if _sparse_toy(codes, grad, block):
            (rows, indices, values), signals = _entries(codes), _array(signal)
            _add_rows(indices, rows, values, signals, grad.numpy())
            if weight is None:
                return None
            return torch.from_numpy(_dot_rows(rows, indices, values, signals, _array(weight)))
        if _crowded(codes, grad):
            return super().spread(codes, signal, grad, block, weight)
        starts, order, rows, values = _sorted(codes, block)
        left, _, _ = block.columns.indices(grad.shape[1])
        dots = np.empty((-(-signal.shape[1] // TILE), 0 if weight is None else len(order)), f32)
        target = grad[block.atoms].numpy()
        atoms = target if weight is None else _array(weight[block.atoms])
        _spread(starts, rows, values, _array(signal), target, atoms, left, dots)
        if weight is None:
            return None
        result = np.zeros(len(codes.values) + 1, f32)
        result[order] = dots.sum(0)
        return torch.from_numpy(result[:-1])

    def measure(self, p: Parameter, unscale: Tensor) -> Tensor:
        out = p.grad.new_empty(2, len(p.grad))
        _measure(p.weight.numpy(), p.grad.numpy(), p.project, f32(unscale.item()), out.numpy())
        return out

    def update(self, p: Parameter, measured: Tensor, factors: Tensor) -> None:
        scalars = factors.numpy()
        if not scalars[-1]:
            p.grad.zero_()
            return
        arrays = p.weight.numpy(), p.grad.numpy(), p.mean.numpy(), p.square.numpy()
        _update(*arrays, measured.numpy()[1], scalars, p.normalise)
