"""The kernels on a GPU.

The encoder's product is dense, on tensor cores, and the others are sparse unless many latents are
active. The optimiser's two passes take a row for each program, and the update also writes the
half-precision copy of the weights that the next products read.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from tempbench.sparse import kernels
from tempbench.sparse.codes import Codes
from tempbench.sparse.kernels import Block, Kernels, Parameter
from tempbench.sparse.triton_products import add_rows, dot_rows

BETA1, BETA2, EPS = map(tl.constexpr, (kernels.BETA1, kernels.BETA2, kernels.EPS))
BLOCK = tl.constexpr(2048)
STRIDE, MIXER = tl.constexpr(kernels.STRIDE), tl.constexpr(kernels.MIXER)
WARPS = 8
MOST_ACTIVE = 0.01
"""Above this share of active latents, tensor cores beat a sparse product. It is an estimate."""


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
def _random_bits(places: tl.tensor, updates: tl.tensor) -> tl.tensor:
    """The 32 bits that `kernels._store_rounded` draws for each of these places."""
    bits = (places + updates * STRIDE).to(tl.uint32)
    bits = (bits ^ bits >> 16) * MIXER
    bits = (bits ^ bits >> 16) * MIXER
    return bits ^ bits >> 16


@triton.jit
def _round(exact: tl.tensor, noise: tl.tensor) -> tl.tensor:
    """Cut fp32 numbers to bf16, after adding 16 random bits below the cut."""
    upper = (exact.to(tl.uint32, bitcast=True) + noise) >> 16
    return upper.to(tl.uint16).to(tl.bfloat16, bitcast=True)


@triton.jit
def update_rows(
    weight: tl.tensor,
    grad: tl.tensor,
    mean: tl.tensor,
    square: tl.tensor,
    rounded: tl.tensor,
    along: tl.tensor,
    factors: tl.tensor,
    updates: tl.tensor,
    WIDTH: tl.constexpr,
    NORMALISE: tl.constexpr,
    ROUND: tl.constexpr,
    BF16_MOMENTS: tl.constexpr,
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
        m = BETA1 * tl.load(mean + at, live, 0.0).to(tl.float32) + (1 - BETA1) * g
        v = BETA2 * tl.load(square + at, live, 0.0).to(tl.float32) + (1 - BETA2) * g * g
        w -= rate * m / (tl.sqrt_rn(v) * correction + EPS)
        norm += w * w
        if BF16_MOMENTS:
            bits = _random_bits(at, tl.load(updates))
            m, v = _round(m, bits & 0xFFFF), _round(v, bits >> 16)
        # The compiler may give a column's load and its store to different threads. The zeros
        # depend on no load, so without a barrier they could overwrite a gradient before it is read.
        tl.debug_barrier()
        tl.store(weight + at, w, live)
        tl.store(mean + at, m, live)
        tl.store(square + at, v, live)
        tl.store(grad + at, 0.0, columns < WIDTH)
        if ROUND and not NORMALISE:
            tl.store(rounded + at, w, live)
    if NORMALISE:
        length = tl.maximum(tl.sqrt_rn(tl.sum(norm)), EPS)
        # This loop reads what other threads have just written, which is still in the L2 cache.
        tl.debug_barrier()
        for first in range(0, WIDTH, BLOCK):
            columns = first + tl.arange(0, BLOCK)
            at, live = row.to(tl.int64) * WIDTH + columns, columns < end
            unit = tl.load(weight + at, live, 0.0) / length
            tl.store(weight + at, unit, live)
            if ROUND:
                tl.store(rounded + at, unit, live)


def _is_sparse(codes: Codes, matrix: Tensor, block: Block) -> bool:
    """Whether to use a sparse product with this block of a weight or of its gradient."""
    few = 0 < len(codes.values) <= MOST_ACTIVE * codes.n_rows * codes.n_latents
    return few and matrix.stride(1) == 1 and matrix[block].numel() > 0


def _within(codes: Codes, block: Block) -> tuple[Tensor, Tensor]:
    """Each entry's atom, counted from the block's first, and whether it is non-zero and inside."""
    first, last, _ = block.atoms.indices(codes.n_latents)
    live = (codes.values != 0) & (codes.indices >= first) & (codes.indices < last)
    return codes.indices - first, live


class TritonKernels(Kernels):
    """The GPU kernels, which keep a half-precision copy of each weight under autocast."""

    name = "triton"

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

    def combine(self, codes: Codes, weight: Tensor, block: Block) -> Tensor:
        if not _is_sparse(codes, weight, block):
            return super().combine(codes, weight, block)
        atoms, live = _within(codes, block)
        matrix = self.operand(weight)[block]
        out = weight.new_zeros(codes.n_rows, matrix.shape[1])
        add_rows(codes.rows, atoms, codes.values, live, matrix, out)
        return out

    def spread(
        self, codes: Codes, signal: Tensor, grad: Tensor, block: Block, weight: Tensor | None
    ) -> Tensor | None:
        if not _is_sparse(codes, grad, block):
            return super().spread(codes, signal, grad, block, weight)
        atoms, live = _within(codes, block)
        add_rows(atoms, codes.rows, codes.values, live, signal.contiguous(), grad[block])
        return None if weight is None else self.dots(codes, signal, weight, block)

    def dots(self, codes: Codes, signal: Tensor, weight: Tensor, block: Block) -> Tensor:
        if not _is_sparse(codes, weight, block):
            return super().dots(codes, signal, weight, block)
        atoms, live = _within(codes, block)
        return dot_rows(codes.rows, atoms, live, signal.contiguous(), self.operand(weight)[block])

    def measure(self, p: Parameter, unscale: Tensor) -> Tensor:
        rows, width = p.grad.shape
        out = p.grad.new_empty(2, rows)
        with torch.cuda.device_of(out):
            measure_rows[(rows,)](p.weight, p.grad, unscale, out, width, p.project, num_warps=WARPS)
        return out

    def update(self, p: Parameter, measured: Tensor, factors: Tensor) -> None:
        rows, width = p.grad.shape
        copy, _ = self._copies.get(p.source, (p.weight, None))
        tensors = p.weight, p.grad, p.mean, p.square, copy, measured[1], factors, p.updates
        options = p.normalise, copy is not p.weight, p.mean.dtype == torch.bfloat16
        with torch.cuda.device_of(factors):
            update_rows[(rows,)](*tensors, width, *options, num_warps=WARPS)
