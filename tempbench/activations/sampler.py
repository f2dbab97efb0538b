"""Random training samples from a cache."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tempbench.activations.cache import Cache, Shard


class Batch(NamedTuple):
    x: Tensor
    """(samples, positions, layers · d) in float32."""
    lengths: Tensor | None = None
    """(samples,), on the CPU, for whole sequences. Positions past a length are filler."""

    def mask(self) -> Tensor:
        """(samples, positions): the real positions."""
        count, length, _ = self.x.shape
        lengths = torch.full((count,), length) if self.lengths is None else self.lengths
        return (torch.arange(length) < lengths[:, None]).to(self.x.device)

    def tokens(self) -> int:
        count, length, _ = self.x.shape
        return count * length if self.lengths is None else int(self.lengths.sum())


def _stretches(
    shard: Shard, held_out: bool, skip_outliers: bool, bos_id: int | None
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Start and length of each longest stretch of usable tokens within one sequence."""
    index = shard.index
    usable = (index.held_out == held_out).repeat_interleave(index.offsets.diff())
    if bos_id is not None:
        # Some chat templates open every turn with BOS.
        usable &= index.token_ids != bos_id
    if skip_outliers:
        usable &= ~shard.outliers()
    joined = torch.zeros(len(usable) + 1, dtype=torch.bool)
    joined[1:-1] = usable[1:] & usable[:-1]
    joined[index.offsets] = False
    starts = np.flatnonzero(usable & ~joined[:-1])
    return starts, np.flatnonzero(usable & ~joined[1:]) + 1 - starts


class Sampler:
    """Draws windows of `length` positions, or whole sequences, uniformly with replacement.

    It keeps no state: the generator passed to `draw` decides the batch, which is what makes a
    resumed run exact.
    """

    def __init__(
        self, cache: Cache, length: int | None, held_out: bool = False, skip_outliers: bool = False
    ) -> None:
        self._shards, self._length = cache.shards, length
        self._width = cache.manifest.d * len(cache.layers)
        found = [
            _stretches(s, held_out, skip_outliers, cache.manifest.bos_id) for s in self._shards
        ]
        self._starts, self._lengths = (np.concatenate(part) for part in zip(*found, strict=True))
        self._shard_edges = np.cumsum([0] + [len(starts) for starts, _ in found])
        counts = np.ones_like(self._lengths) if length is None else self._lengths - length + 1
        self._edges = np.concatenate([[0], counts.clip(min=0).cumsum()])

    def __len__(self) -> int:
        """The number of different samples."""
        return int(self._edges[-1])

    def draw(
        self, count: int, rng: np.random.Generator, device: torch.device | str = "cpu"
    ) -> Batch:
        picks = np.sort(rng.integers(len(self), size=count))
        stretch = np.searchsorted(self._edges, picks, side="right") - 1
        first = self._starts[stretch] + picks - self._edges[stretch]
        lengths = self._lengths[stretch] if self._length is None else np.full(count, self._length)
        steps = np.minimum(np.arange(lengths.max()), lengths[:, None] - 1)
        tokens = torch.from_numpy(first[:, None] + steps)
        x = torch.empty(*tokens.shape, self._width, device=device)
        bounds = pairwise(np.searchsorted(stretch, self._shard_edges).tolist())
        for shard, (a, b) in zip(self._shards, bounds, strict=True):
            if a < b:
                x[a:b] = shard.take(tokens[a:b].flatten()).view_as(x[a:b])
        return Batch(x, torch.from_numpy(lengths) if self._length is None else None)
