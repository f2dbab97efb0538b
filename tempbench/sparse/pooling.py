"""From window codes (..., windows, latents) to what an evaluation needs, sequence by sequence."""

import math

import torch
from torch import Tensor

from tempbench.sparse.codes import Codes


def trailing(codes: Codes, window: int) -> Codes:
    """(..., positions, latents): each window's code at its last token, so no later token leaks.

    The first `window` − 1 positions of each sequence are empty.
    """
    sequence, _ = codes.places()
    shape = (*codes.shape[:-2], codes.shape[-2] + window - 1, codes.n_latents)
    return Codes(codes.rows + (sequence + 1) * (window - 1), codes.indices, codes.values, shape)


def overlap_mean(codes: Codes, weights: Tensor) -> Codes:
    """(..., positions, latents): each position's mean over the windows that cover it.

    `weights` (latents, window) says how much of a latent goes to each position of its window.
    """
    sequence, start = codes.places()
    n_windows, window = codes.shape[-2], weights.shape[1]
    steps = torch.arange(window, device=weights.device)
    positions = start[:, None] + steps
    covering = positions.clamp(max=n_windows - 1) - (positions - window + 1).clamp(min=0) + 1
    shares = codes.values[:, None] * weights[codes.indices] / covering
    first = (codes.rows + sequence * (window - 1)) * codes.n_latents + codes.indices
    places, slot = (first[:, None] + steps * codes.n_latents).unique(return_inverse=True)
    values = shares.new_zeros(len(places)).index_add_(0, slot.flatten(), shares.flatten())
    shape = (*codes.shape[:-2], n_windows + window - 1, codes.n_latents)
    return Codes(places // codes.n_latents, places % codes.n_latents, values, shape)


def window_mean(codes: Codes) -> Tensor:
    """(..., latents): each sequence's mean over its windows."""
    sequence, _ = codes.places()
    shape = (*codes.shape[:-2], codes.n_latents)
    total = codes.values.new_zeros(math.prod(shape))
    total.index_add_(0, codes.indices + sequence * codes.n_latents, codes.values)
    return total.view(shape) / codes.shape[-2]
