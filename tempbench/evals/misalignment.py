"""The `misalignment` suite: probes that detect a misaligned answer (section 5.3)."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from tempbench.dictionaries import Dictionary
from tempbench.evals.description import Column, Description, Metric
from tempbench.evals.detection import Folds, compared_sides
from tempbench.evals.encoding import (
    POOLED_POSITIONS,
    batches,
    count_short,
    encode_each,
    encode_tokens,
    filled,
    shuffled,
    stacked,
)
from tempbench.evals.rivals import LAST_TOKEN, History, widths
from tempbench.evals.suite import NoSettings, Result, Source, Suite, open_source
from tempbench.evals.validation import Candidates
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
        "pooled_tuned": "The peak over the answer of a per-token code's rolling mean. Each fold "
        "chooses the width on its training questions.",
        "last_token": "A per-token code at the answer's last token alone.",
        "untrained": "The same dictionary before its first training step.",
    },
    note="Every code is pooled over the answer, so `pooled` repeats a per-token score. "
    "`shuffled` reorders each window.",
    recipe="paper-misalignment",
    overview_task="Detecting misalignment",
    order=70,
)
HEADLINE = 16


@dataclass(frozen=True)
class Answers:
    """Activations on the tokens of some answers, each with a label and its question."""

    activations: Source
    labels: Sequence[bool]
    groups: Sequence[object]
    name: str = "the answers"
    positive: str = "misaligned"
    """What a true label means, for messages."""
    copies: Sequence[int] | None = None
    """For each answer, a number that its copies in the same group share."""

    @cached_property
    def folds(self) -> Folds:
        return Folds(self.labels, self.groups, self.name, self.positive, self.copies)

    def each(self, layers: Sequence[int]) -> Iterator[Tensor]:
        return (row.x for row in open_source(self.activations, layers, len(self.labels)).rows())


def _peaks(data: Answers, dictionary: Dictionary, control: str | None = None) -> Iterator[Tensor]:
    """Each answer's largest size (latents,) of every latent."""
    c, generator = dictionary.config, torch.Generator().manual_seed(SEED)
    answers = (filled(x, c.window) for x in data.each(c.layers))
    if control == "shuffled":
        windows = (x.unfold(0, c.window, 1).transpose(1, 2) for x in answers)
        codes = (dictionary.encode(shuffled(own, generator)) for own in windows)
        return (own.to_dense().abs().amax((0, 1)) for own in codes)
    return (own.to_dense().abs().amax(0) for own in encode_each(dictionary, answers))


@torch.no_grad()
def evaluate(
    dictionary: Dictionary,
    data: Answers,
    config: NoSettings = NoSettings(),
    untrained: Dictionary | None = None,
) -> Result:
    """Probe each latent's peak over an answer, which already pools a per-token code."""
    c = dictionary.config
    lengths = open_source(data.activations, c.layers).lengths()
    control = "shuffled" if c.window > 1 else "pooled"
    beside = {control: _peaks(data, dictionary, control)}
    result = data.folds.score(_peaks(data, dictionary), beside, HEADLINE)
    result.details["short"] = count_short(lengths, c.window, "answers")
    return result


def controls(data: Answers, layer: int = 0, config: NoSettings = NoSettings()) -> Result:
    return data.folds.baselines(x.amax(0) for x in data.each([layer]))


def _views(dictionary: Dictionary, batch: list[Tensor], windows: Sequence[int]) -> dict[str, Any]:
    """For some answers, a per-token code's last token and the peaks of its rolling means."""
    codes, starts, ends = encode_tokens(dictionary, batch)
    answer = np.repeat(np.arange(len(batch)), ends - starts)
    history, found = History(codes, starts[answer]), {LAST_TOKEN: abs(codes[ends - 1])}
    for width in widths(windows):
        # As for a window, only full spans count, and a short answer's first token is repeated.
        full = np.arange(len(answer)) >= np.minimum(starts + width, ends)[answer] - 1
        means = history.view(choice := f"mean over {width}")[full]
        places = np.repeat(answer[full] * codes.shape[1], np.diff(means.indptr)) + means.indices
        peaks = np.zeros(len(batch) * codes.shape[1], means.dtype)
        np.maximum.at(peaks, places, np.abs(means.data))
        found[choice] = csr_array(peaks.reshape(len(batch), -1))
    return found


def _rivals(dictionary: Dictionary, data: Answers, windows: Sequence[int]) -> dict[str, Candidates]:
    answers = batches(data.each(dictionary.config.layers), POOLED_POSITIONS)
    views = stacked(_views(dictionary, batch, windows) for batch in answers)
    return {"last_token": {None: views.pop(LAST_TOKEN)}, "pooled_tuned": dict(views.items())}


@torch.no_grad()
def compare(
    dictionary: Dictionary,
    data: Answers,
    windows: Sequence[int] = (),
    untrained: Dictionary | None = None,
) -> Result:
    """Score the controls that a verdict needs. `windows` are those that are being compared."""
    features, rivals = partial(_peaks, data), partial(_rivals, dictionary, data, windows)
    sides = compared_sides(dictionary, untrained, features, rivals)
    return data.folds.compare(sides, (None, "shuffled"), HEADLINE)


SUITE = Suite(
    description=DESCRIPTION,
    version=1,
    config=NoSettings,
    evaluate=evaluate,
    controls=controls,
    compare=compare,
)
