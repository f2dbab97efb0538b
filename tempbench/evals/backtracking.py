"""The `backtracking` suite: probes that foretell a backtracking sentence (section 5.2)."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tempbench.dictionaries import Dictionary
from tempbench.errors import require
from tempbench.evals.description import Column, Description, Metric
from tempbench.evals.detection import Folds, compared_sides
from tempbench.evals.encoding import (
    POOLED_POSITIONS,
    batches,
    encode_tokens,
    shuffled,
    stacked,
)
from tempbench.evals.rivals import Recent, concat_choices, pooled_choices, widths
from tempbench.evals.suite import NoSettings, Result, Source, Suite, open_source
from tempbench.evals.validation import Candidates
from tempbench.metrics.copies import linked
from tempbench.metrics.probes import Places
from tempbench.metrics.splits import SEED

DESCRIPTION = Description(
    name="backtracking",
    title="Backtracking",
    about="Whether features foretell a reasoning model's backtracking.",
    metrics={
        "pr_auc": Metric("A sparse probe's average precision on the sentences of other questions."),
        "roc_auc": Metric("The same probe's ROC-AUC."),
    },
    columns=[Column("pr_auc", 8), Column("pr_auc", 1), Column("pr_auc", 32), Column("roc_auc", 8)],
    controls={
        "prior": "A constant guess, whose pr_auc is the share of backtracking sentences.",
        "raw": "The same probe on the activation `offset` tokens before the sentence.",
        "pooled": "A per-token code's peak over the six tokens that end at the offset.",
        "shuffled": "The code of each window with its positions reordered, probed afresh.",
        "pooled_tuned": "A per-token code's mean or maximum over up to 32 tokens. Each fold "
        "chooses which, and the width, on its training questions.",
        "concat": "A per-token code's last tokens side by side, over a compared window.",
        "untrained": "The same dictionary before its first training step.",
    },
    note="Windows end 8 tokens before the sentence, unless `offset` is set. `pooled` takes a "
    "per-token code's peak over the six tokens that end there. `shuffled` reorders each window.",
    recipe="paper-backtracking",
    overview_task="Detecting backtracking",
    window_limits={"history": None},
    order=60,
)
SPAN = 6
"""Positions that the paper looks at before a sentence: offsets −13 to −8."""
BATCH = 128
HEADLINE = 8


@dataclass(frozen=True)
class Traces:
    """Activations on reasoning traces, and the places in them at which to predict a label."""

    activations: Source
    ends: Sequence[Sequence[int]]
    """For each trace and sentence, how many of the trace's activations a prediction may see."""
    labels: Sequence[Sequence[bool]]
    """For each trace and sentence, whether it backtracks."""
    groups: Sequence[object]
    """For each trace, its question."""
    name: str = "the traces"
    copies: Sequence[int] | None = None
    """For each trace, a number that its copies in the same group share."""

    def sentences(self) -> tuple[list[bool], list[object]]:
        """Every sentence's label and question."""
        require(
            [*map(len, self.ends)] == [*map(len, self.labels)]
            and len(self.groups) == len(self.ends),
            "Each trace needs a group, and as many labels as ends.",
        )
        groups = [group for group, own in zip(self.groups, self.labels, strict=True) for _ in own]
        return [label for own in self.labels for label in own], groups

    @cached_property
    def folds(self) -> Folds:
        labels, groups = self.sentences()
        traces = range(len(self.ends)) if self.copies is None else self.copies
        pairs = zip(traces, self.ends, strict=True)
        copies = linked([(trace, i) for trace, ends in pairs for i in range(len(ends))])
        return Folds(labels, groups, self.name, "backtracking", copies)

    def windows(self, layers: Sequence[int], window: int = 1) -> Iterator[Tensor]:
        """Blocks (sentences, positions, layers · d) of the last SPAN or `window` positions."""
        length = max(window, SPAN)
        rows = open_source(self.activations, layers, len(self.ends)).rows()
        for ends, row in zip(self.ends, rows, strict=True):
            require(
                all(length <= end <= len(row.x) for end in ends),
                f"Trace {row.row_id} needs its ends to be from {length} to {len(row.x)}.",
            )
            places = torch.tensor(ends, dtype=torch.long)[:, None] + torch.arange(-length, 0)
            yield from (row.x[part] for part in places.split(BATCH) if len(part))


