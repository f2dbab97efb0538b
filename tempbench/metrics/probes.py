"""Sparse linear probes, and how they are scored (appendices C.2 and F.9)."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from tempbench.metrics.logistic import fit_nested

Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]
Places = NDArray[np.int64]


class Task(NamedTuple):
    """A binary problem on some rows of a feature array."""

    labels: Flags
    """(rows,)"""
    train: Places
    test: Places


class Probes(NamedTuple):
    features: Places
    """The chosen features, the best first: (largest budget,), or all if there are fewer."""
    deltas: Floats
    """Their mean over the positive training rows, less that over the negative ones."""
    decisions: Floats
    """Each probe's decision function, as (budgets, test rows)."""


def fit_probes(
    features: Any, task: Task, budgets: Sequence[int], seed: int = 0, max_iter: int = 100
) -> Probes:
    """Fit an L1 probe on the features of largest |Δμ|, for each budget, with no rescaling.

    `features` is a SciPy sparse array (rows, latents). Only training rows choose and fit. After
    `max_iter` iterations of liblinear, Newton's method finds the same optimum.
    """
    train, y = features[task.train], task.labels[task.train]
    deltas = (y / y.sum() - ~y / (~y).sum()) @ train
    chosen = np.argsort(-np.abs(deltas), kind="stable")[: max(budgets)]
    x, held_out = (part[:, chosen].toarray().astype(float) for part in (train, features[task.test]))
    sizes = [min(budget, len(chosen)) for budget in budgets]
    weights = fit_nested(x, y, sizes, seed, max_iter)
    decisions = [held_out[:, :k] @ weights[k][:-1] + weights[k][-1] for k in sizes]
    return Probes(chosen, deltas[chosen], np.stack(decisions))


def _by_score(labels: Flags, scores: Floats, weights: NDArray[Any] | None) -> tuple[Floats, Floats]:
    """The weight of positives and of negatives at each distinct score, the highest first."""
    order = np.argsort(-scores, kind="stable")
    starts = np.flatnonzero(np.r_[True, np.diff(scores[order]) != 0])
    weights = np.ones(len(order)) if weights is None else weights[..., order]
    positive, negative = (
        np.add.reduceat(weights * side, starts, -1, float)
        for side in (labels[order], ~labels[order])
    )
    return positive, negative


@np.errstate(invalid="ignore")
def roc_auc(labels: Flags, scores: Floats, weights: NDArray[Any] | None = None) -> Any:
    """Return the ROC-AUC of scores (rows,) for labels (rows,), or NaN without both classes.

    With `weights` (draws, rows), which count the rows, there is one value for each draw.
    """
    positive, negative = _by_score(labels, scores, weights)
    above = positive.cumsum(-1) - positive / 2
    return (above * negative).sum(-1) / (positive.sum(-1) * negative.sum(-1))


@np.errstate(invalid="ignore")
def pr_auc(labels: Flags, scores: Floats, weights: NDArray[Any] | None = None) -> Any:
    """Return the average precision, with the same arguments and shapes as `roc_auc`."""
    positive, negative = _by_score(labels, scores, weights)
    precision = positive.cumsum(-1) / (positive + negative).cumsum(-1).clip(min=1)
    value = (positive * precision).sum(-1) / positive.sum(-1)
    return np.where(negative.any(-1), value, np.nan)[()]


def auc_bar(aucs: Floats, budgets: Sequence[int]) -> Any:
    """Equation 1: the trapezoidal mean of AUCs (budgets, ...) over the budget's logarithm."""
    x = np.log2(budgets)
    return np.trapezoid(aucs, x, axis=0) / (x[-1] - x[0])


BINS = 256


def resampled_score(
    metric: Callable[..., Any], labels: Flags, scores: Floats, groups: Places, counts: NDArray[Any]
) -> Floats:
    """`roc_auc` or `pr_auc` on each draw of `counts` (draws, groups), for any number of rows.

    Rows are binned at the positives' quantiles, so a draw costs the bins and not the rows. That
    is exact for up to BINS positives; with more, the draws are shifted by what binning changes.
    """
    edges = np.unique(np.quantile(scores[labels], np.linspace(0, 1, 2 * BINS), method="nearest"))
    bins = np.searchsorted(edges, scores, "left") + np.searchsorted(edges, scores, "right")
    size = 2 * len(edges) + 1
    table = csr_array(
        (np.ones(len(bins), np.float32), (bins + size * labels, groups)),
        shape=(2 * size, counts.shape[1]),
    )
    binned = np.repeat([False, True], size), np.tile(np.arange(size, dtype=float), 2)
    draws: Floats = metric(*binned, (table @ counts.T.astype(np.float32)).T)
    return draws + metric(labels, scores) - metric(*binned, table.sum(1))  # type: ignore[no-any-return]
