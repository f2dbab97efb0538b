"""The heavy steps of training, in plain PyTorch.

These run on any device and define the results. `numba_kernels` overrides them on a CPU, and
`triton_kernels` on a GPU.
"""

from __future__ import annotations

import math
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec
from typing import NamedTuple

import torch
from torch import Tensor

from tempbench.sparse.codes import Codes

BETA1, BETA2, EPS = 0.9, 0.999, 1e-8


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


class Kernels:
    """The reference kernels. They compute sparse products densely, which suits tensor cores."""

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

    def measure(self, p: Parameter, unscale: Tensor) -> Tensor:
        """(2, rows): each gradient row's squared norm, and the part to project out of it."""
        grad = p.grad * unscale
        along = (grad * p.weight).sum(1) if p.project else grad.new_zeros(len(grad))
        return torch.stack([grad.square().sum(1), along])

    def update(self, p: Parameter, measured: Tensor, factors: Tensor) -> None:
        """One Adam step, which also clears the gradient.

        `factors` holds: 1/loss scale, clipping factor, step size, 1/√(second bias correction),
        and whether the gradients were finite. If they were not, the weights stay as they are.
        """
        unscale, clip, rate, correction, finite = factors
        grad = (p.grad * unscale - measured[1, :, None] * p.weight) * clip
        grad = torch.where(finite > 0, grad, 0)
        p.mean.lerp_(grad, finite * (1 - BETA1))
        p.square.lerp_(grad.square(), finite * (1 - BETA2))
        p.weight.sub_(finite * rate * p.mean / (p.square.sqrt() * correction + EPS))
        if p.normalise:
            p.weight.div_(p.weight.norm(dim=1, keepdim=True).clamp(min=EPS))
        p.grad.zero_()


PLAIN = Kernels()
_forced: Kernels | None = None


@contextmanager
def using(kernels: Kernels | None) -> Iterator[None]:
    """Use these kernels inside this block, whatever the device. None leaves the choice."""
    global _forced
    before, _forced = _forced, kernels or _forced
    try:
        yield
    finally:
        _forced = before


@cache
def _quickest(device: str) -> Kernels:
    if device == "cpu" and find_spec("numba"):
        from tempbench.sparse.numba_kernels import NumbaKernels

        return NumbaKernels()
    # Triton builds its launcher with a C compiler, which not every machine has.
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    if device == "cuda" and find_spec("triton") and compiler:
        from tempbench.sparse.triton_kernels import TritonKernels

        return TritonKernels()
    return PLAIN


def kernels_for(tensor: Tensor) -> Kernels:
    """The quickest kernels for this tensor's device and dtype, unless `using` chose others."""
    return _forced or (_quickest(tensor.device.type) if tensor.dtype == torch.float32 else PLAIN)
