"""TopK and Matryoshka SAEs, TXC-base and MLC: a crosscoder of one or several slots."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal, NamedTuple

import torch
from torch import Generator, Tensor, nn
from torch.nn.functional import mse_loss, normalize

from tempbench.activations.sampler import Batch
from tempbench.dictionaries import anti_dead
from tempbench.dictionaries.anti_dead import AuxKConfig
from tempbench.dictionaries.base import Loss
from tempbench.dictionaries.linear import LinearDictionary
from tempbench.errors import require, require_positive
from tempbench.shard import ALONE, Shard
from tempbench.sparse import Codes, ops, selection
from tempbench.sparse.kernels import Block

THRESHOLD_START, THRESHOLD_DECAY = 1000, 0.999
RESAMPLE_WINDOWS = 2048


@dataclass(frozen=True, kw_only=True)
class CrosscoderConfig(AuxKConfig):
    selection: Literal["topk", "batch-topk"] = "topk"
    """Keep the budget in every window, or on average over the batch."""
    subtract_bias: bool = False
    """Subtract b_dec from the input before encoding."""
    decoder_bias: bool = True
    """Train b_dec; otherwise it stays zero."""
    plain: bool = False
    """Start from a small encoder and zero biases, and leave gradients unprojected."""
    tied_init: bool = True
    """Start the encoder as a copy of the decoder; otherwise uniform on ±√(6 / its width)."""
    groups: tuple[float, ...] = (1.0,)
    """Where each nested Matryoshka group ends, as a share of the latents."""
    resample_every: int = 0
    """Steps between Bricken resamplings; 0 turns them off."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "resample_every", or_zero=True)
        require(
            self.groups[-1:] == (1,) and all(a < b for a, b in pairwise((0, *self.groups))),
            f"groups must rise from above 0 to 1, as in 0.2,1; not {self.groups}.",
        )


class Encoded(NamedTuple):
    codes: Codes
    dead_estimate: Tensor | None
    """The dead latents' decoding (rows, slots, d_in), if any may be dead and AuxK is on."""


