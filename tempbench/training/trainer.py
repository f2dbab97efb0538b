"""One training step, and the state that a checkpoint has to hold."""

import math
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor

from tempbench.activations.feed import Feed
from tempbench.activations.sampler import Batch, Sampler
from tempbench.devices import DTYPES, Precision, resolve_precision, seeded
from tempbench.dictionaries import Dictionary, DictionaryConfig, is_custom
from tempbench.dictionaries.base import Loss
from tempbench.errors import require, require_positive
from tempbench.sparse.kernels import PLAIN, Kernels, kernels_for, quickest, using
from tempbench.training.checkpoints import Schedule, State
from tempbench.training.optimiser import FusedAdam

SMOKE_STEPS = 1000


@dataclass(frozen=True, kw_only=True)
class TrainConfig:
    """How to train. Fields with `compare=False` change no result, and stay out of a run's key."""

    steps: int = 20_000
    batch_size: int = 1024
    """Tokens, pairs, windows or sequences in a step, whichever the architecture reads."""
    lr: float = 3e-4
    warmup_steps: int = 1000
    """The learning rate rises linearly over these steps."""
    lr_decay: float = 0.0
    """The share of the steps, at the end, over which the learning rate falls linearly to 0."""
    seed: int = 42
    skip_outliers: bool = False
    """Train on no sample that holds an outlier token."""
    skip_positions: int = 0
    """Train on none of a sequence's first positions, this many with position 0."""
    clip_norm: float = 0.0
    """Shrink any token whose norm is over this many times its batch's median; 0 turns it off."""
    precision: Precision = "auto"
    """The precision of matrix products. Weights stay in fp32. The paper used fp16, on A40s."""
    moments: Literal["fp32", "bf16"] = "fp32"
    """The precision of Adam's moments. bf16, rounded stochastically, halves their memory."""
    kernels: Literal["auto", "no-int8", "torch"] = field(default="auto", compare=False)
    """`no-int8` turns a CPU's screening off, and `torch` all the compiled kernels."""
    mps: bool = field(default=False, compare=False)
    """Train on Apple's GPU."""
    eval_every: int = field(default=100, compare=False)
    """Steps between points of the held-out curve."""
    checkpoint_every: int | None = field(default=None, compare=False)
    """Steps between checkpoints; by default three minutes, or more if they are slow."""

    def __post_init__(self) -> None:
        require_positive(self, "steps", "batch_size", "lr", "eval_every", "checkpoint_every")
        require_positive(self, "warmup_steps", "skip_positions", "clip_norm", or_zero=True)
        require(0 <= self.seed < 2**32, f"seed must be from 0 to {2**32 - 1}, not {self.seed}.")
        require(
            0 <= self.lr_decay <= 1,
            f"lr_decay is a share of the steps, from 0 to 1, not {self.lr_decay}.",
        )

    def rate(self, step: int) -> float:
        """The learning rate of a step, counted from 0. A decay reaches 0 just after the last."""
        share = min(1, (step + 1) / max(self.warmup_steps, 1))
        if self.lr_decay:
            share = min(share, max(0, self.steps - step) / (self.lr_decay * self.steps))
        return self.lr * share


def is_toy(dictionary: DictionaryConfig) -> bool:
    """Whether a dictionary is so small that it trains on one core, gaining little from more."""
    return dictionary.d_sae * dictionary.d_in <= 1 << 15


