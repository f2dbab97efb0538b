"""The data of the `probing` suite: texts with one label each, their tasks and their features."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from tempbench.dictionaries import Dictionary
from tempbench.errors import require
from tempbench.evals.encoding import (
    POOLED_POSITIONS,
    batches,
    encode_each,
    encode_shuffled,
    encode_tokens,
    filled,
    sparse_rows,
    stacked,
)
from tempbench.evals.rivals import Recent
from tempbench.evals.suite import Source, open_source
from tempbench.metrics.probes import Task
from tempbench.metrics.splits import hold_out, one_vs_rest
from tempbench.progress import bar, log
from tempbench.sparse.pooling import window_mean

FRAME = 32
"""A text's last positions, over which its codes are averaged."""
FEWEST = 3
"""Rows that a class needs on each side of the split."""


class LabelledTexts:
    """Activations on texts that have one label each. Each label is a task, against the others.

    Texts of one group stay on one side of the split, unless `held_out` gives the split. With
    `positive`, that label against the rest is the only task, on all rows. `texts` are for
    examples, and `prefix` goes before each task's name. Texts that share a number in `copies`
    stay together even where a validation split has to divide their group.
    """

    def __init__(
        self,
        activations: Source,
        labels: Sequence[Any],
        groups: Sequence[Any] | None = None,
        *,
        held_out: Sequence[bool] | None = None,
        copies: Sequence[int] | None = None,
        positive: str | None = None,
        texts: Sequence[str] | None = None,
        name: str = "the texts",
        prefix: str = "",
    ) -> None:
        self.activations, self.positive, self.texts, self.name = activations, positive, texts, name
        self.copies = copies
        self.classes = np.asarray(labels).astype(str)
        self.groups = np.arange(len(labels)) if groups is None else np.asarray(groups)
        require(
            len(labels) and self.classes.shape == self.groups.shape == (len(labels),),
            f"{name} needs one label, and one group if any, for each text.",
        )
        self.held_out = (
            hold_out(self.classes, self.groups) if held_out is None else np.array(held_out)
        )
        names = self._usable_classes()
        self.tasks: dict[str, Task] = {}
        if positive is None:
            self.tasks = {prefix + n: one_vs_rest(self.classes, self.held_out, n) for n in names}
        else:
            rows = np.flatnonzero(~self.held_out), np.flatnonzero(self.held_out)
            self.tasks[name if prefix else positive] = Task(self.classes == positive, *rows)

    def _usable_classes(self) -> list[str]:
        name, names = self.name, sorted(set(self.classes.tolist()))
        require(
            len(names) > 1,
            f"{name} has only one class, {names[0]}. A probe needs two: check --label-column.",
        )
        train, test = (Counter(self.classes[side]) for side in (~self.held_out, self.held_out))
        usable = [n for n in names if min(train[n], test[n]) >= FEWEST]
        rare = [f"{n[:40]} ({train[n]} and {test[n]})" for n in names if n not in usable]
        cause = (
            f"{name}: a class needs {FEWEST} training and {FEWEST} held-out rows, from different "
            f"groups. Too few for {len(rare):,} of {len(names):,}: {', '.join(rare[:8]) or 'none'}."
        )
        require(len(usable) > 1, f"{cause} Add rows or groups, or check --label-column.")
        if rare:
            log.warning("%s They get no task, and serve only as negatives.", cause)
        if len({n.casefold() for n in names}) < len(names):
            log.warning("%s has labels that differ only in case. Each is its own class.", name)
        return usable

    def frames(self, layers: Sequence[int]) -> Iterator[torch.Tensor]:
        """The last activations (positions, width) of each text."""
        rows = open_source(self.activations, layers, len(self.classes)).rows()
        return (row.x[-FRAME:] for row in bar(self.name, len(self.classes), "texts", rows))

    def pooled(self, dictionary: Dictionary, shuffle: bool = False) -> Any:
        """A sparse array (texts, latents) of the mean code over each text's windows."""
        c, encode = dictionary.config, encode_shuffled if shuffle else encode_each
        frames = (filled(x, c.window) for x in self.frames(c.layers))
        return sparse_rows(map(window_mean, encode(dictionary, frames)))

    def recent(self, dictionary: Dictionary, choices: Sequence[str]) -> dict[str | None, Any]:
        """A per-token code (texts, latents) over each text's last tokens, for each choice."""

        def block(batch: list[torch.Tensor]) -> dict[str | None, Any]:
            codes, starts, ends = encode_tokens(dictionary, batch)
            recent = Recent(codes, starts, ends - 1)
            return {choice: recent.view(choice) for choice in choices}

        frames = self.frames(dictionary.config.layers)
        return stacked(map(block, batches(frames, POOLED_POSITIONS)))
