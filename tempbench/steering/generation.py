"""Generating text with a dictionary's features, or random directions, written into the model."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tempbench.dictionaries import Dictionary, DictionaryConfig
from tempbench.errors import require
from tempbench.lm.directions import Mode, feature_slabs, random_slabs, slab_count
from tempbench.lm.generation import Sampling, Steering, chat_ids, generate
from tempbench.lm.model import LanguageModel
from tempbench.lm.tokens import tokenize
from tempbench.progress import bar

RANDOM = "random"


class Row(NamedTuple):
    """One text to generate."""

    question_id: str
    prompt: str
    ids: Sequence[int]
    """All that the model reads before it generates."""
    rollout: int = 0
    feature: int | None = None
    """The feature to write or, for the control, the number of a random direction."""
    control: str | None = None
    magnitude: float = 0.0


class Generation(NamedTuple):
    row: Row
    text: str
    ids: list[int]


class Write(NamedTuple):
    """How a row's direction is added to the dictionary's layer."""

    norm: float = 1.0
    """The length of a write of magnitude 1."""
    mode: Mode = "V0"
    prompt: bool = True
    """Write to the prompt's positions too."""


Generate = Callable[[str, Sequence[Row], Sampling, Write | None], list[Generation]]
"""Generates a named round of rows. Rows of one name, question and rollout share their random
draws, so two magnitudes differ by the steering alone, and a new name gives fresh rollouts."""


def prompt_row(lm: LanguageModel, question_id: str, prompt: str, chat: bool = True) -> Row:
    """Make an unsteered row: a user's turn, or plain text for a model without a chat template."""
    templated = chat and lm.tokenizer.chat_template
    ids = chat_ids(lm.tokenizer, prompt) if templated else tokenize(lm.tokenizer, prompt).ids
    return Row(question_id, prompt, ids)


def decode(lm: LanguageModel, ids: Sequence[int]) -> str:
    options = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
    return str(lm.tokenizer.decode(ids, **options))


def _continuation(lm: LanguageModel, row: Row, ids: list[int]) -> Generation:
    # Some tokenizers drop the space that opens a text, so the prompt's end goes in front.
    lead, whole = decode(lm, row.ids[-1:]), decode(lm, [*row.ids[-1:], *ids])
    return Generation(row, whole[len(lead) :] if whole.startswith(lead) else decode(lm, ids), ids)


def _seed(*parts: object) -> int:
    return int(hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:16], 16)


def own_features(rows: Sequence[Row]) -> set[int]:
    """The dictionary's features that the rows write, leaving out random directions."""
    return {row.feature for row in rows if row.feature is not None and not row.control}


class Directions(NamedTuple):
    """What some rows write: for each feature and control, its slabs (T, d) at magnitude 1."""

    layer: int
    write: Write
    slabs: Mapping[tuple[int | None, str | None], Tensor]

    def steering(self, rows: Sequence[Row]) -> Steering:
        slabs = torch.stack([row.magnitude * self.slabs[row.feature, row.control] for row in rows])
        return Steering(self.layer, slabs, self.write.prompt, trailing=self.write.mode == "V2")


def directions(
    rows: Sequence[Row],
    write: Write,
    config: DictionaryConfig,
    dictionary: Callable[[], Dictionary],
    seed: int,
) -> Directions:
    """Find the rows' directions. `dictionary` is called only if a row writes one of its own."""
    shape = slab_count(config.window, write.mode), config.d_in
    found: dict[tuple[int | None, str | None], Tensor] = {(None, None): torch.zeros(shape)}
    for draw in {row.feature for row in rows if row.control}:
        found[draw, RANDOM] = random_slabs(*shape, _seed(seed, RANDOM, draw))
    if features := own_features(rows):
        loaded = dictionary()
        found |= {(f, None): feature_slabs(loaded, f, write.mode) for f in features}
    return Directions(config.layer, write, {name: write.norm * x for name, x in found.items()})


def batch_order(rows: Sequence[Row]) -> list[int]:
    """Index the longest first, so a lack of memory shows at once, with equal prompts together."""
    return sorted(range(len(rows)), key=lambda i: (-len(rows[i].ids), rows[i].ids))


def generate_batch(
    lm: LanguageModel,
    name: str,
    rows: Sequence[Row],
    sampling: Sampling,
    along: Directions | None,
    seed: int,
) -> list[Generation]:
    """Generate some of the rows of the round `name`, as one batch."""
    seeds = [_seed(seed, name, row.question_id, row.rollout) for row in rows]
    steering = along.steering(rows) if along else None
    new = generate(lm, [row.ids for row in rows], seeds, sampling, steering)
    return [_continuation(lm, row, ids) for row, ids in zip(rows, new, strict=True)]


def generator(
    lm: LanguageModel, dictionary: Dictionary, seed: int = 0, batch_size: int = 32
) -> Generate:
    """Return a function that generates in batches and keeps nothing.

    `seed` decides the sampling and the random directions.
    """
    config = dictionary.config
    require(not (reason := dictionary.lacks("decoder")), str(reason))
    require(
        lm.d == config.d_in, f"The dictionary has width {config.d_in}, but the model has {lm.d}."
    )

    def generate_round(
        name: str, rows: Sequence[Row], sampling: Sampling, write: Write | None
    ) -> list[Generation]:
        along = directions(rows, write, config, lambda: dictionary, seed) if write else None
        order, made = batch_order(rows), dict[int, Generation]()
        for start in bar(name, None, "batches", range(0, len(rows), batch_size)):
            places = order[start : start + batch_size]
            batch = generate_batch(lm, name, [rows[i] for i in places], sampling, along, seed)
            made.update(zip(places, batch, strict=True))
        return [made[i] for i in range(len(rows))]

    return generate_round
