"""Random training samples from a cache."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tempbench.activations.cache import Cache, Shard
from tempbench.devices import send


class Batch(NamedTuple):
    """The samples of one training step."""

    x: Tensor
    """(samples, positions, layers · d) in float32."""
    lengths: Tensor | None = None
    """(samples,), on the CPU, where they can differ. Positions past a length are filler."""

    def mask(self) -> Tensor:
        """(samples, positions): true at the real positions, and false at filler."""
        count, length, _ = self.x.shape
        lengths = torch.full((count,), length) if self.lengths is None else self.lengths
        return send(torch.arange(length) < lengths[:, None], self.x.device)

    def tokens(self) -> int:
        """The number of real positions."""
        count, length, _ = self.x.shape
        return count * length if self.lengths is None else int(self.lengths.sum())

    def clipped(self, factor: float, d: int) -> "Batch":
        """Limit each activation (d,) to `factor` times the median of its layer's non-zero norms."""
        x = self.x.unflatten(2, (-1, d))
        norms = x.norm(dim=3, keepdim=True)
        median = norms.where(norms > 0, torch.nan).flatten(0, 1).nanmedian(0).values
        shrink = (factor * median / norms).nan_to_num(1).clamp(max=1)
        return self._replace(x=(x * shrink).flatten(2))


class Picks(NamedTuple):
    """Where the samples of a batch lie in the cache."""

    tokens: NDArray[np.int64]
    """(samples, positions), counted through all shards. The samples are in order."""
    lengths: Tensor | None


def _stretches(
    shard: Shard, held_out: bool, skip_outliers: bool, skip_positions: int
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Start and length of each longest stretch of usable tokens within one sequence."""
    index = shard.index
    usable = (index.held_out == held_out).repeat_interleave(index.offsets.diff())
    usable &= ~shard.is_bos()
    if skip_outliers:
        usable &= ~shard.outliers()
    if skip_positions:
        usable &= shard.positions() >= skip_positions
    joined = torch.zeros(len(usable) + 1, dtype=torch.bool)
    joined[1:-1] = usable[1:] & usable[:-1]
    joined[index.offsets] = False
    starts = np.flatnonzero(usable & ~joined[:-1])
    return starts, np.flatnonzero(usable & ~joined[1:]) + 1 - starts


class Sampler:
    """Draws windows of `length` positions, or whole sequences, uniformly with replacement.

    It keeps no state: the generator passed to `draw` decides the batch, which is what makes a
    resumed run exact.

    With `window`, the texts are cut into samples that hold each window of that many positions
    once. A text's last sample may be shorter than `length`.
    """

    fixed = True
    """Whether every step draws from the same activations, so that they can be read ahead."""

    def __init__(
        self,
        cache: Cache,
        length: int | None,
        held_out: bool = False,
        skip_outliers: bool = False,
        skip_positions: int = 0,
        window: int | None = None,
    ) -> None:
        self.shards = cache.shards
        self.width = cache.manifest.d * len(cache.layers)
        self.dtype = self.shards[0].dtype
        self._length = length
        self._stride = length - window + 1 if length and window else 1
        self.offsets = np.cumsum([0, *(len(shard.index.token_ids) for shard in self.shards)])
        found = [
            _stretches(shard, held_out, skip_outliers, skip_positions) for shard in self.shards
        ]
        starts, lengths = zip(*found, strict=True)
        self._starts = np.concatenate([*map(np.add, starts, self.offsets)])
        self._lengths = np.concatenate(lengths)
        counts = np.ones_like(self._lengths)
        if length:
            counts += (self._lengths - (window or length)) // self._stride
        self._edges = np.concatenate([[0], counts.clip(min=0).cumsum()])

    def __len__(self) -> int:
        """The number of different samples."""
        return int(self._edges[-1])

    def _text_lengths(self) -> Iterator[NDArray[np.int64]]:
        """The lengths of the stretches of usable tokens, in parts."""
        yield self._lengths

    def windows(self, width: int, within: int) -> int:
        """The number of windows of `width` tokens, in the texts of `within` tokens or more."""
        return sum(int((own[own >= within] - width + 1).sum()) for own in self._text_lengths())

    def pick(self, count: int, rng: np.random.Generator) -> Picks:
        """Choose `count` samples, without reading their activations."""
        return self._locate(rng.integers(self._edges[-1], size=count))

    def pick_batch(self, step: int, count: int, rng: np.random.Generator) -> Picks:
        """Choose the `count` samples of a training step."""
        return self.pick(count, rng)

    def _locate(self, samples: NDArray[np.int64]) -> Picks:
        picks = np.sort(samples)
        stretch = np.searchsorted(self._edges, picks, side="right") - 1
        first = self._starts[stretch] + (picks - self._edges[stretch]) * self._stride
        if self._length and self._stride == 1:
            return Picks(first[:, None] + np.arange(self._length), None)
        lengths = (self._starts[stretch] + self._lengths[stretch] - first).clip(max=self._length)
        steps = np.minimum(np.arange(self._length or lengths.max()), lengths[:, None] - 1)
        return Picks(first[:, None] + steps, torch.from_numpy(lengths))

    def gather(self, tokens: NDArray[np.int64], pin: bool = False) -> Tensor:
        """Read the picked tokens, as (samples, positions, width) in the stored dtype."""
        x = torch.empty(*tokens.shape, self.width, dtype=self.dtype, pin_memory=pin)
        bounds = pairwise(np.searchsorted(tokens[:, 0], self.offsets).tolist())
        for shard, offset, (a, b) in zip(self.shards, self.offsets[:-1], bounds, strict=True):
            if a < b:
                shard.take(torch.from_numpy(tokens[a:b].ravel() - offset), x[a:b].flatten(0, 1))
        return x

    def draw(
        self, count: int, rng: np.random.Generator, device: torch.device | str = "cpu"
    ) -> Batch:
        """Choose `count` samples and read them onto the device."""
        tokens, lengths = self.pick(count, rng)
        return Batch(self.gather(tokens).to(device).float(), lengths)
