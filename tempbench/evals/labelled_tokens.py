"""Activations with labels on each token, split by document and read a block at a time."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from tempbench.activations.cache import Row
from tempbench.errors import require
from tempbench.evals.suite import Source, open_source
from tempbench.progress import log

TRAIN, VALIDATION, TEST = range(3)
DEAL = (TRAIN, TEST, VALIDATION, TRAIN, TRAIN)
"""Documents are dealt out in this order, so three fifths train the probes."""
FEWEST_GROUPS = 30
"""A fifth of these is the fewest that the bootstrap can give an interval for."""
BLOCK_TOKENS = 4096


@dataclass(frozen=True)
class LabelledTokens:
    """Sequences of activations, of which each token has any number of binary labels."""

    activations: Source
    labels: Sequence[Any]
    """For each sequence, an array (positions, tasks) of true and false."""
    tasks: Sequence[str]
    groups: Sequence[Any] | None = None
    """Each sequence's document. Those of one document stay on one side of the split."""
    name: str = "the tokens"
    held_out_only: bool = False
    """The labels are for a cache's held-out sequences alone."""
    spell: Callable[[list[int]], list[str]] | None = None
    """Turns token ids into their texts, for examples."""
    unit: str = "documents"
    """What a group is called."""
    _splits: dict[tuple[int, int], "Split"] = field(default_factory=dict, init=False, repr=False)

    def split(self, first: int, offset: int) -> "Split":
        """The split for these positions. It is made once, so it says once what it leaves out."""
        if (first, offset) not in self._splits:
            self._splits[first, offset] = Split(self, first, offset)
        return self._splits[first, offset]


class Block(NamedTuple):
    """Some whole sequences from one side of the split, laid end to end."""

    side: int
    features: Any
    """(tokens, width)"""
    starts: NDArray[np.int64]
    """(tokens,): the row at which each token's sequence starts."""
    token_ids: NDArray[np.int32]
    scored: NDArray[np.int64]
    """The rows that are scored, to which the other two belong."""
    labels: NDArray[np.bool_]
    groups: NDArray[np.int64]
    """Each row's document, counted from 0 within its side."""


