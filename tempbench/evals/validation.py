"""Choosing a rival for an L1 probe on a part of the training rows, so that no test row is read."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tempbench.metrics.probes import Task
from tempbench.metrics.ridge import PENALTY
from tempbench.metrics.splits import hold_out

Candidates = Mapping[str | None, Any]
"""A control's sparse features (rows, width) for each choice. With nothing to choose, it is None."""


def validation_task(task: Task, groups: NDArray[Any], copies: Sequence[int] | None = None) -> Task:
    """Split a task's training rows again, by `groups` (rows,), with both classes on each side.

    If one group holds a whole class, single rows are split off, each with the rows that share its
    number in `copies` (rows,). One row alone serves both sides.
    """
    labels = task.labels[task.train]
    rows = np.arange(len(groups)) if copies is None else np.asarray(copies)
    for units in (groups, rows):
        held = hold_out(labels, units[task.train])
        if len(set(labels[held])) == len(set(labels[~held])) == 2:
            return Task(task.labels, task.train[~held], task.train[held])
    return Task(task.labels, task.train, task.train)


def screen(
    candidates: Candidates, validation: Task, budget: int, metric: Callable[..., Any]
) -> str | None:
    """Name the best candidate. A ridge probe stands in for the L1 probe, on the same features."""
    if len(candidates) == 1:
        return next(iter(candidates))
    labels, train, held = validation
    y, contrast = labels[train], np.zeros(len(labels), np.float32)
    contrast[train] = y / y.sum() - ~y / (~y).sum()

    def score(choice: str | None) -> float:
        features = candidates[choice]
        chosen = np.argsort(-np.abs(contrast @ features), kind="stable")[:budget]
        columns = features[:, chosen].toarray().astype(float)
        x = columns[train] - columns[train].mean(0)
        weights = np.linalg.solve(x.T @ x + PENALTY * np.eye(len(chosen)), x.T @ y)
        return float(metric(labels[held], columns[held] @ weights))

    return max(candidates, key=score)
