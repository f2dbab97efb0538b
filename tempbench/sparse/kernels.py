"""The five heavy steps of training, in plain PyTorch.

These run on any device and define the results. `numba_kernels` overrides them on a CPU.
"""

from __future__ import annotations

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

    weight: Tensor
    grad: Tensor
    mean: Tensor
    square: Tensor
    project: bool
    """Remove from each row's gradient its part along the row."""
    normalise: bool
    """Rescale each row to unit norm after the step."""


class Kernels:
    """Sparse products are dense products here, which suits tensor cores."""

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return torch.nn.functional.linear(x, weight, bias)

    def combine(self, codes: Codes, weight: Tensor, block: Block) -> Tensor:
        """codes · weight, within the block: (rows, columns)."""
        dense = codes.to_dense()[:, block.atoms]
        return (dense @ weight[block.atoms, block.columns]).to(weight.dtype)

    def spread(
        self, codes: Codes, signal: Tensor, grad: Tensor, block: Block, weight: Tensor | None
    ) -> Tensor | None:
        """Add codesᵀ · signal to the block of `grad`.

        Given `weight`, return the product of each entry's atom with its row of `signal`.
        """
        dense = codes.to_dense()
        grad[block.atoms, block.columns] += dense[:, block.atoms].T @ signal
        if weight is None:
            return None
        dense.zero_()[:, block.atoms] = signal @ weight[block.atoms, block.columns].T
        return dense.take(codes.rows * codes.n_latents + codes.indices) * (codes.values != 0)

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


_PLAIN = Kernels()
_forced = False


@contextmanager
def plain_pytorch(wanted: bool = True) -> Iterator[None]:
    """Use no compiled kernel inside this block."""
    global _forced
    before, _forced = _forced, wanted
    try:
        yield
    finally:
        _forced = before


@cache
def _cpu() -> Kernels:
    if find_spec("numba") is None:
        return _PLAIN
    from tempbench.sparse.numba_kernels import NumbaKernels

    return NumbaKernels()


def kernels_for(weight: Tensor) -> Kernels:
    return _cpu() if weight.is_cpu and weight.dtype == torch.float32 and not _forced else _PLAIN
