"""TopK SAE, TXC-base and MLC: one crosscoder over one slot, T positions or L layers."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple

import torch
from torch import Generator, Tensor, nn
from torch.nn.functional import normalize

from tempbench.activations.sampler import Batch
from tempbench.dictionaries import anti_dead
from tempbench.dictionaries.base import DictionaryConfig, Loss
from tempbench.dictionaries.linear import LinearDictionary
from tempbench.errors import require_positive
from tempbench.sparse import Codes, ops, selection

THRESHOLD_START, THRESHOLD_DECAY = 1000, 0.999
RESAMPLE_WINDOWS = 2048


@dataclass(frozen=True, kw_only=True)
class CrosscoderConfig(DictionaryConfig):
    selection: Literal["topk", "batch-topk"] = "topk"
    """Keep the budget in every window, or on average over the batch."""
    subtract_bias: bool = False
    """Subtract b_dec from the input before encoding."""
    decoder_bias: bool = True
    """Train b_dec; otherwise it stays zero."""
    plain: bool = False
    """Start from a small encoder and zero biases, and leave gradients unprojected."""
    aux_weight: float = 1 / 32
    """Weight of AuxK; 0 turns it off."""
    aux_k: int | None = None
    """Dead latents that AuxK uses in a row; by default min(512, d_in/2)."""
    dead_threshold: int = 10_000_000
    """Tokens without firing after which a latent is dead."""
    resample_every: int = 0
    """Steps between Bricken resamplings; 0 turns them off."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "aux_k", "dead_threshold")
        require_positive(self, "aux_weight", "resample_every", or_zero=True)

    @property
    def aux_budget(self) -> int:
        return self.aux_k or max(1, min(512, self.d_in // 2))


class Encoded(NamedTuple):
    codes: Codes
    dead_estimate: Tensor | None
    """The dead latents' decoding (rows, slots, d_in), if any may be dead and AuxK is on."""


class Crosscoder(LinearDictionary):
    """With the slots of a window concatenated into x,

        z = select(x · W_encᵀ + b_enc)      x̂ = z · W_dec + b_dec
        loss = SE(x − x̂) + aux_weight · AuxK

    SE sums over d_in and averages over rows and slots. Both matrices are (d_sae, slots · d_in),
    so an atom is a row.
    """

    config: CrosscoderConfig
    threshold: Tensor
    steps: Tensor

    def __init__(self, config: CrosscoderConfig, generator: Generator) -> None:
        super().__init__()
        self.config = c = config
        draw = torch.empty(c.d_sae, c.slots * c.d_in).uniform_(-1, 1, generator=generator)
        self.W_dec = nn.Parameter(normalize(draw))
        self.W_enc = nn.Parameter(draw / c.d_sae**0.5 if c.plain else normalize(draw))
        self.b_enc = nn.Parameter(torch.zeros(c.d_sae))
        self.b_dec = nn.Parameter(torch.zeros(c.slots, c.d_in), requires_grad=c.decoder_bias)
        self.dead = anti_dead.DeadLatents(c.d_sae, c.dead_threshold)
        self.register_buffer("threshold", torch.tensor(0.0))
        self.register_buffer("steps", torch.tensor(0))

    def encoder_rows(self) -> Tensor:
        return self.W_enc.detach()

    def constraints(self) -> dict[Tensor, bool]:
        return {self.W_dec: not self.config.plain}

    def n_dead(self) -> int:
        return int(self.dead.mask().sum())

    @torch.no_grad()
    def initialise(self, batch: Batch) -> None:
        if self.config.decoder_bias and not self.config.plain:
            self.b_dec.copy_(anti_dead.geometric_median(self.windows(batch.x)[:, 0]))

    def _input(self, windows: Tensor) -> Tensor:
        return (windows - self.b_dec if self.config.subtract_bias else windows).flatten(1)

    def _select(self, pre: Tensor) -> Codes:
        if self.config.selection == "batch-topk" and self.steps > 0:
            return selection.above(pre, self.threshold)
        return selection.top_k(pre, self.config.budget)

    def _training_codes(
        self, x: Tensor, k: int, watch: Tensor | None = None
    ) -> tuple[Codes, Tensor]:
        rule = selection.top_k if self.config.selection == "topk" else selection.batch_top_k
        return ops.encode(x, self.W_enc, self.b_enc, partial(rule, k=k), watch)

    def _encode_and_count(self, x: Tensor, k: int, tokens: int) -> Encoded:
        """Encode x (rows, width) for training, and update the dead count and the threshold."""
        c = self.config
        at_risk = self.dead.at_risk(tokens) if c.aux_weight else None
        codes, pre = self._training_codes(x, k, at_risk)
        self.dead.observe(codes, tokens)
        if c.selection == "batch-topk":
            self._track_threshold(codes.values.detach())
        self.steps += 1
        if at_risk is None or not len(at_risk):
            return Encoded(codes, None)
        dead = self.dead.mask()[at_risk]
        estimate = anti_dead.aux_reconstruction(pre * dead, at_risk, self.W_dec, c.aux_budget)
        return Encoded(codes, estimate.view(-1, c.slots, c.d_in))

    def _track_threshold(self, values: Tensor) -> None:
        """Follow the smallest kept activation, which replaces BatchTopK at inference.

        Until the running mean starts, the latest value stands in. So a short run's codes do not
        depend on their batch either.
        """
        smallest = torch.where(values > 0, values, torch.inf).min().nan_to_num(posinf=0)
        weight = torch.where(self.steps > THRESHOLD_START + 1, 1 - THRESHOLD_DECAY, 1.0)
        self.threshold += weight * (smallest - self.threshold)

    def _aux(self, residual: Tensor, dead_estimate: Tensor | None) -> Tensor | float:
        if dead_estimate is None:
            return 0.0
        loss = anti_dead.aux_loss(residual.detach(), dead_estimate)
        return self.config.aux_weight * loss * self.dead.mask().any()

    def loss(self, batch: Batch, generator: Generator) -> Loss:
        c = self.config
        x = self.windows(batch.x)[:, 0]
        tokens = len(x) * c.window
        codes, dead_estimate = self._encode_and_count(self._input(x), c.budget, tokens)
        decoded = ops.decode(codes, self.W_dec).view_as(x)
        error, residual = ops.squared_error(decoded, self.b_dec, x)
        return Loss(error / (len(x) * c.slots) + self._aux(residual, dead_estimate), tokens)

    @torch.no_grad()
    def after_step(self, step: int, draw: Callable[[int], Batch], generator: Generator) -> None:
        """Bricken resampling: restart up to half the latents, those silent on fresh windows."""
        c = self.config
        if not c.resample_every or step == 0 or step % c.resample_every:
            return
        fired = self.encode_sequences(draw(RESAMPLE_WINDOWS).x[:, : c.window]).fired()
        chosen = (~fired).nonzero()[: c.d_sae // 2, 0]
        others = torch.ones_like(fired).index_fill_(0, chosen, False)
        directions = torch.randn(len(chosen), self.W_enc.shape[1], generator=generator)
        directions = normalize(directions).to(self.W_enc)
        self.W_enc[chosen] = directions * self.W_enc.norm(dim=1)[others].median()
        self.W_dec[chosen] = directions
        self.b_enc[chosen] = 0
        self.dead.since_fired[chosen] = 0
