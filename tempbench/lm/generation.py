"""Batched generation, in which each row has its own seed and its own write to one layer."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from inspect import signature
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from tempbench.errors import require
from tempbench.lm.checks import trial_ids
from tempbench.lm.model import LanguageModel
from tempbench.lm.tokens import render_chat, tokenize


class Sampling(NamedTuple):
    """How to choose tokens. Of the model's own generation settings, only end tokens are used."""

    max_tokens: int
    temperature: float = 1.0
    """0 is greedy."""
    top_k: int | None = None
    top_p: float = 1.0
    repetition_penalty: float = 1.0


class Steering(NamedTuple):
    """What is added to a layer's output. Position t, padding aside, gets slab t mod T."""

    layer: int
    slabs: Tensor
    """(rows, T, d)"""
    prompt: bool = False
    """Write to the prompt's positions as well as the generated ones."""
    trailing: bool = False
    """Instead, lay the slabs over the prompt's last T positions; later ones get the last slab."""

    def at(self, positions: Tensor, reading_prompt: bool) -> Tensor:
        """What to add (rows, n, d) at the positions (rows, n) of one forward pass."""
        window = self.slabs.shape[1]
        rows = torch.arange(len(positions), device=positions.device)
        if not self.trailing:
            active = self.prompt or not reading_prompt
            return self.slabs[rows[:, None], positions % window] * active
        slab = positions - positions[:, -1:] + window - 1
        return self.slabs[rows[:, None], slab.clamp(min=0)] * (slab >= 0)[..., None]


def chat_ids(tokenizer: Any, message: str) -> list[int]:
    """The token ids of a user's turn, followed by the opening of the reply."""
    text = render_chat(tokenizer, [{"role": "user", "content": message}], for_reply=True)
    return tokenize(tokenizer, text, templated=True).ids


def forward(lm: LanguageModel, ids: Tensor, cache: Any, **inputs: Any) -> tuple[Tensor, Any]:
    """The logits and the KV cache after reading `ids`."""
    # transformers renamed the argument within the versions supported, and ignores unknown ones.
    name = "cache" if "cache" in signature(lm.model.forward).parameters else "past_key_values"
    output = lm.model(ids, use_cache=True, **{name: cache}, **inputs)
    return output.logits, output[name]


def plain_logits(lm: LanguageModel, ids: Tensor, last: int) -> Tensor:
    """The logits (rows, last, vocabulary) at the end of unpadded `ids`, read without a cache."""
    mask = torch.ones_like(ids)
    logits: Tensor = lm.model(ids, attention_mask=mask, use_cache=False, logits_to_keep=last).logits
    return logits[:, -last:]  # some models ignore logits_to_keep


def next_tokens(logits: Tensor, seen: Tensor, draws: Tensor, sampling: Sampling) -> Tensor:
    """Choose tokens (rows,) from logits and `seen` (rows, vocabulary) and uniform draws (rows,)."""
    if (penalty := sampling.repetition_penalty) != 1:
        logits = logits.where(~seen, torch.where(logits > 0, logits / penalty, logits * penalty))
    if sampling.temperature == 0:
        return logits.argmax(1)
    order = None
    if sampling.top_k or sampling.top_p < 1:
        logits, order = logits.topk(min(sampling.top_k or logits.shape[1], logits.shape[1]))
    probabilities = (logits / sampling.temperature).softmax(1)
    if sampling.top_p < 1:
        probabilities *= probabilities.cumsum(1) - probabilities < sampling.top_p
    total = probabilities.cumsum(1, dtype=torch.float64)
    chosen = torch.searchsorted(total, draws[:, None] * total[:, -1:], right=True)
    return (chosen if order is None else order.gather(1, chosen))[:, 0]


def _adding(
    lm: LanguageModel, steering: Steering | None, write: Callable[[Steering], Tensor]
) -> AbstractContextManager[None]:
    if steering is None:
        return nullcontext()
    added = write(steering)
    return lm.editing(steering.layer, lambda hidden: hidden + added.to(hidden.dtype))


def _distinct(
    prompts: Sequence[Sequence[int]], steering: Steering | None
) -> tuple[list[int], list[int]]:
    """The rows whose prompts have to be read, and for every row which of those it shares."""
    keys: list[object] = [tuple(ids) for ids in prompts]
    if steering and (steering.prompt or steering.trailing):
        writes = steering.slabs.flatten(1).unique(dim=0, return_inverse=True)[1].tolist()
        keys = list(zip(keys, writes, strict=True))
    places = {key: place for place, key in enumerate(dict.fromkeys(keys))}
    return [keys.index(key) for key in places], [places[key] for key in keys]


class _Rows:
    """A batch of growing texts, padded on the left, with each row's next `logits`."""

    logits: Tensor

    def __init__(
        self, lm: LanguageModel, prompts: Sequence[Sequence[int]], steering: Steering | None
    ) -> None:
        self.lm = lm
        self.steering = steering and steering._replace(slabs=steering.slabs.to(lm.device))
        ids = pad_sequence([torch.tensor(p) for p in prompts], True, -1, "left").to(lm.device)
        self.mask = (ids >= 0).long()
        self.positions = (self.mask.cumsum(1) - 1).clamp(min=0)
        # Padding repeats the first token, so it adds nothing to the tokens seen.
        self.ids = ids.where(ids >= 0, torch.tensor([p[:1] for p in prompts], device=lm.device))
        self._start(prompts)

    def append(self, tokens: Tensor) -> None:
        """Add tokens (rows, 1), and find the logits that follow them."""
        self.mask = torch.cat([self.mask, torch.ones_like(tokens)], 1)
        self.positions = self.positions[:, -1:] + 1
        self._step(tokens)

    def _start(self, prompts: Sequence[Sequence[int]]) -> None:
        raise NotImplementedError

    def _step(self, tokens: Tensor) -> None:
        raise NotImplementedError


