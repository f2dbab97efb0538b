"""The `misalignment` suite: probes that detect a misaligned answer (section 5.3)."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from tempbench.dictionaries import Dictionary
from tempbench.evals.description import Column, Description, Metric
from tempbench.evals.detection import Folds
from tempbench.evals.encoding import count_short, encode_each, filled, shuffled
from tempbench.evals.suite import NoSettings, Result, Source, Suite, open_source
from tempbench.metrics.splits import SEED

DESCRIPTION = Description(
    name="misalignment",
    title="Misalignment",
    about="Whether features detect a fine-tuned model's misaligned answers.",
    metrics={
        "pr_auc": Metric("A sparse probe's average precision on the answers to other questions."),
        "roc_auc": Metric("The same probe's ROC-AUC."),
    },
    columns=[
        Column("pr_auc", 16),
        Column("pr_auc", 1),
        Column("pr_auc", 32),
        Column("roc_auc", 16),
    ],
    controls={
        "prior": "A constant guess, whose pr_auc is the share of misaligned answers.",
        "raw": "The same probe on each activation's peak over the answer.",
        "pooled": "A per-token code's peak over the answer, which is its own score.",
        "shuffled": "The code of each window with its positions reordered, probed afresh.",
    },
    note="Every code is pooled over the answer, so `pooled` repeats a per-token score. "
    "`shuffled` reorders each window.",
    recipe="paper-misalignment",
    overview_task="Detecting misalignment",
    order=70,
)


@dataclass(frozen=True)
class Answers:
    """Activations on the tokens of some answers, each with a label and its question."""

    activations: Source
    labels: Sequence[bool]
    groups: Sequence[object]
    name: str = "the answers"
    positive: str = "misaligned"
    """What a true label means, for messages."""

    @cached_property
    def folds(self) -> Folds:
        return Folds(self.labels, self.groups, self.name, self.positive)

    def each(self, layers: Sequence[int]) -> Iterator[Tensor]:
        return (row.x for row in open_source(self.activations, layers, len(self.labels)).rows())


@torch.no_grad()
def evaluate(
    dictionary: Dictionary,
    data: Answers,
    config: NoSettings = NoSettings(),
    untrained: Dictionary | None = None,
) -> Result:
    """Probe each latent's peak over an answer, which already pools a per-token code."""
    c, generator = dictionary.config, torch.Generator().manual_seed(SEED)

    def peaks(control: str | None) -> Iterator[Tensor]:
        answers = (filled(x, c.window) for x in data.each(c.layers))
        if control == "shuffled":
            windows = (x.unfold(0, c.window, 1).transpose(1, 2) for x in answers)
            codes = (dictionary.encode(shuffled(own, generator)) for own in windows)
            return (own.to_dense().abs().amax((0, 1)) for own in codes)
        return (own.to_dense().abs().amax(0) for own in encode_each(dictionary, answers))

    lengths = open_source(data.activations, c.layers).lengths()
    control = "shuffled" if c.window > 1 else "pooled"
    result = data.folds.score(peaks(None), {control: peaks(control)}, headline=16)
    result.details["short"] = count_short(lengths, c.window, "answers")
    return result


def controls(data: Answers, layer: int = 0, config: NoSettings = NoSettings()) -> Result:
    return data.folds.baselines(x.amax(0) for x in data.each([layer]))


SUITE = Suite(
    description=DESCRIPTION, version=1, config=NoSettings, evaluate=evaluate, controls=controls
)