class Split:
    """Which positions are scored, on which side, and for which tasks.

    A position is scored if it is number `first` or later, counted from 1, and has a label `offset`
    tokens after it. Making one checks the labels, and reads no activations.
    """

    def __init__(self, data: LabelledTokens, first: int, offset: int) -> None:
        self.data, self.first = data, first
        labels = [np.asarray(own, bool) for own in data.labels]
        groups = np.arange(len(labels)) if data.groups is None else np.asarray(data.groups)
        require(
            len(groups) == len(labels) and all(y.shape[1:] == (len(data.tasks),) for y in labels),
            f"{data.name} needs, for each sequence, a group and labels (positions, tasks).",
        )
        self._lengths = [len(own) for own in labels]
        labels = [own[first - 1 + offset :] for own in labels]
        used = np.flatnonzero([len(own) for own in labels])
        if short := len(labels) - len(used):
            log.info(
                "Left out of %s: %d texts of under %d tokens.", data.name, short, first + offset
            )
        names, group = np.unique(groups[used], return_inverse=True)
        require(
            len(names) >= FEWEST_GROUPS,
            f"{data.name} has {len(names)} documents of {first + offset} tokens or more, and three "
            f"splits with an interval take {FEWEST_GROUPS}. Add documents or, if you gave one, "
            "choose another --group-column. Shorter windows or offsets keep shorter texts.",
        )
        on, off = np.zeros((2, len(names), len(data.tasks)), np.int64)
        np.add.at(on, group, [labels[i].sum(0) for i in used])
        np.add.at(off, group, [(~labels[i]).sum(0) for i in used])
        sides = _deal(on > 0)
        kept = _usable_tasks(data, on, off, sides)
        self.tasks = [data.tasks[task] for task in kept]
        self.units = int((sides == TEST).sum())
        self.training_rows = int((on + off)[sides == TRAIN, 0].sum())
        number = np.zeros(len(names), np.int64)
        for side in (TRAIN, VALIDATION, TEST):
            number[sides == side] = np.arange((sides == side).sum())
        self._sequences = {
            i: (int(sides[g]), int(number[g]), labels[i][:, kept])
            for i, g in zip(used.tolist(), group, strict=True)
        }

    def _block(self, side: int, rows: list[tuple[int, Row]]) -> Block:
        lengths = [len(row.x) for _, row in rows]
        starts = np.cumsum([0, *lengths[:-1]])
        _, groups, labels = zip(*(self._sequences[i] for i, _ in rows), strict=True)
        counts = [len(own) for own in labels]
        scored = [a + self.first - 1 + np.arange(n) for a, n in zip(starts, counts, strict=True)]
        return Block(
            side,
            torch.cat([row.x for _, row in rows]).numpy(),
            np.repeat(starts, lengths),
            torch.cat([row.token_ids for _, row in rows]).numpy(),
            np.concatenate(scored),
            np.concatenate(labels),
            np.repeat(groups, counts),
        )

    def blocks(self, layers: Sequence[int]) -> Iterator[Block]:
        """The activations at these layers. Every call gives the same blocks in the same order."""
        cache, only = open_source(self.data.activations, layers), self.data.held_out_only
        count = cache.manifest.held_out if only else cache.manifest.sequences
        expected = len(self._lengths)
        require(count == expected, f"There are {count} sequences, but labels for {expected}.")
        waiting: dict[int, list[tuple[int, Row]]] = {}
        tokens: Counter[int] = Counter()
        for i, row in enumerate(cache.rows(held_out=True if only else None)):
            require(
                len(row.x) == self._lengths[i],
                f"Sequence {i} has {len(row.x)} positions, but labels for {self._lengths[i]}.",
            )
            if i in self._sequences:
                side = self._sequences[i][0]
                waiting.setdefault(side, []).append((i, row))
                tokens[side] += len(row.x)
                if tokens[side] >= BLOCK_TOKENS:
                    del tokens[side]
                    yield self._block(side, waiting.pop(side))
        yield from (self._block(side, rows) for side, rows in waiting.items())


def _deal(has: NDArray[np.bool_]) -> NDArray[np.int64]:
    """Each document's side, from (documents, tasks). Those that share their rarest label spread."""
    rarity = np.where(has, has.sum(0) + np.arange(has.shape[1]) / has.shape[1], np.inf).min(1)
    order = np.lexsort([np.random.default_rng(0).random(len(has)), rarity])
    sides = np.empty(len(has), np.int64)
    sides[order] = np.resize(DEAL, len(has))
    return sides


def _usable_tasks(
    data: LabelledTokens, on: NDArray[np.int64], off: NDArray[np.int64], sides: NDArray[np.int64]
) -> list[int]:
    """The tasks with both classes on every side, from their counts (documents, tasks)."""
    kept, reasons = [], []
    for task, name in enumerate(data.tasks):
        if not on[:, task].any() or not off[:, task].any():
            reasons.append(f"{name} is {'always' if on[:, task].any() else 'never'} on")
        elif all(count[sides == side, task].any() for count in (on, off) for side in set(DEAL)):
            kept.append(task)
        else:
            few = min((on[:, task] > 0).sum(), (off[:, task] > 0).sum())
            reasons.append(f"{name} varies in only {few} document(s), too few for three splits")
    listed = "; ".join(reasons[:8]) + (f"; and {len(reasons) - 8} more" if len(reasons) > 8 else "")
    require(kept, f"{data.name} has no label to probe at the scored positions: {listed or 'none'}.")
    if reasons:
        log.warning("Left out of %s, at the scored positions: %s.", data.name, listed)
    return kept
