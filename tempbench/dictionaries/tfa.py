"""The temporal feature analyzer of Lubana et al. (2025)."""

import math
from dataclasses import dataclass
from functools import partial

import torch
from torch import Generator, Tensor, nn
from torch.nn.functional import normalize, pad, scaled_dot_product_attention

from tempbench.activations.sampler import Batch
from tempbench.dictionaries.base import (
    CHUNK_FLOATS,
    Dictionary,
    DictionaryConfig,
    ImpossibleError,
    Loss,
    Output,
)
from tempbench.sparse import Codes, ops, selection

HEADS = 4


@dataclass(frozen=True, kw_only=True)
class TFAConfig(DictionaryConfig):
    positions: bool = False
    """Add sinusoidal position encodings to the inputs of queries and keys (TFA-pos)."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.d_sae % HEADS:
            raise ImpossibleError(
                f"TFA has {HEADS} heads, so --d-sae must be a multiple of {HEADS}, "
                f"not {self.d_sae}."
            )

    @property
    def sample_length(self) -> None:
        return None


def _linear(width: int, outputs: int, row_norm: float, generator: Generator) -> nn.Linear:
    layer = nn.Linear(width, outputs)
    with torch.no_grad():
        layer.weight.copy_(row_norm * normalize(layer.weight.normal_(generator=generator)))
        layer.bias.uniform_(-(width**-0.5), width**-0.5, generator=generator)
    return layer


def _sinusoids(length: int, width: int, like: Tensor) -> Tensor:
    rates = 10_000 ** (-torch.arange(0, width, 2, dtype=like.dtype, device=like.device) / width)
    angles = torch.arange(length, dtype=like.dtype, device=like.device)[:, None] * rates
    return torch.stack([angles.sin(), angles.cos()], -1).flatten(1)


class TFA(Dictionary):
    """Splits each token's code into a part predicted from its past and a sparse novel part.

    With y = scale · x − b_dec, λ = 1/(4 d_in) and D = W_dec, which is also the encoder:

        e_t = ReLU(λ y_t Dᵀ)        q_t = ReLU(attention from e_t to 0, e_0 … e_{t−1})
        predicted_t = α_t q_t,  where α_t q_t D is the projection of y_t on q_t D
        novel_t = TopK(λ (y_t − predicted_t D) Dᵀ)
        loss = SE(y − (predicted + novel) D)
    """

    config: TFAConfig
    scale: Tensor

    def __init__(self, config: TFAConfig, generator: Generator) -> None:
        super().__init__()
        self.config = config
        width = config.d_sae
        narrow = width // math.gcd(width // HEADS, 64)
        self.W_dec = nn.Parameter(torch.randn(width, config.d_in, generator=generator))
        self.b_dec = nn.Parameter(torch.zeros(config.d_in))
        self.query = _linear(width, narrow, (narrow / HEADS) ** -0.5, generator)
        self.key = _linear(width, narrow, (narrow / HEADS) ** -0.5, generator)
        self.value = _linear(width, width, (width / HEADS) ** -0.5, generator)
        self.output = _linear(width, width, width**-0.5, generator)
        self.register_buffer("scale", torch.tensor(1.0))

    def slabs(self) -> Tensor:
        return (self.W_dec.detach() / self.scale)[:, None]

    def encoder_rows(self) -> Tensor:
        return self.W_dec.detach() * self.scale / (4 * self.config.d_in)

    def initialise(self, batch: Batch) -> None:
        self.scale.copy_(self.config.d_in**0.5 / batch.x.norm(dim=-1)[batch.mask()].mean())

    def _attend(self, codes: Tensor) -> Tensor:
        past = pad(codes[:, :-1], (0, 0, 1, 0))
        _, length, width = codes.shape
        where = _sinusoids(length, width, self.b_dec) if self.config.positions else 0
        q, k, v = (
            part.unflatten(-1, (HEADS, -1)).transpose(1, 2)
            for part in (self.query(codes + where), self.key(past + where), self.value(past))
        )
        mixed = scaled_dot_product_attention(q, k, v, is_causal=True)
        return torch.relu(self.output(mixed.transpose(1, 2).flatten(2)))

    def _analyse(self, x: Tensor) -> tuple[Tensor, Codes, Tensor]:
        """From x (sequences, positions, d_in): the predicted code, the novel one and scale · x̂."""
        c = self.config
        y, gain = self.scale * x - self.b_dec, 1 / (4 * c.d_in)
        q = self._attend((gain * y @ self.W_dec.T).relu())
        v = (q @ self.W_dec).to(y.dtype)
        alpha = (v * y).sum(-1, keepdim=True) / (v.norm(dim=-1, keepdim=True) + 1e-6).square()
        surprise = gain * (y - alpha * v).flatten(0, 1)
        select = partial(selection.top_k, k=c.budget)
        novel, _ = ops.encode(surprise, self.W_dec, y.new_zeros(c.d_sae), select)
        return alpha * q, novel, alpha * v + ops.decode(novel, self.W_dec).view_as(y) + self.b_dec

    def reconstruct_sequences(self, x: Tensor) -> Output:
        size = max(1, CHUNK_FLOATS // (x.shape[1] * self.config.d_sae))
        wholes, novels, values = [], [], []
        for chunk in x.split(size):
            predicted, novel, scaled = self._analyse(chunk)
            wholes.append(Codes.from_dense(predicted.flatten(0, 1) + novel.to_dense()))
            novels.append(novel)
            values.append(scaled.flatten(0, 1)[:, None] / self.scale)
        return Output(Codes.cat(wholes), torch.cat(values), Codes.cat(novels))

    def encode_sequences(self, x: Tensor) -> Codes:
        return self.reconstruct_sequences(x).codes

    def encode_windows(self, windows: Tensor) -> Codes:
        """Encode each token (n, 1, d_in) as a sequence of its own, with no past."""
        return self.encode_sequences(windows)

    def decode_windows(self, codes: Codes) -> Tensor:
        return (ops.decode(codes, self.W_dec) + self.b_dec)[:, None] / self.scale

    def loss(self, batch: Batch, generator: Generator) -> Loss:
        errors = (self._analyse(batch.x)[2] - self.scale * batch.x).square().sum(-1)
        return Loss((errors * batch.mask()).sum() / batch.tokens(), batch.tokens())
