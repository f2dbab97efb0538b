"""Batched generation, in which each row has its own seed and its own write to one layer."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from inspect import signature
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from tempbench.errors import require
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


def _writing(
    lm: LanguageModel, steering: Steering | None, positions: Tensor, reading_prompt: bool
) -> AbstractContextManager[None]:
    if steering is None:
        return nullcontext()
    write = steering.at(positions, reading_prompt)
    return lm.editing(steering.layer, lambda hidden: hidden + write.to(hidden.dtype))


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
    one batch shape to another, so finished rows stay in the batch.
    """
    model, device = lm.model, lm.device
    limit = sampling.max_tokens
    lm.check([steering.layer if steering else 0], max(map(len, prompts)) + limit)
    ends = model.generation_config.eos_token_id
    ends = [*(ends if isinstance(ends, list) else [ends]), lm.tokenizer.eos_token_id]
    ends = torch.tensor([end for end in ends if end is not None], device=device)
    generators = (torch.Generator().manual_seed(seed) for seed in seeds)
    draws = torch.stack([torch.rand(limit, generator=g, dtype=torch.float64) for g in generators])
    draws = draws.to(device)
    ids = pad_sequence([torch.tensor(p) for p in prompts], True, -1, "left").to(device)
    mask = (ids >= 0).long()
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    # Padding repeats the first token, so it adds nothing to the tokens seen.
    ids = ids.where(ids >= 0, torch.tensor([p[:1] for p in prompts], device=device))

    steering = steering and steering._replace(slabs=steering.slabs.to(device))
    read, shared = (torch.tensor(rows, device=device) for rows in _distinct(prompts, steering))
    first = steering and steering._replace(slabs=steering.slabs[read])
    with _writing(lm, first, positions[read], reading_prompt=True):
        inputs = {"attention_mask": mask[read], "position_ids": positions[read]}
        logits, cache = forward(lm, ids[read], None, **inputs, logits_to_keep=1)
    logits = logits[shared, -1]
    cache.reorder_cache(shared)

    seen = torch.zeros_like(logits, dtype=torch.bool).scatter_(1, ids, True)
    finished = torch.zeros(len(ids), dtype=torch.bool, device=device)
    new = []
    for step in range(limit):
        require(
            logits.amax(1).isfinite().all(),
            f"{lm.source.name} gave NaN or infinity. Lower the magnitudes or, if it runs in "
            "half precision, add --set model_dtype=float32.",
        )
        tokens = next_tokens(logits.float(), seen, draws[:, step], sampling)[:, None]
        finished |= torch.isin(tokens[:, 0], ends)
        new.append(tokens.masked_fill(finished[:, None], -1))
        if step == limit - 1 or finished.all():
            break
        seen.scatter_(1, tokens, True)
        mask = torch.cat([mask, torch.ones_like(tokens)], 1)
        positions = positions[:, -1:] + 1
        with _writing(lm, steering, positions, reading_prompt=False):
            inputs = {"attention_mask": mask, "position_ids": positions}
            logits = forward(lm, tokens, cache, **inputs)[0][:, -1]
    return [[token for token in row if token >= 0] for row in torch.cat(new, 1).tolist()]
