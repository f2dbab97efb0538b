"""Encoding and decoding under autograd, with backward passes that touch only active atoms.

They are ordinary autograd functions, except inside `accumulating`, which the trainer uses.
"""

from collections.abc import Callable, Iterator, Set
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from tempbench.errors import InputError
from tempbench.sparse.codes import Codes
from tempbench.sparse.kernels import Block, kernels_for
from tempbench.sparse.selection import Largest

Select = Callable[[Tensor], Codes]
WHOLE = Block()
MOST_WATCHED = 0.4
"""Watched latents need the whole fp32 product, so above this share screening saves nothing."""
_accumulating: set[Tensor] = set()


@contextmanager
def accumulating(weights: Set[Tensor]) -> Iterator[None]:
    """Let backward passes in this block add straight into these weights' existing `.grad`.

    Handing autograd a fresh matrix of that size at every step would cost more than the products.
    """
    _accumulating.update(weights)
    try:
        yield
    finally:
        _accumulating.difference_update(weights)


def gradient_of(ctx: Any, weight: Tensor) -> tuple[Tensor | None, Tensor | None]:
    """Where to add the gradient of the weight (input 1), and what to return for it to autograd.

    Both are None for a frozen weight.
    """
    if torch.is_grad_enabled():
        raise InputError(
            "The sparse ops have no second derivatives. Leave create_graph out, or use dense "
            "products with the weights."
        )
    if not ctx.needs_input_grad[1]:
        return None, None
    if weight in _accumulating:
        return weight.grad, None
    fresh = weight.new_zeros(weight.shape)
    return fresh, fresh


def _same_autocast(x: Tensor) -> AbstractContextManager[object]:
    """A context that gives the backward pass the precision in force now."""
    kind = x.device.type
    if x.is_meta or not torch.is_autocast_enabled(kind):
        return nullcontext()
    return torch.autocast(kind, torch.get_autocast_dtype(kind))


class Op(Function):
    apply: Callable[..., Any]


class _Encode(Op):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, select: Select, watch: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.kernels, ctx.autocast = kernels_for(weight), _same_autocast(x)
        codes = None
        if isinstance(select, Largest) and len(watch) <= MOST_WATCHED * len(weight):
            codes = ctx.kernels.screen(x, weight, bias, select.k, select.whole_batch)
        if codes is None:
            pre = ctx.kernels.linear(x, weight, bias)
            codes = select(pre)
            watched = pre.gather(1, watch.expand(len(x), -1)).to(weight.dtype)
        else:
            watched = ctx.kernels.product(x, weight.index_select(0, watch).T).add_(bias[watch])
        values = codes.values.to(weight.dtype)
        ctx.save_for_backward(x, weight, codes.rows, codes.indices, values, watch)
        return values, watched, codes.rows, codes.indices

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, rows, indices, values, watch = ctx.saved_tensors
        d_values, d_watched = grads[0] * values.sign().abs_(), grads[1]
        d_pre = Codes(rows, indices, d_values, (len(x), len(weight)))
        target, d_weight = gradient_of(ctx, weight)
        d_bias = weight.new_zeros(len(weight)).index_add_(0, indices, d_values)
        with ctx.autocast:
            if target is not None:
                ctx.kernels.spread(d_pre, x, target, WHOLE, None)
            d_x = ctx.kernels.combine(d_pre, weight, WHOLE) if ctx.needs_input_grad[0] else None
            if len(watch):
                d_bias.index_add_(0, watch, d_watched.sum(0))
                if target is not None:
                    d_rows = ctx.kernels.product(d_watched.T, x)
                    target.index_add_(0, watch, d_rows.to(weight.dtype))
                if d_x is not None:
                    d_x += ctx.kernels.product(d_watched, weight.index_select(0, watch))
        return d_x, d_weight, d_bias, None, None