class _CachedRows(_Rows):
    """Reads each distinct prompt once, and then one token a step."""

    def _start(self, prompts: Sequence[Sequence[int]]) -> None:
        lm, steering = self.lm, self.steering
        read, shared = (torch.tensor(r, device=lm.device) for r in _distinct(prompts, steering))
        first = steering and steering._replace(slabs=steering.slabs[read])
        with _adding(lm, first, lambda s: s.at(self.positions[read], reading_prompt=True)):
            inputs = {"attention_mask": self.mask[read], "position_ids": self.positions[read]}
            logits, self._cache = forward(lm, self.ids[read], None, **inputs, logits_to_keep=1)
        self.logits = logits[shared, -1]
        self._cache.reorder_cache(shared)

    def _step(self, tokens: Tensor) -> None:
        with _adding(self.lm, self.steering, lambda s: s.at(self.positions, reading_prompt=False)):
            inputs = {"attention_mask": self.mask, "position_ids": self.positions}
            self.logits = forward(self.lm, tokens, self._cache, **inputs)[0][:, -1]


class _PlainRows(_Rows):
    """Reads every text anew at each step, with no cache and no padding, which any model can."""

    def _start(self, prompts: Sequence[Sequence[int]]) -> None:
        self._writes: list[Tensor] = []
        self._read(reading_prompt=True)

    def _step(self, tokens: Tensor) -> None:
        self.ids = torch.cat([self.ids, tokens], 1)
        self._read(reading_prompt=False)

    def _read(self, reading_prompt: bool) -> None:
        if self.steering:
            self._writes.append(self.steering.at(self.positions, reading_prompt))
        lengths = self.mask.sum(1)
        groups = [self._logits(lengths == n, n) for n in lengths.unique().tolist()]
        self.logits = torch.cat(groups)[lengths.argsort(stable=True).argsort()]

    def _logits(self, rows: Tensor, length: int) -> Tensor:
        with _adding(self.lm, self.steering, lambda _: torch.cat(self._writes, 1)[rows, -length:]):
            return plain_logits(self.lm, self.ids[rows, -length:], 1)[:, 0]


def _trial(lm: LanguageModel, cached: bool) -> Tensor:
    """The logits of three steps, in a batch with padding and a shared prompt."""
    ids = trial_ids(lm.model, 15)
    rows = (_CachedRows if cached else _PlainRows)(lm, [ids[:2], ids[2:9], ids[:2]], None)
    logits = [rows.logits]
    for tokens in torch.tensor(ids[9:], device=lm.device).view(2, 3, 1):
        rows.append(tokens)
        logits.append(rows.logits)
    return torch.stack(logits)


@torch.no_grad()
def generate(
    lm: LanguageModel,
    prompts: Sequence[Sequence[int]],
    seeds: Sequence[int],
    sampling: Sampling,
    steering: Steering | None = None,
) -> list[list[int]]:
    """Each row's new tokens, without the one that ends it.

    A row's random draws depend on its seed alone. Its logits can differ in the last bits from
    one batch shape to another, so finished rows stay in the batch. At equal shape, a write of
    zero gives exactly the unsteered text.
    """
    model, device = lm.model, lm.device
    limit = sampling.max_tokens
    lm.check([steering.layer if steering else 0], max(map(len, prompts)) + limit)
    ends = getattr(model, "generation_config", model.config).eos_token_id
    ends = [*(ends if isinstance(ends, list) else [ends]), lm.tokenizer.eos_token_id]
    ends = torch.tensor([end for end in ends if end is not None], device=device)
    generators = (torch.Generator().manual_seed(seed) for seed in seeds)
    draws = torch.stack([torch.rand(limit, generator=g, dtype=torch.float64) for g in generators])
    draws = draws.to(device)
    cached = lm.cache_works("generating", partial(_trial, lm))
    rows = (_CachedRows if cached else _PlainRows)(lm, prompts, steering)
    seen = torch.zeros_like(rows.logits, dtype=torch.bool).scatter_(1, rows.ids, True)
    finished = torch.zeros(len(prompts), dtype=torch.bool, device=device)
    new = []
    for step in range(limit):
        require(
            rows.logits.amax(1).isfinite().all(),
            f"{lm.source.name} gave NaN or infinity. Lower the magnitudes or, if it runs in "
            "half precision, add --set model_dtype=float32.",
        )
        tokens = next_tokens(rows.logits.float(), seen, draws[:, step], sampling)[:, None]
        finished |= torch.isin(tokens[:, 0], ends)
        new.append(tokens.masked_fill(finished[:, None], -1))
        if step == limit - 1 or finished.all():
            break
        seen.scatter_(1, tokens, True)
        rows.append(tokens)
    return [[token for token in row if token >= 0] for row in torch.cat(new, 1).tolist()]
