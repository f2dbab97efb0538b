"""Which rows a probe learns from, and which it is scored on. No group is ever on both sides."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.model_selection import GroupKFold

from tempbench.metrics.probes import Flags, Places, Task

TEST_SHARE, FOLDS, SEED = 0.2, 5, 42


def hold_out(classes: NDArray[Any], groups: NDArray[Any]) -> Flags:
    """Flag the rows (rows,) to hold out: whole groups, about a fifth of each class."""
    group, kind = (np.unique(names, return_inverse=True)[1] for names in (groups, classes))
    order = np.argsort(group, kind="stable")
    members = np.split(kind[order], np.flatnonzero(np.diff(group[order])) + 1)
    sizes = np.bincount(kind)

    def cost(counts: Places) -> float:
        # A class that is missing from a side outweighs any imbalance.
        one_sided = (counts == 0) | (counts == sizes)
        return float(np.abs(counts / sizes - TEST_SHARE).sum() + one_sided.sum())

    taken, counts = np.zeros(len(members), bool), np.zeros_like(sizes)
    for g in np.random.default_rng(SEED).permutation(len(members)):
        more = counts + np.bincount(members[g], minlength=len(sizes))
        if cost(more) < cost(counts):
            taken[g], counts = True, more
    return taken[group]


def one_vs_rest(classes: NDArray[Any], held_out: Flags, positive: object) -> Task:
    """Set one class against as many rows, spread evenly over the others, on each side."""
    rng, labels = np.random.default_rng(SEED), classes == positive

    def side(rows: Flags) -> Places:
        others = rng.permutation(np.flatnonzero(rows & ~labels))
        turn = np.zeros(len(others), int)
        for name in np.unique(classes[others]):
            own = classes[others] == name
            turn[own] = np.arange(own.sum())
        positives = np.flatnonzero(rows & labels)
        return np.sort(np.r_[positives, others[np.argsort(turn, kind="stable")[: len(positives)]]])

    return Task(labels, side(~held_out), side(held_out))


def grouped_folds(labels: Flags, groups: NDArray[Any]) -> list[Task]:
    return [Task(labels, *rows) for rows in GroupKFold(FOLDS).split(labels, groups=groups)]
