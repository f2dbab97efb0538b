"""An encoder whose atoms are sums of filter ⊗ direction, applied along stretches of tokens.

For x (stretches, positions, d), directions (latents · rank, d) and filters (latents, rank, T),

    pre[s, w, h] = bias[h] + Σ_r Σ_τ filters[h, r, τ] · ⟨directions[h, r], x[s, w + τ]⟩

Each token is projected once, whatever T is. Rows of the result count windows, stretch by stretch.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import conv1d, linear

from tempbench.sparse import ops
from tempbench.sparse.codes import Codes
from tempbench.sparse.kernels import PLAIN, kernels_for


def pre_activations(x: Tensor, directions: Tensor, filters: Tensor, bias: Tensor) -> Tensor:
    """The pre-activations (windows, latents), in plain PyTorch."""
    projections = linear(x, directions).transpose(1, 2)
    return conv1d(projections, filters, bias, groups=len(filters)).transpose(1, 2).flatten(0, 1)


class _Encode(ops.Op):
    """On a CPU: a compiled filter, and a backward pass that touches only active latents."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, directions: Tensor, filters: Tensor, bias: Tensor, select: ops.Select
    ) -> tuple[Tensor, ...]:
        from tempbench.sparse import numba_filters

        ctx.projections, pre = numba_filters.forward(x, directions, filters, bias)
        codes = select(pre)
        ctx.save_for_backward(x, directions, filters, codes.rows, codes.indices, codes.values)
        return codes.values, codes.rows, codes.indices

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        from tempbench.sparse import numba_filters

        x, directions, filters, rows, indices, values = ctx.saved_tensors
        d_pre = Codes(rows, indices, grads[0] * (values > 0), (0, len(filters)))
        target, d_directions = ops.gradient_of(ctx, directions)
        target = torch.zeros_like(directions) if target is None else target
        d_filters = numba_filters.backward(x, ctx.projections, filters, d_pre, target)
        d_bias = filters.new_zeros(len(filters)).index_add_(0, indices, d_pre.values)
        return None, d_directions, d_filters, d_bias, None


def encode(
    x: Tensor, directions: Tensor, filters: Tensor, bias: Tensor, select: ops.Select
) -> Codes:
    """`select` of the pre-activations, as codes (windows, latents)."""
    compiled = x.is_cpu and kernels_for(directions) is not PLAIN
    if compiled and not x.requires_grad and not torch.is_autocast_enabled("cpu"):
        values, rows, indices = _Encode.apply(x, directions, filters, bias, select)
        windows = len(x) * (x.shape[1] - filters.shape[2] + 1)
        return Codes(rows, indices, values, (windows, len(filters)))
    pre = pre_activations(x, directions, filters, bias).to(directions.dtype)
    codes = select(pre.detach().contiguous())
    return replace(codes, values=pre[codes.rows, codes.indices] * (codes.values > 0))


def decode(codes: Codes, directions: Tensor, filters: Tensor) -> Tensor:
    """Turn codes (rows, latents) into (rows, slots, d), for filters (latents, rank, slots)."""
    rank = filters.shape[1]
    rows = codes.rows.repeat_interleave(rank)
    indices = (codes.indices[:, None] * rank + torch.arange(rank, device=rows.device)).flatten()
    slots = []
    for taps in filters.unbind(2):
        values = (codes.values[:, None] * taps.index_select(0, codes.indices)).flatten()
        spread = Codes(rows, indices, values, (codes.n_rows, len(directions)))
        slots.append(ops.decode(spread, directions))
    return torch.stack(slots, 1)
