"""From one sequence's window codes (windows, latents) to what an evaluation needs."""

from dataclasses import replace

import torch
from torch import Tensor

from tempbench.sparse.codes import Codes


def trailing(codes: Codes, window: int) -> Codes:
    """(positions, latents): each window's code at its last token, so no later token leaks.

    The first `window` − 1 positions are empty.
    """
    shape = (codes.n_rows + window - 1, codes.n_latents)
    return replace(codes, rows=codes.rows + window - 1, shape=shape)


def overlap_mean(codes: Codes, weights: Tensor) -> Codes:
    """(positions, latents): each position's mean over the windows that cover it.

    `weights` (latents, window) says how much of a latent goes to each position of its window.
    """
    window = weights.shape[1]
    n_positions = codes.n_rows + window - 1
    positions = codes.rows[:, None] + torch.arange(window, device=weights.device)
    covering = positions.clamp(max=codes.n_rows - 1) - (positions - window + 1).clamp(min=0) + 1
    shares = codes.values[:, None] * weights[codes.indices] / covering
    places, slot = (positions * codes.n_latents + codes.indices[:, None]).unique(
        return_inverse=True
    )
    values = shares.new_zeros(len(places)).index_add_(0, slot.flatten(), shares.flatten())
    rows, indices = places // codes.n_latents, places % codes.n_latents
    return Codes(rows, indices, values, (n_positions, codes.n_latents))


def window_mean(codes: Codes) -> Tensor:
    """(latents,): the mean over all windows."""
    total = codes.values.new_zeros(codes.n_latents).index_add_(0, codes.indices, codes.values)
    return total / codes.n_rows
