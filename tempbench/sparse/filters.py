"""Encoding and decoding with atoms that are sums of filter ⊗ direction.

For x (stretches, positions, d), directions (latents · rank, d) and filters (latents, rank, T),

    pre[s, w, h] = bias[h] + Σ_r Σ_τ filters[h, r, τ] · ⟨directions[h, r], x[s, w + τ]⟩

Each token is projected once, whatever T is. Rows of the result count windows, stretch by stretch.
"""

from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import conv1d, linear

from tempbench.devices import convolving_like_products
from tempbench.sparse import ops
from tempbench.sparse.codes import Codes
from tempbench.sparse.kernels import kernels_for


def pre_activations(x: Tensor, directions: Tensor, filters: Tensor, bias: Tensor) -> Tensor:
    """The pre-activations (windows, latents), in plain PyTorch."""
    projections = linear(x, directions).transpose(1, 2)
    with convolving_like_products() if x.is_cuda else nullcontext():
        pre = conv1d(projections, filters, bias, groups=len(filters))
    return pre.transpose(1, 2).flatten(0, 1)


def _target(ctx: Any, directions: Tensor) -> tuple[Tensor, Tensor | None]:
    """As `ops.gradient_of`, but frozen directions get a tensor that is thrown away."""
    target, for_autograd = ops.gradient_of(ctx, directions)
    return torch.zeros_like(directions) if target is None else target, for_autograd


class _Encode(ops.Op):
    """On a CPU: a compiled filter, and a backward pass that touches only active latents."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, directions: Tensor, filters: Tensor, bias: Tensor, select: ops.Select
    ) -> tuple[Tensor, ...]:
        ctx.compiled = kernels_for(directions).filters()
        ctx.projections, pre = ctx.compiled.forward(x, directions, filters, bias)
        codes = select(pre)
        ctx.save_for_backward(x, directions, filters, codes.rows, codes.indices, codes.values)
        return codes.values, codes.rows, codes.indices

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        x, directions, filters, rows, indices, values = ctx.saved_tensors
        d_pre = Codes(rows, indices, grads[0] * (values > 0), (0, len(filters)))
        target, d_directions = _target(ctx, directions)
        d_filters = ctx.compiled.backward(x, ctx.projections, filters, d_pre, target)
        d_bias = filters.new_zeros(len(filters)).index_add_(0, indices, d_pre.values)
        return None, d_directions, d_filters, d_bias, None


def encode(
    x: Tensor, directions: Tensor, filters: Tensor, bias: Tensor, select: ops.Select
) -> Codes:
    """`select` of the pre-activations, as codes (windows, latents)."""
    if kernels_for(directions).filters() and not x.requires_grad:
        values, rows, indices = _Encode.apply(x, directions, filters, bias, select)
        windows = len(x) * (x.shape[1] - filters.shape[2] + 1)
        return Codes(rows, indices, values, (windows, len(filters)))
    pre = pre_activations(x, directions, filters, bias).to(directions.dtype)
    codes = select(pre.detach().contiguous())
    return replace(codes, values=pre[codes.rows, codes.indices] * (codes.values > 0))


class _Decode(ops.Op):
    """On a CPU: only active atoms are multiplied out, and none is stored."""

    @staticmethod
    def forward(
        ctx: Any, values: Tensor, directions: Tensor, filters: Tensor, codes: Codes
    ) -> Tensor:
        ctx.compiled = kernels_for(directions).filters()
        ctx.codes = replace(codes, values=values.detach())
        ctx.save_for_backward(directions, filters)
        parts = [ctx.compiled.decode(ctx.codes, directions, own) for own in filters.split(8, 2)]
        return torch.cat(parts, 1) if len(parts) > 1 else parts[0]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        directions, filters = ctx.saved_tensors
        target, d_directions = _target(ctx, directions)
        d_values, d_filters = ctx.compiled.decode_backward(
            ctx.codes, directions, filters, grads[0], target
        )
        return d_values, d_directions, d_filters, None


def decode(codes: Codes, directions: Tensor, filters: Tensor) -> Tensor:
    """Turn codes (rows, latents) into (rows, slots, d), for filters (latents, rank, slots)."""
    if kernels_for(directions).filters():
        result: Tensor = _Decode.apply(codes.values.float(), directions, filters, codes)
        return result
    by_latent = directions.view(*filters.shape[:2], -1)
    parts = [(own.mT @ by_latent).flatten(1).to(directions.dtype) for own in filters.split(4, 2)]
    decoded = torch.cat([ops.decode(codes, atoms) for atoms in parts], 1)
    return decoded.view(codes.n_rows, filters.shape[2], -1)


class _Gram(ops.Op):
    @staticmethod
    def forward(ctx: Any, rank: int, directions: Tensor) -> Tensor:
        ctx.save_for_backward(directions)
        by_latent = directions.unflatten(0, (-1, rank))
        return torch.bmm(by_latent, by_latent.mT)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (directions,), shape = ctx.saved_tensors, (*grads[0].shape[:2], -1)
        target, d_directions = _target(ctx, directions)
        target.view(shape).baddbmm_(grads[0] + grads[0].mT, directions.view(shape))
        return None, d_directions


def squared_norms(directions: Tensor, filters: Tensor) -> Tensor:
    """Each atom's squared Frobenius norm (latents,), from two rank × rank Gram matrices."""
    with torch.autocast("cuda" if directions.is_cuda else "cpu", enabled=False):
        gram: Tensor = _Gram.apply(filters.shape[1], directions)
        return (gram * (filters @ filters.mT)).sum((1, 2))
