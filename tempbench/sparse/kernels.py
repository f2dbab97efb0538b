"""The heavy steps of training, in plain PyTorch.

These run on any device and define the results. `numba_kernels` overrides them on a CPU, and
`triton_kernels` on a GPU.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tempbench.errors import require
from tempbench.progress import log
from tempbench.sparse.codes import Codes

BETA1, BETA2, EPS = 0.9, 0.999, 1e-8
MAX_NORM = 1.0
LEAST_MEAN, LEAST_SQUARE = 1e-30, 1e-35
"""Smaller moments become zero. An idle atom's would decay to subnormals, which slow many CPUs."""
STRIDE, MIXER = 0x61C88647, 0x45D9F3B
"""The multipliers of the hash that gives stochastic rounding its random bits."""


class Block(NamedTuple):
    """Part of a weight matrix whose rows are atoms."""

    atoms: slice = slice(None)
    columns: slice = slice(None)


class Parameter(NamedTuple):
    """A matrix under Adam, with its constraints."""

    source: Tensor
    """The module's own tensor, of which `weight` is a view."""
    weight: Tensor
    grad: Tensor
    mean: Tensor
    square: Tensor
    project: bool
    """Remove from each row's gradient its part along the row."""
    normalise: bool
    """Rescale each row to unit norm after the step."""
    updates: Tensor | None = None
    """The number of steps so far, which seeds the rounding of moments that are in bf16."""


def _store_rounded(p: Parameter, mean: Tensor, square: Tensor) -> None:
    """Write fp32 moments into the parameter's bf16 ones, rounding up or down at random.

    Rounding to the nearest would lose every decay of the square, which is 0.1% a step. The random
    bits are a hash of the step and the place, so a resumed run draws the same ones.
    """
    assert p.updates is not None
    size = 1 << 22  # in pieces, as the hash takes 8 bytes a weight
    for start in range(0, mean.numel(), size):
        stop = min(start + size, mean.numel())
        bits = (torch.arange(start, stop, device=mean.device) + p.updates * STRIDE) & 0xFFFFFFFF
        for _ in range(2):
            bits = (bits ^ bits >> 16) * MIXER & 0xFFFFFFFF
        bits ^= bits >> 16
        for exact, target, noise in (mean, p.mean, bits & 0xFFFF), (square, p.square, bits >> 16):
            upper = (exact.flatten()[start:stop].view(torch.int32) + noise) >> 16
            target.view(torch.int16).view(-1)[start:stop] = upper