class _Decode(Op):
    @staticmethod
    def forward(ctx: Any, values: Tensor, weight: Tensor, codes: Codes, block: Block) -> Tensor:
        ctx.kernels, ctx.autocast = kernels_for(weight), _same_autocast(weight)
        ctx.codes, ctx.block = replace(codes, values=values.detach()), block
        ctx.save_for_backward(weight)
        return kernels_for(weight).combine(ctx.codes, weight, block)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (weight,) = ctx.saved_tensors
        target, d_weight = gradient_of(ctx, weight)
        with ctx.autocast:
            if target is None:
                d_values = ctx.kernels.dots(ctx.codes, grads[0], weight, ctx.block)
            else:
                d_values = ctx.kernels.spread(ctx.codes, grads[0], target, ctx.block, weight)
        return d_values, d_weight, None, None


class _DecodeFew(Op):
    @staticmethod
    def forward(ctx: Any, values: Tensor, weight: Tensor, latents: Tensor) -> Tensor:
        ctx.kernels, ctx.autocast = kernels_for(weight), _same_autocast(weight)
        atoms = weight.index_select(0, latents)
        ctx.save_for_backward(values, weight, latents, atoms)
        return kernels_for(weight).product(values, atoms).to(weight.dtype)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        values, weight, latents, atoms = ctx.saved_tensors
        target, d_weight = gradient_of(ctx, weight)
        with ctx.autocast:
            d_values = ctx.kernels.product(grads[0], atoms.T).to(weight.dtype)
            if target is not None:
                d_atoms = ctx.kernels.product(values.T, grads[0])
                target.index_add_(0, latents, d_atoms.to(weight.dtype))
        return d_values, d_weight, None


class _SquaredError(Op):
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
        return gradient, gradient.sum(0), -gradient if ctx.needs_input_grad[2] else None


def squared_error(decoded: Tensor, bias: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    """Return Σ r² and the residual r = x − decoded − bias, which overwrites `decoded`.

    x and `decoded` are (rows, slots, d). It takes half the passes over them that autograd would.
    """
    result: tuple[Tensor, Tensor] = _SquaredError.apply(decoded, bias, x)
    return result


class _WithGradient(Op):
    @staticmethod
    def forward(ctx: Any, x: Tensor, function: Callable[[Tensor], tuple[Tensor, Tensor]]) -> Tensor:
        value, ctx.gradient = function(x)
        return value

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        # The trainer makes one backward pass, so there the gradient is not needed again.
        return ctx.gradient.mul_(grads[0]) if _accumulating else ctx.gradient * grads[0], None


def with_gradient(x: Tensor, function: Callable[[Tensor], tuple[Tensor, Tensor]]) -> Tensor:
    """The scalar that `function` computes from x. The function also returns its gradient.

    The function may overwrite x, which nothing else must need.
    """
    result: Tensor = _WithGradient.apply(x, function)
    return result


def encode(
    x: Tensor, weight: Tensor, bias: Tensor, select: Select, watch: Tensor | None = None
) -> tuple[Codes, Tensor]:
    """select(x · weightᵀ + bias), for x (rows, width) and weight (latents, width).

    `select` keeps some pre-activations as they are and drops the rest, like those in `selection`.
    With `selection.Largest`, a CPU may find the same codes through an int8 product.
    Also returns the pre-activations (rows, watched) of the latents in `watch`, for AuxK.
    """
    watch = x.new_empty(0, dtype=torch.long) if watch is None else watch
    values, watched, rows, indices = _Encode.apply(x, weight, bias, select, watch)
    return Codes(rows, indices, values, (len(x), len(weight))), watched


def decode(codes: Codes, weight: Tensor, block: Block = WHOLE) -> Tensor:
    """codes (rows, latents) · weight (latents, width), using only a block of the weight."""
    if codes.shape[1:] != weight.shape[:1] or weight.ndim != 2:
        raise InputError(
            f"decode takes codes (rows, latents) and a weight (latents, width), not {codes.shape} "
            f"and {tuple(weight.shape)}."
        )
    if codes.values.dtype != weight.dtype:
        codes = replace(codes, values=codes.values.to(weight.dtype))
    result: Tensor = _Decode.apply(codes.values, weight.contiguous(), codes, block)
    return result


def decode_few(values: Tensor, weight: Tensor, latents: Tensor) -> Tensor:
    """values (rows, few) · weight[latents], with a gradient that goes straight to those rows."""
    result: Tensor = _DecodeFew.apply(values, weight, latents)
    return result
