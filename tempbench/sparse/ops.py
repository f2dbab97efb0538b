"""Encoding and decoding under autograd, with backward passes that touch only active atoms.

A weight's gradient is added straight into its `.grad`, which persists between steps. Handing
autograd a fresh matrix of that size at every step would cost more than the products do.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from tempbench.sparse.codes import Codes
from tempbench.sparse.kernels import Block, kernels_for

Select = Callable[[Tensor], Codes]
WHOLE = Block()


def _gradient(weight: Tensor) -> Tensor:
    """Where to add a weight's gradient: its own buffer, or a new one for autograd to pass on."""
    if not weight.is_leaf:
        return torch.zeros_like(weight)
    if weight.grad is None:
        weight.grad = torch.zeros_like(weight)
    return weight.grad


def _same_autocast(x: Tensor) -> torch.autocast:
    """A context that gives the backward pass the precision in force now."""
    kind = x.device.type
    return torch.autocast(kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))


class _Op(Function):
    apply: Callable[..., Any]


class _Encode(_Op):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, select: Select, watch: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.kernels, ctx.autocast = kernels_for(weight), _same_autocast(x)
        pre = ctx.kernels.linear(x, weight, bias)
        codes = select(pre)
        values = codes.values.to(weight.dtype)
        ctx.save_for_backward(x, weight, codes.rows, codes.indices, values, watch)
        watched = pre.gather(1, watch.expand(len(x), -1)).to(weight.dtype)
        return values, watched, codes.rows, codes.indices

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, rows, indices, values, watch = ctx.saved_tensors
        d_values, d_watched = grads[0] * values.sign(), grads[1]
        d_pre = Codes(rows, indices, d_values, (len(x), len(weight)))
        d_weight = _gradient(weight)
        d_bias = weight.new_zeros(len(weight)).index_add_(0, indices, d_values)
        with ctx.autocast:
            ctx.kernels.spread(d_pre, x, d_weight, WHOLE, None)
            d_x = ctx.kernels.combine(d_pre, weight, WHOLE) if ctx.needs_input_grad[0] else None
            if len(watch):
                d_weight.index_add_(0, watch, ctx.kernels.product(d_watched.T, x).to(weight.dtype))
                d_bias.index_add_(0, watch, d_watched.sum(0))
                if d_x is not None:
                    d_x += ctx.kernels.product(d_watched, weight.index_select(0, watch))
        return d_x, None if weight.is_leaf else d_weight, d_bias, None, None


class _Decode(_Op):
    @staticmethod
    def forward(ctx: Any, values: Tensor, weight: Tensor, codes: Codes, block: Block) -> Tensor:
        ctx.kernels, ctx.autocast = kernels_for(weight), _same_autocast(weight)
        ctx.codes, ctx.block = replace(codes, values=values.detach()), block
        ctx.save_for_backward(weight)
        return kernels_for(weight).combine(ctx.codes, weight, block)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (weight,) = ctx.saved_tensors
        d_weight = _gradient(weight)
        with ctx.autocast:
            d_values = ctx.kernels.spread(ctx.codes, grads[0], d_weight, ctx.block, weight)
        return d_values, None if weight.is_leaf else d_weight, None, None


class _DecodeFew(_Op):
    @staticmethod
    def forward(ctx: Any, values: Tensor, weight: Tensor, latents: Tensor) -> Tensor:
        ctx.kernels, ctx.autocast = kernels_for(weight), _same_autocast(weight)
        atoms = weight.index_select(0, latents)
        ctx.save_for_backward(values, weight, latents, atoms)
        return kernels_for(weight).product(values, atoms).to(weight.dtype)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        values, weight, latents, atoms = ctx.saved_tensors
        with ctx.autocast:
            d_values = ctx.kernels.product(grads[0], atoms.T).to(weight.dtype)
            d_atoms = ctx.kernels.product(values.T, grads[0]).to(weight.dtype)
        d_weight = _gradient(weight).index_add_(0, latents, d_atoms)
        return d_values, None if weight.is_leaf else d_weight, None


class _SquaredError(_Op):
    @staticmethod
    def forward(ctx: Any, decoded: Tensor, bias: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        residual = torch.sub(x, decoded, out=decoded.detach()).sub_(bias)
        ctx.save_for_backward(residual)
        ctx.mark_non_differentiable(residual)
        ctx.set_materialize_grads(False)
        return residual.flatten().dot(residual.flatten()), residual

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        gradient = ctx.saved_tensors[0] * (-2 * grads[0])
        return gradient, gradient.sum(0), None


def squared_error(decoded: Tensor, bias: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    """Σ r² and r = x − decoded − bias, in half the passes of autograd. r overwrites `decoded`."""
    result: tuple[Tensor, Tensor] = _SquaredError.apply(decoded, bias, x)
    return result


class _WithGradient(_Op):
    @staticmethod
    def forward(ctx: Any, x: Tensor, function: Callable[[Tensor], tuple[Tensor, Tensor]]) -> Tensor:
        value, ctx.gradient = function(x)
        return value

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.gradient.mul_(grads[0]), None


def with_gradient(x: Tensor, function: Callable[[Tensor], tuple[Tensor, Tensor]]) -> Tensor:
    """A scalar whose `function` returns its gradient with it, for one backward pass.

    The function may overwrite x, which nothing else must need.
    """
    result: Tensor = _WithGradient.apply(x, function)
    return result


def encode(
    x: Tensor, weight: Tensor, bias: Tensor, select: Select, watch: Tensor | None = None
) -> tuple[Codes, Tensor]:
    """select(x · weightᵀ + bias), for x (rows, width) and weight (latents, width).

    Also returns the pre-activations (rows, watched) of the latents in `watch`, for AuxK.
    """
    watch = x.new_empty(0, dtype=torch.long) if watch is None else watch
    values, watched, rows, indices = _Encode.apply(x, weight, bias, select, watch)
    return Codes(rows, indices, values, (len(x), len(weight))), watched


def decode(codes: Codes, weight: Tensor, block: Block = WHOLE) -> Tensor:
    """codes (rows, latents) · weight (latents, width), using only a block of the weight."""
    result: Tensor = _Decode.apply(codes.values, weight.contiguous(), codes, block)
    return result


def decode_few(values: Tensor, weight: Tensor, latents: Tensor) -> Tensor:
    """values (rows, few) · weight[latents], with a gradient that goes straight to those rows."""
    result: Tensor = _DecodeFew.apply(values, weight, latents)
    return result