class Crosscoder(LinearDictionary):
    """With the slots of a window concatenated into x,

        z = select(x · W_encᵀ + b_enc)      x̂ = z · W_dec + b_dec
        loss = SE(x − x̂) + aux_weight · AuxK

    SE sums over d_in and averages over rows and slots. With Matryoshka groups it is the mean over
    groups of the error from the latents up to that group's end. Both matrices are
    (d_sae, slots · d_in), so an atom is a row.
    """

    config: CrosscoderConfig
    threshold: Tensor
    steps: Tensor
    split_by_latent = ("W_dec", "W_enc", "b_enc", "dead.since_fired")

    def __init__(
        self, config: CrosscoderConfig, generator: Generator, shard: Shard = ALONE
    ) -> None:
        super().__init__()
        self.config = c = config
        self.shard = shard
        width = c.slots * c.d_in
        draw = shard.uniform(c.d_sae, width, 1, generator)
        self.W_dec = nn.Parameter(normalize(draw))
        self.W_enc = nn.Parameter(draw / c.d_sae**0.5 if c.plain else normalize(draw))
        if not c.tied_init:
            self.W_enc.data = shard.uniform(c.d_sae, width, (6 / width) ** 0.5, generator)
        self.b_enc = nn.Parameter(torch.zeros(len(draw)))
        self.b_dec = nn.Parameter(torch.zeros(c.slots, c.d_in), requires_grad=c.decoder_bias)
        self.dead = anti_dead.DeadLatents(c.d_sae, c.dead_threshold, shard)
        self.register_buffer("threshold", torch.tensor(0.0))
        self.register_buffer("steps", torch.tensor(0))

    def encoder_rows(self) -> Tensor:
        return self.W_enc.detach()

    def constraints(self) -> dict[Tensor, bool]:
        return {self.W_dec: not self.config.plain}

    def n_dead(self) -> int:
        return int(self.dead.count())

    @torch.no_grad()
    def initialise(self, batch: Batch) -> None:
        if self.config.decoder_bias and not self.config.plain:
            self.b_dec.copy_(anti_dead.geometric_median(self.windows(batch.x)[:, 0]))

    def _input(self, windows: Tensor) -> Tensor:
        if self.config.subtract_bias:
            windows = windows - self.shard.shared(self.b_dec)
        return windows.flatten(1)

    def _select(self, pre: Tensor) -> Codes:
        if self.config.selection == "batch-topk" and self.steps > 0:
            return selection.above(pre, self.threshold)
        return self.shard.top_k(pre, self.config.budget)

    def _training_codes(
        self, x: Tensor, k: int, watch: Tensor | None = None
    ) -> tuple[Codes, Tensor]:
        whole_batch = self.config.selection == "batch-topk"
        rule = selection.Largest(min(k, len(self.W_enc)), whole_batch)
        candidates, watched = ops.encode(x, self.W_enc, self.b_enc, rule, watch)
        return self.shard.largest(candidates, k, whole_batch), watched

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
        estimate = ops.decode_few(self.dead.aux_codes(c, pre, at_risk), self.W_dec, at_risk)
        return Encoded(codes, estimate.view(-1, c.slots, c.d_in))

    def _track_threshold(self, values: Tensor) -> None:
        """Follow the smallest kept activation, which replaces BatchTopK at inference.

        Until the running mean starts, the latest value stands in. So a short run's codes do not
        depend on their batch either.
        """
        smallest = torch.where(values > 0, values, torch.inf).min()
        smallest = self.shard.gather(smallest).min().nan_to_num(posinf=0)
        weight = torch.where(self.steps > THRESHOLD_START + 1, 1 - THRESHOLD_DECAY, 1.0)
        self.threshold += weight * (smallest - self.threshold)

    def _aux(self, residual: Tensor, dead_estimate: Tensor | None) -> Tensor | float:
        if dead_estimate is None:
            return 0.0
        return self.dead.aux_term(self.config, residual, dead_estimate)

    def _nested_error(self, codes: Codes, x: Tensor, columns: slice) -> tuple[Tensor, Tensor]:
        """The summed squared error on x (rows, columns), averaged over groups, and the full x̂."""
        c = self.config
        x_hat, errors = self.b_dec.flatten()[columns], []
        for first, last in pairwise([0, *(int(share * c.d_sae) for share in c.groups)]):
            block = Block(self.shard.within(slice(first, last)), columns)
            x_hat = x_hat + self.shard.sum(ops.decode(codes, self.W_dec, block))
            errors.append(mse_loss(x_hat, x, reduction="sum"))
        return torch.stack(errors).mean(), x_hat

    def loss(self, batch: Batch, generator: Generator) -> Loss:
        c = self.config
        x = self.windows(batch.x)[:, 0]
        tokens = len(x) * c.window
        codes, dead_estimate = self._encode_and_count(self._input(x), c.budget, tokens)
        if len(c.groups) > 1:
            error, x_hat = self._nested_error(codes, x.flatten(1), slice(None))
            residual = x - x_hat.view_as(x)
        else:
            decoded = self.shard.sum(ops.decode(codes, self.W_dec)).view_as(x)
            error, residual = ops.squared_error(decoded, self.b_dec, x)
        return Loss(error / (len(x) * c.slots) + self._aux(residual, dead_estimate), tokens)

    @torch.no_grad()
    def after_step(self, step: int, draw: Callable[[int], Batch], generator: Generator) -> None:
        """Bricken resampling: restart up to half the latents, those silent on fresh windows."""
        c = self.config
        if not c.resample_every or step == 0 or step % c.resample_every:
            return
        fired = self.encode_sequences(draw(RESAMPLE_WINDOWS).x[:, : c.window]).fired()
        silent = ~self.shard.join(fired, c.d_sae)
        places = silent.cumsum(0) - 1
        chosen = silent & (places < c.d_sae // 2)
        norm = self.shard.join(self.W_enc.norm(dim=1), c.d_sae)[~chosen].median()
        directions = torch.randn(int(chosen.sum()), self.W_enc.shape[1], generator=generator)
        chosen, places = self.shard.own(chosen), self.shard.own(places)
        directions = normalize(directions[places[chosen].cpu()]).to(self.W_enc)
        self.W_enc[chosen] = directions * norm
        self.W_dec[chosen] = directions
        self.b_enc[chosen] = 0
        self.dead.since_fired[chosen] = 0
