"""The `backtracking` suite: probes that foretell a backtracking sentence (section 5.2)."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from tempbench.dictionaries import Dictionary
from tempbench.errors import require
from tempbench.evals.description import Column, Description, Metric
from tempbench.evals.detection import Folds
from tempbench.evals.encoding import shuffled
from tempbench.evals.suite import NoSettings, Result, Source, Suite, open_source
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
    },
    note="Windows end 8 tokens before the sentence, unless `offset` is set. `pooled` takes a "
    "per-token code's peak over the six tokens that end there. `shuffled` reorders each window.",
    recipe="paper-backtracking",
    overview_task="Detecting backtracking",
    order=60,
)
SPAN = 6
"""Positions that the paper looks at before a sentence: offsets −13 to −8."""
BATCH = 128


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
        return Folds(*self.sentences(), self.name, "backtracking")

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


@torch.no_grad()
def evaluate(
    dictionary: Dictionary,
    data: Traces,
    config: NoSettings = NoSettings(),
    untrained: Dictionary | None = None,
) -> Result:
    """Probe the code before each sentence, and beside it a pooled or a shuffled one."""
    c, generator = dictionary.config, torch.Generator().manual_seed(SEED)

    def features(control: str | None) -> Iterator[Tensor]:
        for windows in data.windows(c.layers, c.window):
            if control == "shuffled":
                windows = shuffled(windows[:, -c.window :], generator)
            yield sentence_codes(dictionary, windows, control == "pooled")

    control = "shuffled" if c.window > 1 else "pooled"
    return data.folds.score(features(None), {control: features(control)}, headline=8)


def controls(data: Traces, layer: int = 0, config: NoSettings = NoSettings()) -> Result:
    return data.folds.baselines(windows[:, -1] for windows in data.windows([layer]))


SUITE = Suite(
    description=DESCRIPTION, version=1, config=NoSettings, evaluate=evaluate, controls=controls
)
