"""The one interface through which everything else sees a dictionary."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from numpy.typing import ArrayLike
from torch import Generator, Tensor, nn

from tempbench.activations.sampler import Batch
from tempbench.errors import InputError, require, require_positive
from tempbench.sparse import Codes

CHUNK_FLOATS = 1 << 24
"""The most dense pre-activations that inference holds at once."""


class ImpossibleError(InputError):
    """Settings that are valid one by one but cannot go together. A sweep skips such a cell."""


@dataclass(frozen=True, kw_only=True)
class DictionaryConfig:
    d_in: int
    """Width of one activation."""
    d_sae: int
    """Number of latents."""
    k_pos: int
    """Active latents for each position or layer read."""
    layer: int = 0
    """The layer read; of several, the centre one."""
    n_layers: int = 1
    """Consecutive layers read."""
    window: int = 1
    """Consecutive positions that one code describes."""

    def __post_init__(self) -> None:
        require_positive(self, "d_in", "d_sae", "k_pos", "n_layers", "window")
        if self.budget > self.d_sae:
            raise ImpossibleError(
                f"The budget of {self.budget} active latents (k_pos {self.k_pos} × "
                f"{self.budget // self.k_pos}) is above d_sae {self.d_sae}. Lower --k-pos or "
                "raise --d-sae."
            )

    @property
    def layers(self) -> range:
        first = self.layer - self.n_layers // 2
        return range(first, first + self.n_layers)

    @property
    def slots(self) -> int:
        """Vectors that one code reconstructs: by position, then by layer."""
        return self.window * self.n_layers

    @property
    def own_slot(self) -> int:
        """The slot of the last position at `layer`."""
        return self.slots - self.n_layers + self.n_layers // 2

    @property
    def budget(self) -> int:
        """How many of d_sae latents are selected at once."""
        return self.k_pos * self.slots

    @property
    def n_latents(self) -> int:
        return self.d_sae

    @property
    def sample_length(self) -> int | None:
        """Positions in one training sample; None for a whole sequence."""
        return self.window


class Loss(NamedTuple):
    total: Tensor
    tokens: int
    """Token positions that the step encoded."""


class Output(NamedTuple):
    codes: Codes
    """(..., windows, latents)"""
    reconstruction: Tensor
    """(..., windows, slots, d_in), in the units of the input."""
    novel: Codes | None = None
    """Where only part of the code is held to the budget, that part."""


def in_chunks(encode: Callable[[Tensor], Codes], windows: Tensor, d_sae: int) -> Codes:
    """(windows, d_sae), from a few windows at a time."""
    size = max(1, CHUNK_FLOATS // d_sae)
    parts = map(encode, windows.split(size))
    moved = [replace(codes, rows=codes.rows + i * size) for i, codes in enumerate(parts)]
    return Codes.join(moved, (len(windows), d_sae))


class Dictionary(nn.Module, ABC):
    """Maps each window of a sequence of activations to a sparse code, and back.

    Activations have shape (..., positions, d_in), without BOS. A dictionary of several layers
    takes them concatenated on the last axis. P positions hold P − window + 1 windows. A code
    depends neither on later positions nor on other sequences.
    """

    config: DictionaryConfig

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @torch.no_grad()
    def encode(self, activations: Tensor | ArrayLike) -> Codes:
        """Sparse codes of shape (..., windows, latents)."""
        x = self._checked(activations)
        return self._nested(self._encode(x.reshape(-1, *x.shape[-2:])), x)

    @torch.no_grad()
    def reconstruct(self, activations: Tensor | ArrayLike) -> Output:
        x = self._checked(activations)
        codes, values, novel = self._reconstruct(x.reshape(-1, *x.shape[-2:]))
        codes = self._nested(codes, x)
        values = values.view(*codes.shape[:-1], self.config.slots, self.config.d_in)
        return Output(codes, values, novel and self._nested(novel, x))

    def windows(self, x: Tensor) -> Tensor:
        """What `reconstruct` aims at, as a view of x: (..., windows, slots, d_in)."""
        windows = x.unfold(-2, self.config.window, 1).transpose(-1, -2)
        return windows.reshape(*windows.shape[:-2], self.config.slots, self.config.d_in)

    def _checked(self, activations: Tensor | ArrayLike) -> Tensor:
        c = self.config
        x = torch.as_tensor(activations).to(next(self.parameters()))
        layers = f" (layers {list(c.layers)}, concatenated)" if c.n_layers > 1 else ""
        require(
            x.ndim >= 2 and x.shape[-1] == c.d_in * c.n_layers and x.shape[-2] >= c.window,
            f"This dictionary reads (..., positions, {c.d_in * c.n_layers}){layers} with at "
            f"least {c.window} positions, not {tuple(x.shape)}.",
        )
        require(x.isfinite().all(), "The activations hold NaN or infinity.")
        return x

    def _nested(self, codes: Codes, x: Tensor) -> Codes:
        shape = (*x.shape[:-2], x.shape[-2] - self.config.window + 1, self.config.n_latents)
        return replace(codes.where(codes.values != 0), shape=shape)

    @abstractmethod
    def _encode(self, x: Tensor) -> Codes:
        """(sequences, positions, width) to (sequences · windows, latents)."""

    @abstractmethod
    def _reconstruct(self, x: Tensor) -> Output:
        """The same, with the reconstruction; the rows of both are windows."""

    @abstractmethod
    def slabs(self) -> Tensor:
        """(latents, slots, d_in): what one unit of each latent adds to each slot."""

    @abstractmethod
    def encoder_rows(self) -> Tensor:
        """(latents, slots · d_in): the linear map from a window to the pre-activations."""

    @abstractmethod
    def initialise(self, batch: Batch) -> None:
        """Set whatever starts from the data, before the first step."""

    @abstractmethod
    def loss(self, batch: Batch, generator: Generator) -> Loss:
        """The training loss. It also advances the counters and thresholds by one step."""

    def constraints(self) -> dict[Tensor, bool]:
        """The matrices whose rows keep unit norm, and whether to project their gradients."""
        return {}

    def n_dead(self) -> int | None:
        """Latents past the dead threshold; None for a dictionary that keeps no count."""
        return None

    def after_step(self, step: int, draw: Callable[[int], Batch], generator: Generator) -> None:
        """Upkeep after the optimiser's update. `draw(n)` gives n fresh samples."""
