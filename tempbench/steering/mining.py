"""Choosing from activations what to steer with: which features, and how long a vector."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tempbench.dictionaries import Dictionary
from tempbench.errors import require
from tempbench.evals.backtracking import Traces, sentence_codes
from tempbench.evals.encoding import encode_each
from tempbench.evals.suite import Source, open_source

Mask = NDArray[np.bool_]


class Ranking(NamedTuple):
    """Features with their scores, the highest first."""

    features: list[int]
    scores: list[float]


def ranking(scores: dict[int, float] | Tensor, count: int) -> Ranking:
    """Keep the `count` highest features that have a score. Ties go to the earlier one."""
    pairs = enumerate(scores.tolist()) if isinstance(scores, Tensor) else scores.items()
    known = [(feature, float(score)) for feature, score in pairs if not np.isnan(score)]
    best = sorted(known, key=lambda pair: -pair[1])[:count]
    require(best, "No feature has a score. Check the dictionary's codes and the judge's grades.")
    return Ranking([feature for feature, _ in best], [score for _, score in best])


def _contrast(blocks: Iterator[Tensor], first: Mask, second: Mask) -> Tensor:
    """The mean of the rows in `first` minus that of those in `second`, a block at a time."""
    weights, start = torch.from_numpy(first / first.sum() - second / second.sum()), 0
    total = torch.zeros((), dtype=torch.float64)
    for block in blocks:
        total = total + weights[start : start + len(block)] @ block.cpu().double()
        start += len(block)
    return total


def _check_classes(traces: Traces, labels: Mask) -> None:
    require(
        0 < labels.sum() < len(labels),
        f"{labels.sum()} of the {len(labels)} usable sentences of {traces.name} backtrack, so "
        "one class is empty. Use a model that backtracks, or give labelled traces to --data.",
    )


def difference_of_means(traces: Traces, layer: int, held_out: Collection[str] = ()) -> Tensor:
    """Return the mean activation (d,) before backtracking sentences, less that before all.

    It averages offsets −13 to −8, and leaves out the questions in `held_out`.
    """
    labels, questions = map(np.array, traces.sentences())
    used = ~np.isin(questions, list(held_out))
    _check_classes(traces, labels[used])
    flags = labels.astype(bool) & used
    vector = _contrast((x.mean(1) for x in traces.windows([layer])), flags, used)
    require(vector.any(), f"The two classes of {traces.name} have the same mean activations.")
    return vector


@torch.no_grad()
def backtracking_scores(dictionary: Dictionary, traces: Traces) -> Tensor:
    """Return the mean code (latents,) before backtracking sentences, less that before others."""
    labels, c = np.array(traces.sentences()[0], bool), dictionary.config
    _check_classes(traces, labels)
    codes = (sentence_codes(dictionary, x) for x in traces.windows(c.layers, c.window))
    return _contrast(codes, labels, ~labels)


@torch.no_grad()
def mean_code(dictionary: Dictionary, activations: Source) -> Tensor:
    """Return the mean code (latents,) over every window of the sequences."""
    c, windows = dictionary.config, 0
    total = torch.zeros(c.n_latents, dtype=torch.float64)
    rows = open_source(activations, c.layers).rows()
    for codes in encode_each(dictionary, (row.x for row in rows if len(row.x) >= c.window)):
        total.index_add_(0, codes.indices.cpu(), codes.values.cpu().double())
        windows += codes.n_rows
    require(windows, f"No message holds a window of {c.window} tokens. Raise context with --set.")
    return total / windows


def code_shift(dictionary: Dictionary, base: Source, tuned: Source) -> Tensor:
    """Return how far fine-tuning raises the mean code (latents,) on the same messages."""
    return mean_code(dictionary, tuned) - mean_code(dictionary, base)
