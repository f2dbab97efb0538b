"""The kernels on a GPU.

Products stay dense, on tensor cores. The optimiser's two passes take a row for each program, and
the update also writes the half-precision copy of the weights that the next products read.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from tempbench.sparse import kernels
from tempbench.sparse.kernels import Kernels, Parameter

BETA1, BETA2, EPS = map(tl.constexpr, (kernels.BETA1, kernels.BETA2, kernels.EPS))
BLOCK = tl.constexpr(2048)
WARPS = 8


@triton.jit
def measure_rows(
    weight: tl.tensor,
    grad: tl.tensor,
    unscale: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    PROJECT: tl.constexpr,
) -> None:
    """Write one row's result of `Kernels.measure` into `out` (2, rows)."""
    row, factor = tl.program_id(0), tl.load(unscale)
    square, along = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    for first in range(0, WIDTH, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        at, inside = row.to(tl.int64) * WIDTH + columns, columns < WIDTH
        g = tl.load(grad + at, inside, 0.0) * factor
        square += g * g
        if PROJECT:
            along += g * tl.load(weight + at, inside, 0.0)
    tl.store(out + row, tl.sum(square))
    tl.store(out + tl.num_programs(0) + row, tl.sum(along))


@triton.jit
def update_rows(
    weight: tl.tensor,
    grad: tl.tensor,
    mean: tl.tensor,
    square: tl.tensor,
    rounded: tl.tensor,
    along: tl.tensor,
    factors: tl.tensor,
    WIDTH: tl.constexpr,
    NORMALISE: tl.constexpr,
    ROUND: tl.constexpr,
) -> None:
    """Do `Kernels.update` on one row. With ROUND, also write the row to the copy `rounded`."""
    row = tl.program_id(0)
    unscale, clip, rate = tl.load(factors), tl.load(factors + 1), tl.load(factors + 2)
    correction, finite = tl.load(factors + 3), tl.load(factors + 4)
    end = WIDTH * finite.to(tl.int32)  # after an overflow, no column moves
    parallel, norm = tl.load(along + row), tl.zeros([BLOCK], tl.float32)
    for first in range(0, WIDTH, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        at, live = row.to(tl.int64) * WIDTH + columns, columns < end
        w = tl.load(weight + at, live, 0.0)
        g = (tl.load(grad + at, live, 0.0) * unscale - parallel * w) * clip
        m = BETA1 * tl.load(mean + at, live, 0.0) + (1 - BETA1) * g
        v = BETA2 * tl.load(square + at, live, 0.0) + (1 - BETA2) * g * g
        w -= rate * m / (tl.sqrt_rn(v) * correction + EPS)
        norm += w * w
        tl.store(weight + at, w, live)
        tl.store(mean + at, m, live)
        tl.store(square + at, v, live)
        tl.store(grad + at, 0.0, columns < WIDTH)
        if ROUND and not NORMALISE:
            tl.store(rounded + at, w, live)
    if NORMALISE:
        # The row has just been written, so this loop finds it in the L2 cache.
        length = tl.maximum(tl.sqrt_rn(tl.sum(norm)), EPS)
        tl.debug_barrier()
        for first in range(0, WIDTH, BLOCK):
            columns = first + tl.arange(0, BLOCK)
            at, live = row.to(tl.int64) * WIDTH + columns, columns < end
            unit = tl.load(weight + at, live, 0.0) / length
            tl.store(weight + at, unit, live)
            if ROUND:
                tl.store(rounded + at, unit, live)


class TritonKernels(Kernels):
    """The GPU kernels, which keep a half-precision copy of each weight under autocast."""

    def __init__(self) -> None:
        # Each weight's copy, and its version then. PyTorch's edits raise that; `update` does not.
        self._copies = WeakTensorKeyDictionary()

    def operand(self, weight: Tensor) -> Tensor:
        kind = weight.device.type
        if not torch.is_autocast_enabled(kind) or not isinstance(weight, torch.nn.Parameter):
            return weight
        copy: Tensor
        copy, version = self._copies.get(weight, (weight, None))
        if version != weight._version or copy.dtype != torch.get_autocast_dtype(kind):
            copy = weight.detach().to(torch.get_autocast_dtype(kind))
            self._copies[weight] = copy, weight._version
        return copy

    def measure(self, p: Parameter, unscale: Tensor) -> Tensor:
        rows, width = p.grad.shape
        out = p.grad.new_empty(2, rows)
        with torch.cuda.device_of(out):
            measure_rows[(rows,)](p.weight, p.grad, unscale, out, width, p.project, num_warps=WARPS)
        return out

    def update(self, p: Parameter, measured: Tensor, factors: Tensor) -> None:
        rows, width = p.grad.shape
        copy, _ = self._copies.get(p.source, (p.weight, None))
        tensors = p.weight, p.grad, p.mean, p.square, copy, measured[1], factors
        with torch.cuda.device_of(factors):
            update_rows[(rows,)](
                *tensors, width, p.normalise, copy is not p.weight, num_warps=WARPS
            )