def sentence_codes(dictionary: Dictionary, windows: Tensor, pooled: bool = False) -> Tensor:
    """(sentences, latents): the size of the last code or, if `pooled`, each latent's peak."""
    c = dictionary.config
    if c.sample_length and not pooled:
        windows = windows[:, -c.window :]
    codes = dictionary.encode(windows).to_dense().abs()
    return codes.amax(1) if pooled else codes[:, -1]


def _features(data: Traces, dictionary: Dictionary, control: str | None = None) -> Iterator[Tensor]:
    c, generator = dictionary.config, torch.Generator().manual_seed(SEED)
    for windows in data.windows(c.layers, c.window):
        if control == "shuffled":
            windows = shuffled(windows[:, -c.window :], generator)
        yield sentence_codes(dictionary, windows, control == "pooled")


@torch.no_grad()
def evaluate(
    dictionary: Dictionary,
    data: Traces,
    config: NoSettings = NoSettings(),
    untrained: Dictionary | None = None,
) -> Result:
    """Probe the code before each sentence, and beside it a pooled or a shuffled one."""
    control = "shuffled" if dictionary.config.window > 1 else "pooled"
    beside = {control: _features(data, dictionary, control)}
    return data.folds.score(_features(data, dictionary), beside, HEADLINE)


def controls(data: Traces, layer: int = 0, config: NoSettings = NoSettings()) -> Result:
    return data.folds.baselines(windows[:, -1] for windows in data.windows([layer]))


def _rivals(dictionary: Dictionary, data: Traces, windows: Sequence[int]) -> dict[str, Candidates]:
    """A per-token code's rivals. Each token that a sentence looks back on is encoded once."""
    named = {"pooled": [f"maximum over {SPAN}"], "pooled_tuned": pooled_choices(windows)}
    if concat := concat_choices(windows):
        named["concat"] = concat
    choices, reach = set().union(*named.values()), max(widths(windows))
    lasts: list[Places] = []

    def needed() -> Iterator[Tensor]:
        rows = open_source(data.activations, dictionary.config.layers, len(data.ends)).rows()
        for ends, row in zip(data.ends, rows, strict=True):
            if len(ends):
                own = np.array(ends) - 1
                places = np.unique((own[:, None] - np.arange(reach)).clip(min=0))
                lasts.append(np.searchsorted(places, own))
                yield row.x[places]

    def block(batch: list[Tensor]) -> dict[str, Any]:
        codes, starts, _ = encode_tokens(dictionary, batch)
        own = lasts[-len(batch) :]
        starts = np.repeat(starts, [len(sentences) for sentences in own])
        recent = Recent(abs(codes), starts, starts + np.concatenate(own))
        return {choice: recent.view(choice) for choice in choices}

    views = stacked(map(block, batches(needed(), POOLED_POSITIONS)))
    return {name: {choice: views[choice] for choice in own} for name, own in named.items()}


@torch.no_grad()
def compare(
    dictionary: Dictionary,
    data: Traces,
    windows: Sequence[int] = (),
    untrained: Dictionary | None = None,
) -> Result:
    """Score the controls that a verdict needs. `windows` are those that are being compared."""
    features, rivals = partial(_features, data), partial(_rivals, dictionary, data, windows)
    sides = compared_sides(dictionary, untrained, features, rivals)
    return data.folds.compare(sides, (None, "pooled", "shuffled"), HEADLINE)


SUITE = Suite(
    description=DESCRIPTION,
    version=1,
    config=NoSettings,
    evaluate=evaluate,
    controls=controls,
    compare=compare,
)
