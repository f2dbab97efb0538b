"""Dictionaries that try to beat the pooled SAE on real text. None does, so none is shipped.

`rivalry.py` trains and scores them, and docs/verdicts.md has the figures.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Generator, Tensor
from torch.nn.functional import avg_pool1d, cosine_similarity, normalize

from tempbench import Dictionary, DictionaryConfig
from tempbench.activations.sampler import Batch
from tempbench.dictionaries.base import Loss
from tempbench.dictionaries.crosscoder import Crosscoder, CrosscoderConfig
from tempbench.dictionaries.txc_conv import TXCConv
from tempbench.sparse import Codes

WHITENING_STEPS = 100


class Decays(TXCConv):
    """A txc-conv whose filters start as decays into the past, over 0.3 to T tokens."""

    @torch.no_grad()
    def initialise(self, batch: Batch) -> None:
        super().initialise(batch)
        c = self.config
        scales = 0.3 * (c.window / 0.3) ** torch.linspace(0, 1, c.d_sae * c.rank)
        decays = (-torch.arange(c.window).flip(0) / scales[:, None]).exp()
        for filters in (self.enc_filters, self.dec_filters):
            filters.copy_(normalize(decays.view(c.d_sae, -1)) / c.filter_gain)


class Slow(TXCConv):
    """A txc-conv whose first quarter of latents is rewarded for changing little along a text."""

    def loss(self, batch: Batch, generator: Generator) -> Loss:
        total, tokens = super().loss(batch, generator)
        z = self.encode(batch.x).to_dense()[..., : self.config.d_sae // 4]
        change = 1 - cosine_similarity(z[:, 1:], z[:, :-1], dim=2).mean()
        return Loss(total + 0.2 * total.detach() * change, tokens)


@dataclass(frozen=True, kw_only=True)
class SplitConfig(DictionaryConfig):
    window: int = 32
    long_latents: int = 256
    long_k: int = 16

    @property
    def sample_length(self) -> int:
        return 2 * self.window

    @property
    def sample_windows(self) -> int:
        """So `batch_size` counts tokens, as it does for the rival."""
        return self.sample_length


def _rows(x: Tensor) -> Batch:
    return Batch(x.reshape(-1, 1, x.shape[-1]))


class Split(Dictionary):
    """A per-token TopK SAE, and a second one of the window's mean direction."""

    config: SplitConfig

    def __init__(self, config: SplitConfig, generator: Generator) -> None:
        super().__init__()
        self.config = c = config

        def sae(d_in: int, d_sae: int, k: int | None) -> Crosscoder:
            sizes = CrosscoderConfig(d_in=d_in, d_sae=d_sae, k_pos=k, subtract_bias=True)
            return Crosscoder(sizes, generator)

        self.token = sae(c.d_in, c.d_sae - c.long_latents, c.k_pos)
        width = self.stream(torch.zeros(1, 1, c.d_in)).shape[2]
        self.long = sae(width, c.long_latents, c.long_k)

    def stream(self, x: Tensor) -> Tensor:
        """What the long group averages (sequences, positions, width), from the activations."""
        return normalize(x - self.token.b_dec, dim=2)

    @torch.no_grad()
    def means(self, x: Tensor) -> Tensor:
        return 10 * avg_pool1d(self.stream(x).mT, self.config.window, 1).mT

    def long_codes(self, x: Tensor) -> Tensor:
        return self.long.encode(self.means(x)).to_dense()

    def long_loss(self, x: Tensor, generator: Generator) -> Tensor:
        return self.long.loss(_rows(self.means(x)), generator).total

    def encode_sequences(self, x: Tensor) -> Codes:
        last = self.token.encode(x[:, self.config.window - 1 :]).to_dense()
        return Codes.from_dense(torch.cat([last, self.long_codes(x)], 2).flatten(0, 1))

    def encode_windows(self, windows: Tensor) -> Codes:
        return self.encode_sequences(windows)

    def decode_windows(self, codes: Codes) -> Tensor:
        """Only the last token is reconstructed. These are judged by their probes."""
        last = self.token.decode(codes.to_dense()[:, : self.token.config.d_sae])
        return torch.cat([self.token.b_dec.expand(len(last), self.config.window - 1, -1), last], 1)

    def initialise(self, batch: Batch) -> None:
        self.token.initialise(_rows(batch.x))
        self.long.initialise(_rows(self.means(batch.x)))

    def constraints(self) -> dict[Tensor, bool]:
        return self.token.constraints() | self.long.constraints()

    def loss(self, batch: Batch, generator: Generator) -> Loss:
        total, tokens = self.token.loss(_rows(batch.x), generator)
        return Loss(total + self.long_loss(batch.x, generator), tokens)


class Residual(Split):
    """The long group codes what the per-token SAE leaves unexplained."""

    def stream(self, x: Tensor) -> Tensor:
        return normalize(x - self.token.reconstruct(x).reconstruction[:, :, 0], dim=2)


class OverCodes(Split):
    """The long group is a sparse code of the pooled per-token codes."""

    def stream(self, x: Tensor) -> Tensor:
        return normalize(self.token.encode(x).to_dense().sqrt(), dim=2)


class Forecast(Split):
    """The long group reads the window's whitened mean, and predicts that of the next window."""

    whitener: Tensor
    covariance: Tensor

    def __init__(self, config: SplitConfig, generator: Generator) -> None:
        super().__init__(config, generator)
        self.register_buffer("whitener", torch.eye(config.d_in))
        self.register_buffer("covariance", torch.zeros(config.d_in, config.d_in))

    def means(self, x: Tensor) -> Tensor:
        return super().means(x) @ self.whitener

    def long_loss(self, x: Tensor, generator: Generator) -> Tensor:
        if self.token.steps <= WHITENING_STEPS:
            self.covariance += self.stream(x).detach().flatten(0, 1).T.cov() / WHITENING_STEPS
        ends = self.means(x)[:, [0, -1]]
        forecast = self.long.reconstruct(ends).reconstruction[:, :, 0]
        return (forecast - ends.flip(1)).square().sum(2).mean()

    def after_step(self, step: int, draw: Callable[[int], Batch], generator: Generator) -> None:
        if step == WHITENING_STEPS:
            variances, axes = torch.linalg.eigh(self.covariance)
            self.whitener.copy_(axes * (variances / variances.mean() + 0.1).rsqrt() @ axes.T)


class Folded(Split):
    """The rival folded into a dictionary: half the latents are the other half's window means."""

    def long_codes(self, x: Tensor) -> Tensor:
        return avg_pool1d(self.token.encode(x).to_dense().mT, self.config.window, 1).mT

    def long_loss(self, x: Tensor, generator: Generator) -> Tensor:
        return x.new_zeros(())


# A txc-conv's batch_size counts windows. These make a step read about 512 tokens.
IDEAS: dict[str, tuple[Any, dict[str, Any]]] = {
    "conv": ("txc-conv", {"window": 4, "batch_size": 368}),
    "tight": ("txc-conv", {"window": 4, "batch_size": 368, "k_win": 8}),
    "decays": (Decays, {"window": 32, "stretch": 32, "batch_size": 256}),
    "slow": (Slow, {"window": 4, "batch_size": 368}),
    "split": (Split, {}),
    "residual": (Residual, {}),
    "over-codes": (OverCodes, {}),
    "forecast": (Forecast, {}),
    "folded": (Folded, {"long_latents": 512}),
}
