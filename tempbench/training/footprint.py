"""The memory and time that a run will take, for any dictionary and without training it."""

import math
import time
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tempbench.activations.sampler import Picks, Sampler
from tempbench.devices import DTYPES, default_device
from tempbench.dictionaries import Dictionary, DictionaryConfig
from tempbench.errors import InputError
from tempbench.shard import ALONE
from tempbench.sparse.kernels import PLAIN, using
from tempbench.training.architectures import count_parameters, fresh
from tempbench.training.loop import held_out_batch, held_out_scores
from tempbench.training.run import Setup
from tempbench.training.tracing import META, Allocations, ResultsOnly
from tempbench.training.trainer import TrainConfig, Trainer, is_toy

DEAD_SHARE = 0.5
"""The latents that AuxK is taken to work on, in a run that is long enough for any to die."""
FEW_LATENTS = 256
TRACED_BYTES, TRACED_SAMPLES = range(1 << 27, 1 << 52), 1 << 22
"""Smaller runs are not worth tracing, and larger ones overflow a tensor's size."""
TIMED_PRODUCTS = {"cpu": 1e10, "gpu": 2e12}
"""The most multiplications in the forward pass of a step that is timed."""
TIMED_PARAMETERS, TIMED_STEPS, TIMED_POSITIONS = 1e8, 2, 256


class Footprint(NamedTuple):
    """The bytes of a run on its device."""

    weights: int
    state: int
    """What it holds between steps: the weights, their gradients and Adam's moments."""
    peak: int
    """With the batch and all else that a step, or a point of the held-out curve, holds at once."""
    gaps: int = 0
    """What a CPU's heap wastes on top of that: about as much as a step's small blocks take."""


class _Noise(Sampler):
    """Gives samples of the shape that a dictionary trains on, with no cache behind them."""

    fixed = False

    def __init__(self, config: DictionaryConfig, positions: int, device: torch.device) -> None:
        self.width, self._device = config.n_layers * config.d_in, device
        self._positions, self._whole = config.sample_length or positions, not config.sample_length
        self._made: dict[int, Tensor] = {}

    def pick(self, count: int, rng: np.random.Generator) -> Picks:
        lengths = torch.full((count,), self._positions) if self._whole else None
        return Picks(np.broadcast_to(np.int64(0), (count, self._positions)), lengths)

    def gather(self, tokens: NDArray[np.int64], pin: bool = False) -> Tensor:
        shape = (*tokens.shape, self.width)
        if self._device == META:
            return torch.empty(shape, dtype=torch.float16, device=META)
        if len(tokens) not in self._made:  # drawing it takes longer than a small step
            noise = torch.randn(shape, generator=torch.Generator().manual_seed(0))
            self._made[len(tokens)] = noise.half()
        return self._made[len(tokens)].clone()


def parameters(setup: Setup) -> int:
    if setup.own is None:
        return count_parameters(setup.config)
    return sum(p.numel() for p in fresh(setup.config, 0, setup.own).parameters())


def narrowed(setup: Setup, d_sae: int) -> Setup:
    """The setup with about `d_sae` latents and its budget in proportion, where that is possible."""
    config, d_sae = setup.config, 64 * math.ceil(d_sae / 64)
    if setup.own is not None or d_sae >= config.d_sae:
        return setup
    budget = {
        name: math.ceil(k * d_sae / config.d_sae) for name, k in config.budget_setting.items()
    }
    try:
        return replace(setup, config=replace(config, d_sae=d_sae, **budget))
    except InputError:
        return narrowed(setup, 2 * d_sae)


def one_share(setup: Setup) -> Setup:
    """A run as large as one process's share of the latents. It selects the whole budget."""
    if setup.shard == ALONE:
        return setup
    d_sae = max(math.ceil(setup.config.d_sae / setup.shard.count), setup.config.budget)
    return replace(setup, config=replace(setup.config, d_sae=d_sae), shard=ALONE)


def windows_in_step(setup: Setup, positions: int) -> int:
    """The windows that a step trains on, where a whole sequence has this many positions."""
    return setup.training.batch_size * (1 if setup.config.sample_length else positions)


def _allowed(config: DictionaryConfig) -> int:
    """The active latents that the budget allows in one code."""
    return config.budget * (config.slots if config.selects_by_slot else 1)


@torch.no_grad()
def density(setup: Setup) -> float:
    """The share of a code that is not zero. Any beyond the budget is found on a narrow copy."""
    small = narrowed(setup, FEW_LATENTS)
    c, generator = small.config, torch.Generator().manual_seed(0)
    x = torch.randn(c.window + 8, c.n_layers * c.d_in, generator=generator)
    with using(PLAIN):
        codes = fresh(c, 0, setup.own).cpu().eval().encode(x)
    beyond = max(0, len(codes.values) / codes.n_rows - _allowed(c)) / c.n_latents
    return min(1, beyond + _allowed(setup.config) / setup.config.n_latents)


def rough_footprint(setup: Setup, positions: int) -> Footprint:
    """An upper bound by arithmetic, which is quick but can be several times too high."""
    config, weights = setup.config, 4 * parameters(setup)
    rows = max(windows_in_step(setup, positions), 1024 if config.sample_length else 16 * positions)
    width = (config.sample_length or 1) * config.n_layers * config.d_in
    state = 2 * weights + weights * DTYPES[setup.training.moments].itemsize // 2
    return Footprint(weights, state, 2 * state + 4 * rows * 20 * (config.d_sae + width))


