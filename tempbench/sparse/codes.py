"""The sparse form that codes keep from the trainer to the probes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Codes:
    """An array of shape (..., latents) as its entries, in any order.

    Entry e puts `values[e]` at latent `indices[e]` of row `rows[e]`, where rows count through
    the leading axes. A row has any number of entries. An entry of value zero counts as absent.
    """

    rows: Tensor
    indices: Tensor
    values: Tensor
    shape: tuple[int, ...]

    @staticmethod
    def from_dense(dense: Tensor) -> Codes:
        flat = dense.reshape(-1, dense.shape[-1])
        rows, indices = flat.nonzero(as_tuple=True)
        return Codes(rows, indices, flat[rows, indices], tuple(dense.shape))

    @staticmethod
    def from_rows(indices: Tensor, values: Tensor, n_latents: int) -> Codes:
        """From the same number of entries in each row: both are (rows, k)."""
        rows = torch.arange(len(values), device=values.device)[:, None].expand_as(values)
        return Codes(rows.flatten(), indices.flatten(), values.flatten(), (len(values), n_latents))

    @staticmethod
    def join(parts: Sequence[Codes], shape: tuple[int, ...]) -> Codes:
        """The entries of all parts, which must not overlap, in one array."""
        return Codes(
            torch.cat([part.rows for part in parts]),
            torch.cat([part.indices for part in parts]),
            torch.cat([part.values for part in parts]),
            shape,
        )

    @property
    def n_rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def n_latents(self) -> int:
        return self.shape[-1]

    def to_dense(self) -> Tensor:
        dense = self.values.new_zeros(self.n_rows * self.n_latents)
        places = self.indices.add(self.rows, alpha=self.n_latents)
        return dense.index_add_(0, places, self.values).view(self.shape)

    def where(self, keep: Tensor) -> Codes:
        """The entries at which `keep` (entries,) is true."""
        kept = keep.nonzero()[:, 0]
        values = self.values.index_select(0, kept)
        return Codes(self.rows[kept], self.indices[kept], values, self.shape)

    def row_range(self, start: int, stop: int) -> Codes:
        """Rows start to stop, as (stop − start, latents)."""
        part = self.where((self.rows >= start) & (self.rows < stop))
        return Codes(part.rows - start, part.indices, part.values, (stop - start, self.n_latents))

    def first_latents(self, count: int) -> Codes:
        """The other entries become zeros: counting them would make the host wait for a GPU."""
        values = self.values * (self.indices < count)
        return Codes(self.rows, self.indices % count, values, (*self.shape[:-1], count))

    def fired(self) -> Tensor:
        """(latents,): whether each latent is active in any row."""
        total = self.values.new_zeros(self.n_latents)
        return total.index_add_(0, self.indices, self.values.detach().abs()) > 0
