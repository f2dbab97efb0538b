"""The Denoising and Coupling benches, and their caches."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tempbench.activations.cache import SHARD_VALUES, Index, Manifest, write_manifest, write_shard
from tempbench.errors import require, require_positive
from tempbench.files import read_tensors, write_tensors
from tempbench.synthetic.chains import Chains, Floats

TRUTH = "truth.safetensors"
MAGNITUDE_SPREAD = 0.15


def orthonormal_directions(features: int, d: int, rng: np.random.Generator) -> Floats:
    """(features, d)"""
    require(features <= d, f"{features} orthonormal directions do not fit in d={d}. Raise d.")
    return np.linalg.qr(rng.standard_normal((d, features))).Q.T


def activations(firings: NDArray[np.bool_], directions: Floats, rng: np.random.Generator) -> Tensor:
    """x = Σ_i a_i m_i f_i with m = |1 + 0.15 ε|: from (..., features) to (..., d)."""
    magnitudes = np.abs(1 + MAGNITUDE_SPREAD * rng.standard_normal(firings.shape))
    return torch.tensor(firings * magnitudes).float() @ torch.tensor(directions).float()


@dataclass(frozen=True, kw_only=True)
class Bench(ABC):
    d: int
    pi: float
    rho: float
    p_B: float
    p_A: float = 0.0
    n_features: int = 20
    sequences: int = 4096
    """The training pool."""
    held_out_sequences: int = 2000
    """Fresh sequences with the same directions."""
    context: int = 64
    seed: int = 0
    """Of the data. Runs with different training seeds share it."""

    def __post_init__(self) -> None:
        require_positive(self, "d", "n_features", "sequences", "context")
        require_positive(self, "seed", or_zero=True)
        require(self.held_out_sequences >= 5, "held_out_sequences must be 5 or more.")
        require(self.n_features <= self.d, f"n_features must be at most d, which is {self.d}.")
        require(self.p_A or self.p_B, "With p_A and p_B both 0, nothing ever fires.")
        self.chains()

    @abstractmethod
    def coupling(self) -> NDArray[np.bool_]: ...

    def chains(self) -> Chains:
        return Chains(self.coupling(), self.pi, self.rho, self.p_A, self.p_B)


@dataclass(frozen=True, kw_only=True)
class Denoising(Bench):
    """Each feature is a noisy view of a chain of its own."""

    d: int = 40
    pi: float = 0.5
    rho: float = 0.7
    p_B: float = 0.625

    def coupling(self) -> NDArray[np.bool_]:
        return np.eye(self.n_features, dtype=bool)


@dataclass(frozen=True, kw_only=True)
class Coupling(Bench):
    """A few chains drive more features, each through an OR gate over `n_parents` of them."""

    d: int = 256
    pi: float = 0.05
    rho: float = 0.9
    p_B: float = 0.5
    held_out_sequences: int = 256
    n_chains: int = 10
    n_parents: int = 10

    def coupling(self) -> NDArray[np.bool_]:
        require(
            0 < self.n_parents <= self.n_chains,
            f"n_parents must be from 1 to n_chains ({self.n_chains}), not {self.n_parents}.",
        )
        draws = np.random.default_rng([self.seed, 1]).random((self.n_features, self.n_chains))
        return draws.argsort(1).argsort(1) < self.n_parents


class Truth(NamedTuple):
    directions: Tensor
    """(features, d)"""
    footprints: Tensor
    """(chains, d): the summed directions of each chain's children. Childless ones are left out."""
    states: Tensor
    """(held-out sequences, positions, chains)"""
    firings: Tensor
    """(held-out sequences, positions, features)"""


def read_truth(folder: Path) -> Truth:
    return Truth(**read_tensors(folder / TRUTH))


def write_bench(folder: Path, bench: Bench, about: Mapping[str, Any]) -> Manifest:
    """An ordinary cache of one layer, numbered 0, with the ground truth beside it."""
    rng, chains = np.random.default_rng([bench.seed, 0]), bench.chains()
    directions = orthonormal_directions(bench.n_features, bench.d, rng)
    size = max(1, SHARD_VALUES // (bench.context * bench.d))
    shard, row, held_out_samples = 0, 0, []
    for held_out, total in ((False, bench.sequences), (True, bench.held_out_sequences)):
        for start in range(0, total, size):
            count = min(size, total - start)
            sample = chains.sample(count, bench.context, rng)
            x = activations(sample.firings, directions, rng).flatten(0, 1)
            index = Index.without_text([bench.context] * count, row, [held_out] * count)
            write_shard(folder, shard, index, {0: x}, "float32")
            shard, row = shard + 1, row + count
            held_out_samples += [sample] * held_out
    footprints = (chains.coupling.T @ directions)[chains.coupling.any(0)]
    traces = map(np.concatenate, zip(*held_out_samples, strict=True))
    truth = Truth(*map(torch.tensor, (directions, footprints, *traces)))
    write_tensors(folder / TRUTH, truth._asdict())
    return write_manifest(folder, [0], shard, None, about)