def _on_meta(setup: Setup) -> Dictionary:
    if isinstance(setup.own, Dictionary):
        return fresh(setup.config, 0, setup.own).to(META)
    with META:
        return fresh(setup.config, 0, setup.own)


def _trace(setup: Setup, positions: int) -> Footprint:
    config, plain = setup.config, setup.training.kernels == "torch"
    training = replace(setup.training, precision="fp32", kernels="auto")
    tokens = training.steps * windows_in_step(setup, positions) * config.window
    noise, count = _Noise(config, positions, META), Allocations(density(setup))
    with count, using(PLAIN if plain else ResultsOnly(default_device())):
        trainer = Trainer(_on_meta(setup), training, noise, META)
        state, small_state = count.alive, count.small_alive
        held_out = held_out_batch(noise, trainer.dictionary)
        count.vector_share = DEAD_SHARE if tokens > getattr(config, "dead_threshold", tokens) else 0
        trainer.step()
        count.vector_share = 1
        held_out_scores(trainer.dictionary, held_out)
    return Footprint(4 * parameters(setup), state, count.peak, count.small_peak - small_state)


def footprint(setup: Setup, positions: int) -> Footprint:
    """Trace a float32 step and a held-out point on the meta device, which allocates nothing."""
    rough = rough_footprint(setup, positions)
    if rough.peak not in TRACED_BYTES or setup.training.batch_size > TRACED_SAMPLES:
        return rough._replace(peak=max(rough.state, rough.peak // 2))
    if setup.own is None:
        return _traced(replace(setup, training=replace(setup.training, seed=0)), positions)
    try:
        return _trace(setup, positions)
    except Exception:  # a user's code may need real data anywhere
        return rough._replace(peak=max(rough.state, rough.peak // 2))


_traced = lru_cache(maxsize=256)(_trace)


def _quickest(action: Callable[[], Tensor]) -> float:
    """The seconds of the quickest of a few calls, after one that compiles the kernels."""
    times = []
    for _ in range(1 + TIMED_STEPS):
        start = time.perf_counter()
        action().cpu()
        times.append(time.perf_counter() - start)
    return min(times[1:])


def _time_step(setup: Setup, positions: int, device: torch.device) -> float:
    noise = _Noise(setup.config, positions, torch.device("cpu"))
    return _quickest(Trainer(fresh(setup.config, 0, setup.own), setup.training, noise, device).step)


@torch.no_grad()
def _time_encoding(setup: Setup, positions: int, device: torch.device) -> float:
    c, dictionary = setup.config, fresh(setup.config, 0).to(device).eval()
    shape = (positions + c.window - 1, c.n_layers * c.d_in)
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(device)
    return _quickest(lambda: dictionary.encode(x).values)


@lru_cache(maxsize=256)
def _once(timer: Callable[..., float], setup: Setup, positions: int, device: torch.device) -> float:
    return timer(setup, positions, device)


def _extrapolated(
    timed: Callable[[Setup], float], setup: Setup, windows: int, device: torch.device
) -> float:
    """The time of work on this many windows. If it is long, two narrower copies are timed."""
    products = TIMED_PRODUCTS["cpu" if device.type == "cpu" else "gpu"]
    small, d_sae = setup, setup.config.d_sae
    while parameters(small) > min(TIMED_PARAMETERS, products / windows) and d_sae >= FEW_LATENTS:
        d_sae //= 2
        small = narrowed(setup, d_sae)
    seconds, smaller = timed(small), narrowed(small, small.config.d_sae // 2)
    proportional = seconds / parameters(small)
    if small == setup or smaller == small:
        return proportional * parameters(setup)
    slope = (seconds - timed(smaller)) / (parameters(small) - parameters(smaller))
    # The difference of two timings is noisy, so it may correct the proportion only so far.
    slope = min(max(slope, proportional / 3), proportional)
    return seconds + slope * (parameters(setup) - parameters(small))


def _alike(config: DictionaryConfig) -> DictionaryConfig:
    """A config that takes the same time. A toy's hardly depends on its budget."""
    return replace(config, k_pos=1, k_win=None) if is_toy(config) and config.k_pos else config


def step_seconds(setup: Setup, positions: int, device: torch.device) -> float:
    """The time of a training step, from a few steps on noise."""
    if setup.own is not None:
        return _time_step(setup, positions, device)
    # Runs that differ only in these take the same time, and are timed once.
    training = replace(setup.training, seed=0, steps=1, lr=1e-4)
    setup = replace(setup, config=_alike(setup.config), training=training)
    timed = partial(_once, _time_step, positions=positions, device=device)
    return _extrapolated(timed, setup, windows_in_step(setup, positions), device)


def window_seconds(config: DictionaryConfig, device: torch.device) -> float:
    """The time that a dictionary of one of our families takes to encode one window."""
    timed = partial(_once, _time_encoding, positions=TIMED_POSITIONS, device=device)
    seconds = _extrapolated(timed, Setup(_alike(config), TrainConfig()), TIMED_POSITIONS, device)
    return seconds / TIMED_POSITIONS