class Kernels:
    """The reference kernels. They compute sparse products densely."""

    name = "torch"
    """What a run prints and records about its kernels."""

    def operand(self, weight: Tensor) -> Tensor:
        """The tensor that products read for this weight: itself, or a half-precision copy."""
        return weight

    def product(self, a: Tensor, b: Tensor) -> Tensor:
        """The dense matrix product a · b."""
        return a @ b

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        """x · weightᵀ + bias. The next call may overwrite the result."""
        return torch.nn.functional.linear(x, self.operand(weight), bias)

    def largest(self, scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """The values after ReLU and the places of each row's k largest entries, unordered.

        They lie in the k groups with the largest maxima, which rules out most of a long row.
        """
        rows, length = scores.shape
        size = math.gcd(length, 1 << (length // k).bit_length() // 2)
        if size < 4:
            values, indices = scores.topk(k, sorted=False)
            return values.relu(), indices
        grouped = scores.view(rows, size, length // size)
        groups = grouped.amax(1).topk(k, sorted=False).indices
        candidates = grouped.gather(2, groups[:, None].expand(-1, size, -1))
        values, places = candidates.flatten(1).topk(k, sorted=False)
        return values.relu(), places // k * (length // size) + groups.gather(1, places % k)

    def screen(
        self, x: Tensor, weight: Tensor, bias: Tensor, k: int, whole_batch: bool
    ) -> Codes | None:
        """The codes that `selection.Largest` keeps of x · weightᵀ + bias, found by a shortcut.

        None means that there is no shortcut here, and the caller computes the whole product.
        """
        return None

    def combine(self, codes: Codes, weight: Tensor, block: Block) -> Tensor:
        """codes · weight, within the block: (rows, columns)."""
        return (codes.to_dense()[:, block.atoms] @ self.operand(weight)[block]).to(weight.dtype)

    def spread(
        self, codes: Codes, signal: Tensor, grad: Tensor, block: Block, weight: Tensor | None
    ) -> Tensor | None:
        """Add codesᵀ · signal to the block of `grad`.

        Given `weight`, return the product of each entry's atom with its row of `signal`.
        """
        grad[block].add_(codes.to_dense()[:, block.atoms].T @ signal)
        return None if weight is None else self.dots(codes, signal, weight, block)

    def dots(self, codes: Codes, signal: Tensor, weight: Tensor, block: Block) -> Tensor:
        """(entries,): the product of each entry's atom with its row of `signal`, in the block."""
        dots = signal @ self.operand(weight)[block].T
        if dots.shape[1] != codes.n_latents:
            first, last, _ = block.atoms.indices(codes.n_latents)
            dots = torch.nn.functional.pad(dots, (first, codes.n_latents - last))
        places = codes.indices.add(codes.rows, alpha=codes.n_latents)
        picked = dots.flatten().index_select(0, places)
        return picked.to(weight.dtype).masked_fill_(codes.values == 0, 0)

    def filters(self) -> Any:
        """What has the four functions of `numba_filters`, or None to filter in plain PyTorch."""
        return None

    def measure(self, p: Parameter, unscale: Tensor) -> Tensor:
        """(2, rows): each gradient row's squared norm, and the part to project out of it."""
        grad = p.grad * unscale
        along = (grad * p.weight).sum(1) if p.project else grad.new_zeros(len(grad))
        return torch.stack([grad.square().sum(1), along])

    def squared_norm(self, measured: list[Tensor]) -> Tensor:
        """The squared norm of the projected gradients, from each parameter's `measure`."""
        squares, along = torch.cat(measured, 1)
        return torch.sum((squares - along.square()).clamp(min=0))

    def factors(self, norm: Tensor, unscale: Tensor, updates: Tensor, lr: float) -> Tensor:
        """The factors for `update`. It counts the step in `updates`, if the norm is finite."""
        finite = norm.isfinite()
        count = updates.add_(finite).clamp(min=1).to(norm.dtype)
        # 1 − β^count, in a form that keeps its digits in fp32
        first, second = (-torch.expm1(count * math.log(beta)) for beta in (BETA1, BETA2))
        clip = (MAX_NORM / (norm + 1e-6)).clamp(max=1)
        return torch.stack([unscale, clip, lr / first, second.rsqrt(), finite.to(norm.dtype)])

    def update(self, p: Parameter, measured: Tensor, factors: Tensor) -> None:
        """One Adam step, which also clears the gradient.

        `factors` holds: 1/loss scale, clipping factor, step size, 1/√(second bias correction),
        and whether the gradients were finite. If they were not, the weights stay as they are.
        """
        unscale, clip, rate, correction, finite = factors
        grad = (p.grad * unscale - measured[1, :, None] * p.weight) * clip
        grad = torch.where(finite > 0, grad, 0)
        mean, square = p.mean.float(), p.square.float()
        mean.lerp_(grad, finite * (1 - BETA1)).masked_fill_(mean.abs() <= LEAST_MEAN, 0)
        square.lerp_(grad.square_(), finite * (1 - BETA2)).masked_fill_(square <= LEAST_SQUARE, 0)
        p.weight.sub_(finite * rate * mean / (square.sqrt() * correction + EPS))
        if p.mean.dtype == torch.bfloat16:
            _store_rounded(p, mean, square)
        if p.normalise:
            p.weight.div_(p.weight.norm(dim=1, keepdim=True).clamp(min=EPS))
        p.grad.zero_()


PLAIN = Kernels()
_forced: Kernels | None = None


@contextmanager
def using(kernels: Kernels | None) -> Iterator[None]:
    """Use these kernels for fp32 inside this block, on any device. None leaves the choice."""
    global _forced
    before, _forced = _forced, kernels or _forced
    try:
        yield
    finally:
        _forced = before


def _checked_triton(device: torch.device) -> Kernels:
    """Triton's kernels, if they compile here and agree with the plain ones on a small case."""
    from tempbench.sparse.comparison import first_difference

    try:
        from tempbench.sparse.triton_kernels import TritonKernels

        wrong = first_difference(TritonKernels(), device)
        if not wrong:
            return TritonKernels()
        reason = f"give a wrong {wrong} on a small case"
    except Exception as error:  # it can come from Python, a C compiler, ptxas or the driver
        reason = (
            f"cannot run here ({type(error).__name__}: {str(error).strip()[-300:]}). They need "
            "the triton package, a C compiler and Python.h, which python3-dev installs"
        )
    log.warning("The Triton kernels %s. Plain PyTorch takes their place, and is slower.", reason)
    return PLAIN


@cache
def quickest(device: torch.device, int8: bool = True) -> Kernels:
    """The quickest kernels for fp32 weights on a device. `int8` allows a CPU to screen."""
    if device.type == "cpu" and find_spec("numba"):
        from tempbench.sparse.numba_kernels import INT8, NumbaKernels

        return NumbaKernels(int8 and INT8)
    if device.type == "cuda":
        return _checked_triton(device)
    if device.type == "mps":
        from tempbench.sparse.comparison import first_difference

        wrong = first_difference(PLAIN, device)
        require(not wrong, f"Apple's GPU gives a wrong {wrong} on a small case. Leave mps unset.")
    return PLAIN


def kernels_for(tensor: Tensor) -> Kernels:
    """The kernels for this tensor: the quickest for its device, unless `using` chose others."""
    return (_forced or quickest(tensor.device)) if tensor.dtype == torch.float32 else PLAIN
