"""Rules that turn pre-activations (rows, latents) into codes."""

import math

import torch
from torch import Tensor

from tempbench.sparse.codes import Codes


def _largest(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """`scores.topk(k)` for a matrix, unordered, and quicker on long rows.

    A row's k largest entries lie in the k groups with the largest maxima, so one vectorised
    maximum rules out most of the row before anything is sorted.
    """
    rows, length = scores.shape
    size = math.gcd(length, 1 << (length // k).bit_length() // 2)
    if size < 4:
        values, indices = scores.topk(k, sorted=False)
        return values, indices
    grouped = scores.view(rows, size, length // size)
    groups = grouped.amax(1).topk(k, sorted=False).indices
    candidates = grouped.gather(2, groups[:, None].expand(-1, size, -1))
    values, places = candidates.flatten(1).topk(k, sorted=False)
    return values, places // k * (length // size) + groups.gather(1, places % k)


def top_k(pre: Tensor, k: int) -> Codes:
    """Each row's k largest entries, then ReLU."""
    values, indices = _largest(pre, k)
    rows = torch.arange(len(pre), device=pre.device)[:, None].expand(-1, k)
    return Codes(rows.flatten(), indices.flatten(), values.flatten().relu(), tuple(pre.shape))


def batch_top_k(pre: Tensor, k: int) -> Codes:
    """The k·rows largest entries of the whole batch, then ReLU."""
    values, places = _largest(pre.reshape(1, -1), k * len(pre))
    width = pre.shape[1]
    return Codes(places[0] // width, places[0] % width, values[0].relu(), tuple(pre.shape))


def above(pre: Tensor, threshold: Tensor) -> Codes:
    """The entries above a threshold of zero or more: a scalar, or one for each latent."""
    rows, indices = (pre.float() > threshold).nonzero(as_tuple=True)
    return Codes(rows, indices, pre[rows, indices], tuple(pre.shape))
