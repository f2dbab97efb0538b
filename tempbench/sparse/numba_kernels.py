"""The kernels on a CPU: which compiled routine or library does each step.

Every choice follows from the CPU's model and the tensors, and never from a timing or from the
number of threads. So a resumed run takes the same path.
"""

import math
import threading
from typing import Any, cast

import numba
import numpy as np
import torch
from llvmlite.binding import get_host_cpu_name
from torch import Tensor
from torch.backends import mkldnn

from tempbench.sparse import numba_adam, numba_filters, numba_products, numba_screening
from tempbench.sparse.codes import Codes
from tempbench.sparse.kernels import BETA1, BETA2, MAX_NORM, Block, Kernels, Parameter
from tempbench.sparse.numba_selection import Array, top_k
from tempbench.sparse.numba_tiles import FEATURES, TILE

f32 = np.float32
NOTHING = np.empty((0, 0), f32)
"""What a compiled routine takes in place of a matrix that is left out."""

LARGE_FLOATS = 1 << 22
"""Fresh arrays above this size cost page faults at every step."""
LARGE_PRODUCT = 1 << 24
"""From this many multiplications up, oneDNN is worth its overhead."""
_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512" and mkldnn.is_available()
ONEDNN = _AVX512 and get_host_cpu_name().startswith("znver")
"""Whether to use oneDNN, which beats torch's MKL only on AMD processors with AVX-512."""
INT8 = numba_screening.ON_AVX2 or (_AVX512 and "+avx512vnni" in FEATURES)
"""Whether there is a quick int8 product. On other processors, torch's is a plain loop."""
MOST_CANDIDATES = 0.2
"""A candidate costs about four entries of the dense product, so more than this share is a loss."""


def _array(tensor: Tensor) -> Array:
    return tensor.detach().contiguous().numpy()


def _crowded(codes: Codes, weight: Tensor) -> bool:
    """Whether so many latents are active that a dense product is the quicker.

    A sparse entry costs about as much as four dense ones, and 60 columns' worth to find.
    """
    return codes.n_rows * weight.numel() < 4 * len(codes.values) * (weight.shape[1] + 60)


def _worth_screening(x: Tensor, weight: Tensor, k: int) -> bool:
    """Whether the product is large enough, and the codes sparse enough, for int8 to gain."""
    rows, width = x.shape
    fits_int32 = width * 127**2 < 2**31
    return rows >= 128 and width >= 256 and len(weight) >= 16 * k and fits_int32


def _entries(codes: Codes) -> tuple[Array, Array, Array]:
    return _array(codes.rows), _array(codes.indices), _array(codes.values)


def _dense(codes: Codes) -> Tensor:
    dense = numba_products.to_dense(*_entries(codes), codes.n_rows, codes.n_latents)
    return torch.from_numpy(dense)


def _is_plain(block: Block) -> bool:
    """Whether a dense product takes the whole weight in fp32, which spares a toy some overhead."""
    return block == Block() and not torch.is_autocast_enabled("cpu")


def _sorted(codes: Codes, block: Block) -> numba_products.ByAtom:
    first, last, _ = block.atoms.indices(codes.n_latents)
    return numba_products.by_atom(*_entries(codes), first, last)