class Trainer:
    """Trains a dictionary in place, one step at a time.

    Step s draws all its randomness from (seed, s), so a checkpoint needs no generator.
    """

    def __init__(
        self, dictionary: Dictionary, config: TrainConfig, sampler: Sampler, device: torch.device
    ) -> None:
        self.dictionary = dictionary.to(device)
        self.config, self.device = config, device
        self.precision = resolve_precision(config.precision, device)
        self.optimiser = FusedAdam(
            dictionary,
            dictionary.constraints(),
            self.precision == "fp16",
            DTYPES[config.moments],
            shard=dictionary.shard,
            split=dictionary.split_by_latent,
        )
        self.steps_done = self.tokens_seen = 0
        state = State.of(self.dictionary, self._tensors())
        self.schedule = Schedule(sum(map(state.size, state.tensors)))
        self._sampler = sampler
        self._custom = is_custom(dictionary)
        count = dictionary.config.samples_in(config.batch_size)
        self._feed = Feed(sampler, count, config.seed, device)
        # Once it has freed a block this large, glibc keeps smaller ones for reuse. Otherwise
        # every step would return its temporaries to the system and fault them in again.
        torch.empty(31 << 20, dtype=torch.uint8)

    @property
    def kernels(self) -> Kernels:
        """The kernels that the steps run on."""
        if self.config.kernels == "torch":
            return PLAIN
        if self.config.kernels == "no-int8":
            return quickest(self.device, int8=False)
        return kernels_for(self.optimiser.scale)

    def step(self) -> Tensor:
        """Train on one batch. Returns the loss, or NaN if the gradients were unusable."""
        c, step = self.config, self.steps_done
        batch, rng = self._feed.batch(step)
        if c.clip_norm:
            batch = batch.clipped(c.clip_norm, self.dictionary.config.d_in)

        def draw(count: int) -> Batch:
            return self._sampler.draw(count, rng, self.device)

        if not self.dictionary.training:
            self.dictionary.train()
        seed = int(rng.integers(2**32))
        generator = torch.Generator().manual_seed(seed)
        # A user's module may draw from the global generator, as dropout does.
        randomness = seeded(seed ^ 1, self.device) if self._custom else nullcontext()
        with using(self.kernels), randomness, torch.enable_grad():
            half = self.precision != "fp32"
            with (
                torch.autocast(self.device.type, DTYPES[self.precision]) if half else nullcontext()
            ):
                loss = self.dictionary.loss(batch, generator)
            require(
                isinstance(loss, Loss) and loss.total.requires_grad and not loss.total.ndim,
                "loss() must return Loss(total, tokens), with a scalar total that depends on the "
                "parameters.",
            )
            self.optimiser.backward(loss.total)
            norm = self.optimiser.step(c.rate(step))
            with torch.no_grad():
                self.dictionary.after_step(step, draw, generator)
        self.steps_done += 1
        self.tokens_seen += loss.tokens
        # An overflow is routine while a smaller loss scale can still cure it.
        usable = norm.isfinite() | (self.optimiser.scale > 2**-16) & (self.precision == "fp16")
        return torch.where(usable, loss.total.detach(), torch.nan)

    def _tensors(self) -> dict[str, Tensor]:
        moments = {f"optimiser.{name}": t for name, t in self.optimiser.state().items()}
        return self.dictionary.state_dict() | moments

    def parameters(self) -> int:
        """The number of weights that are trained, in all shards."""
        named = self.dictionary.named_parameters()
        state = State.of(self.dictionary, {name: p for name, p in named if p.requires_grad})
        return sum(math.prod(state.shape(name)) for name in state.tensors)

    def write_weights(self, path: Path) -> None:
        """Write the whole dictionary's weights."""
        State.of(self.dictionary, self.dictionary.state_dict()).write(path)

    def save(self, path: Path) -> None:
        """Write a checkpoint: the weights, the optimiser's state and the step."""
        progress = torch.tensor([self.steps_done, self.tokens_seen])
        with self.schedule.saving():
            State.of(self.dictionary, self._tensors() | {"progress": progress}).write(
                path, checksum=True
            )

    def restore(self, path: Path) -> None:
        """Continue from a checkpoint that `save` wrote, with any number of processes."""
        progress = torch.zeros(2, dtype=torch.long)
        tensors = self._tensors() | {"progress": progress}
        if self.precision != "fp16":
            # The run may have started on a GPU that needed loss scaling.
            del tensors["optimiser.scale"]
        State.of(self.dictionary, tensors).read(path)
        self.steps_done, self.tokens_seen = progress.tolist()
