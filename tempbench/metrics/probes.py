"""Sparse linear probes, and how they are scored (appendices C.2 and F.9)."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from sklearn.linear_model import LogisticRegression

Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]
Places = NDArray[np.int64]

DRAWS = 1000


class Task(NamedTuple):
    """A binary problem on some rows of a feature array."""

    labels: Flags
    """(rows,)"""
    train: Places
    test: Places


class Probes(NamedTuple):
    features: Places
    """(largest budget,) or fewer: the best first."""
    deltas: Floats
    """Their mean over the positive training rows, less that over the negative ones."""
    decisions: Floats
    """(budgets, test rows)"""


def fit_probes(
    features: Any, task: Task, budgets: Sequence[int], seed: int = 0, max_iter: int = 1000
) -> Probes:
    """An L1 probe on the features of largest |Δμ|, for each budget. No feature is rescaled.

    `features` is a SciPy sparse array (rows, latents). Only training rows choose and fit.
    """
    train, y = features[task.train], task.labels[task.train]
    deltas = (y / y.sum() - ~y / (~y).sum()) @ train
    chosen = np.argsort(-np.abs(deltas), kind="stable")[: max(budgets)]
    x, held_out = (part[:, chosen].toarray().astype(float) for part in (train, features[task.test]))
    probe = LogisticRegression(l1_ratio=1, solver="liblinear", max_iter=max_iter, random_state=seed)
    sizes = [min(budget, len(chosen)) for budget in budgets]
    decisions = {k: probe.fit(x[:, :k], y).decision_function(held_out[:, :k]) for k in set(sizes)}
    return Probes(chosen, deltas[chosen], np.stack([decisions[k] for k in sizes]))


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
    """One value, or one for each row of `weights` (draws, rows). NaN without both classes."""
    positive, negative = _by_score(labels, scores, weights)
    above = positive.cumsum(-1) - positive / 2
    return (above * negative).sum(-1) / (positive.sum(-1) * negative.sum(-1))


@np.errstate(invalid="ignore")
def pr_auc(labels: Flags, scores: Floats, weights: NDArray[Any] | None = None) -> Any:
    """Average precision, in the manner of `roc_auc`."""
    positive, negative = _by_score(labels, scores, weights)
    precision = positive.cumsum(-1) / (positive + negative).cumsum(-1).clip(min=1)
    value = (positive * precision).sum(-1) / positive.sum(-1)
    return np.where(negative.any(-1), value, np.nan)[()]


def auc_bar(aucs: Floats, budgets: Sequence[int]) -> Any:
    """Equation 1: the trapezoidal mean of AUCs (budgets, ...) over the budget's logarithm."""
    x = np.log2(budgets)
    return np.trapezoid(aucs, x, axis=0) / (x[-1] - x[0])


def resampled(units: int) -> NDArray[np.int16]:
    """(DRAWS, units): how often each bootstrap draw takes each unit.

    The draws are always the same, which pairs the scores of any two dictionaries.
    """
    rng = np.random.default_rng(0)
    draws = (np.bincount(rng.integers(units, size=units), minlength=units) for _ in range(DRAWS))
    return np.stack([counts.astype(np.int16) for counts in draws])


@np.errstate(invalid="ignore")
def known_mean(values: Sequence[Floats]) -> Floats:
    """The mean over the first axis, without the NaNs of draws that lack a class."""
    mean: Floats = np.nansum(values, 0) / np.isfinite(values).sum(0)
    return mean