def _spread_tiles(
    codes: Codes, signal: Tensor, grad: Tensor | None, block: Block, weight: Tensor | None
) -> Tensor | None:
    """Do `Kernels.spread` on the entries sorted by atom. Without `grad`, it gives only the dots."""
    entries = _sorted(codes, block)
    target = NOTHING if grad is None else grad.numpy()
    atoms = NOTHING if weight is None else _array(weight)
    left, _, _ = block.columns.indices(max(target.shape[1], atoms.shape[1]))
    count = 0 if weight is None else len(entries.order)
    dots = np.empty((-(-signal.shape[1] // TILE), count), f32)
    numba_products.spread(entries, _array(signal), target, atoms, left, dots)
    if weight is None:
        return None
    return torch.from_numpy(numba_products.sum_tiles(entries, dots, len(codes.values)))


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    suits = ONEDNN and not torch.is_autocast_enabled("cpu")
    if not suits or len(x) * weight.numel() < LARGE_PRODUCT:
        return torch.nn.functional.linear(x, weight, bias)
    return cast(Tensor, torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], ""))


class NumbaKernels(Kernels, threading.local):
    """The compiled CPU kernels. Each Python thread has a scratch buffer of its own."""

    def __init__(self, int8: bool = INT8) -> None:
        self._int8 = int8
        self.name = "numba-int8" if int8 else "numba"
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

    def _room(self, rows: int, columns: int) -> Tensor:
        """The scratch buffer, as a matrix that the next call overwrites."""
        floats = rows * columns
        if len(self._scratch) < floats:  # not resize_, which fails once NumPy has seen the memory
            with torch.inference_mode(False):
                self._scratch = self._scratch.new_empty(floats)
        return self._scratch[:floats].view(rows, columns)

    def product(self, a: Tensor, b: Tensor) -> Tensor:
        return _linear(a, b.T)

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        self._follow_torch()
        size = max(256, LARGE_FLOATS // len(weight))
        if len(x) <= size or torch.is_autocast_enabled("cpu"):
            return _linear(x, weight, bias)
        out = self._room(len(x), len(weight))
        if not ONEDNN:
            return torch.addmm(bias, x, weight.T, out=out)
        for part, target in zip(x.split(size), out.split(size), strict=True):
            target.copy_(_linear(part, weight, bias))
        return out

    def screen(
        self, x: Tensor, weight: Tensor, bias: Tensor, k: int, whole_batch: bool
    ) -> Codes | None:
        if not self._int8 or not _worth_screening(x, weight, k) or torch.is_autocast_enabled("cpu"):
            return None
        self._follow_torch()
        rows, latents = len(x), len(weight)
        scores = self._room(rows, latents).view(torch.int32)
        arrays = _array(x), _array(weight), _array(bias)
        places = numba_screening.candidates(*arrays, k, whole_batch, scores)
        if places is None or len(places) > MOST_CANDIDATES * rows * latents:
            return None
        owners, indices = map(torch.from_numpy, np.divmod(places, latents))
        candidates = Codes(owners, indices, x.new_ones(len(places)), (rows, latents))
        dots = cast(Tensor, _spread_tiles(candidates, x, None, Block(), weight))
        exact = _array(dots + bias.index_select(0, indices))
        # BatchTopK chooses within one group, and TopK within each row.
        groups = 1 if whole_batch else rows
        starts = np.searchsorted(places, np.arange(groups + 1) * (rows * latents // groups))
        kept = np.zeros((groups, k * rows // groups), np.int64)
        values = np.zeros(kept.shape, f32)
        numba_screening.keep(starts, places, exact.view(np.int32), kept, values.view(np.int32))
        owners, indices = map(torch.from_numpy, np.divmod(kept, latents))
        if whole_batch:
            return Codes(owners[0], indices[0], torch.from_numpy(values[0]), (rows, latents))
        return Codes.from_rows(indices, torch.from_numpy(values), latents)

    def largest(self, scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
        values, indices = np.zeros((len(scores), k), f32), np.zeros((len(scores), k), np.int64)
        top_k(_array(scores).view(np.int32), indices, values.view(np.int32))
        return torch.from_numpy(values), torch.from_numpy(indices)

    def combine(self, codes: Codes, weight: Tensor, block: Block) -> Tensor:
        if _crowded(codes, weight):
            if _is_plain(block):
                return _dense(codes) @ weight
            return super().combine(codes, weight, block)
        left, right, _ = block.columns.indices(weight.shape[1])
        out = weight.new_empty(codes.n_rows, right - left)
        numba_products.combine(_sorted(codes, block), _array(weight), left, out.numpy())
        return out

    def spread(
        self, codes: Codes, signal: Tensor, grad: Tensor, block: Block, weight: Tensor | None
    ) -> Tensor | None:
        if not _crowded(codes, grad):
            return _spread_tiles(codes, signal, grad, block, weight)
        if not _is_plain(block):
            return super().spread(codes, signal, grad, block, weight)
        grad.addmm_(_dense(codes).T, signal)
        if weight is None:
            return None
        return torch.from_numpy(numba_products.pick(*_entries(codes), _array(signal @ weight.T)))

    def dots(self, codes: Codes, signal: Tensor, weight: Tensor, block: Block) -> Tensor:
        if _crowded(codes, weight):
            return super().dots(codes, signal, weight, block)
        return cast(Tensor, _spread_tiles(codes, signal, None, block, weight))

    def filters(self) -> Any:
        return None if torch.is_autocast_enabled("cpu") else numba_filters

    def measure(self, p: Parameter, unscale: Tensor) -> Tensor:
        out = np.empty((2, len(p.grad)), f32)
        numba_adam.measure(p.weight.numpy(), p.grad.numpy(), p.project, f32(unscale.item()), out)
        return torch.from_numpy(out)

    def squared_norm(self, measured: list[Tensor]) -> Tensor:
        # PyTorch would split a long sum among its threads, and round it differently for each count.
        return torch.scalar_tensor(numba_adam.squared_norm(torch.cat(measured, 1).numpy()))

    def factors(self, norm: Tensor, unscale: Tensor, updates: Tensor, lr: float) -> Tensor:
        # In Python, since these few numbers would take a twentieth of a toy's step as tensors.
        finite = math.isfinite(norm.item())
        count = max(1, int(updates.add_(finite)))
        clip = min(1, MAX_NORM / (norm.item() + 1e-6))
        rate, correction = lr / (1 - BETA1**count), (1 - BETA2**count) ** -0.5
        return torch.from_numpy(np.array([unscale.item(), clip, rate, correction, finite], f32))

    def update(self, p: Parameter, measured: Tensor, factors: Tensor) -> None:
        weight, grad, scalars = p.weight.numpy(), p.grad.numpy(), factors.numpy()
        rest = measured.numpy()[1], scalars, p.normalise
        if not scalars[-1]:
            p.grad.zero_()
        elif p.mean.dtype == torch.float32:
            numba_adam.update(weight, grad, p.mean.numpy(), p.square.numpy(), *rest)
        else:
            assert p.updates is not None
            mean, square = p.mean.view(torch.uint16).numpy(), p.square.view(torch.uint16).numpy()
            numba_adam.update_rounded(weight, grad, mean, square, *rest, int(p.updates))
