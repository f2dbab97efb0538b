"""The `probing` suite: how well a few features tell a text's class (section 5.1, appendix C)."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from tempbench.dictionaries import Dictionary
from tempbench.errors import require
from tempbench.evals.description import Column, Description, Metric
from tempbench.evals.encoding import count_short, encode_each, filled, sparse_rows
from tempbench.evals.suite import (
    Example,
    NoSettings,
    RankedFeature,
    Resamples,
    Result,
    Score,
    Source,
    Suite,
    open_source,
)
from tempbench.metrics.bootstrap import known_mean, resampled
from tempbench.metrics.probes import Floats, Probes, Task, auc_bar, fit_probes, roc_auc
from tempbench.metrics.splits import hold_out, one_vs_rest
from tempbench.progress import bar, log
from tempbench.sparse.pooling import window_mean

DESCRIPTION = Description(
    name="probing",
    title="Probing",
    about="How well a linear probe on a few features tells a text's label.",
    metrics={
        "auc": Metric("Held-out ROC-AUC of an L1 logistic probe on the given number of features."),
        "auc_bar": Metric("The mean of auc over 5 to 640 features, on a log scale (equation 1)."),
    },
    columns=[
        Column("auc_bar"),
        *(Column("auc", budget) for budget in (1, 5, 20, 160, 640)),
        Column("auc_bar", task="all tasks"),
    ],
    controls={
        "raw": "The same probe on the text's mean activation.",
        "untrained": "The same dictionary before its first training step.",
    },
    note="Means over tasks. auc_bar spans 5 to 640 features.",
    recipe="paper-probing",
    order=40,
)
BUDGETS = (1, 5, 10, 20, 40, 80, 160, 320, 640)
FRAME = 32
"""A text's last positions, over which its codes are averaged."""
FEWEST = 3
"""Rows that a class needs on each side of the split."""
EXAMPLES = 3
ALL_TASKS = "all tasks"


class LabelledTexts:
    """Activations on texts that have one label each. Each label is a task, against the others.

    Texts of one group stay on one side of the split, unless `held_out` gives the split. With
    `positive`, that label against the rest is the only task, on all rows. `texts` are for
    examples, and `prefix` goes before each task's name.
    """

    def __init__(
        self,
        activations: Source,
        labels: Sequence[Any],
        groups: Sequence[Any] | None = None,
        *,
        held_out: Sequence[bool] | None = None,
        positive: str | None = None,
        texts: Sequence[str] | None = None,
        name: str = "the texts",
        prefix: str = "",
    ) -> None:
        self.activations, self.positive, self.texts, self.name = activations, positive, texts, name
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

    def pooled(self, dictionary: Dictionary) -> Any:
        """A sparse array (texts, latents) of the mean code over each text's windows."""
        c = dictionary.config
        frames = (filled(x, c.window) for x in self.frames(c.layers))
        return sparse_rows(map(window_mean, encode_each(dictionary, frames)))


Data = LabelledTexts | Sequence[LabelledTexts]


class _Probed(NamedTuple):
    source: LabelledTexts
    name: str
    probes: Probes
    aucs: Floats
    """(budgets,)"""


def _probe(source: LabelledTexts, features: Any) -> Iterator[_Probed]:
    for name, task in bar("probes", len(source.tasks), "tasks", source.tasks.items()):
        probes = fit_probes(features, task, BUDGETS)
        aucs = [roc_auc(task.labels[task.test], decisions) for decisions in probes.decisions]
        yield _Probed(source, name, probes, np.array(aucs))


def _headline(results: list[_Probed]) -> list[_Probed]:
    """The mean over several datasets leaves out those that are one task, such as WinoGrande."""
    return [r for r in results if r.source.positive is None] or results


def _scores(results: list[_Probed], control: str | None = None) -> Iterator[Score]:
    curves: list[tuple[str | None, Floats]] = [(r.name, r.aucs) for r in results]
    curves.append((None, np.mean([r.aucs for r in _headline(results)], 0)))
    if len(_headline(results)) < len(results):
        curves.append((ALL_TASKS, np.mean([r.aucs for r in results], 0)))
    for task, aucs in curves:
        yield Score("auc_bar", auc_bar(aucs[1:], BUDGETS[1:]), task, None, control)
        for budget, auc in zip(BUDGETS, aucs, strict=True):
            yield Score("auc", auc, task, budget, control)


def _resamples(results: list[_Probed]) -> list[Resamples]:
    """Resample the tasks of several datasets. One dataset has too few, so resample its rows."""
    results = _headline(results)
    source = results[0].source
    if any(r.source is not source for r in results):
        unit, units = "tasks", len(results)
        aucs = np.stack([r.aucs for r in results], 1) @ resampled(units).T / units
    else:
        names = np.unique(source.groups[source.held_out])
        units = len(names)
        unit = "held-out rows" if units == source.held_out.sum() else "held-out groups"
        counts, each = resampled(units), []
        for r in results:
            labels, _, test = source.tasks[r.name]
            weights = counts[:, np.searchsorted(names, source.groups[test])]
            each.append(np.stack([roc_auc(labels[test], d, weights) for d in r.probes.decisions]))
        aucs = known_mean(each, 0)
    return [
        Resamples("auc_bar", None, unit, units, auc_bar(aucs[1:], BUDGETS[1:])),
        Resamples("auc", BUDGETS[1], unit, units, aucs[1]),
    ]


def _ranked(result: _Probed, features: Any) -> Iterator[RankedFeature]:
    (labels, _, test), (chosen, deltas, _) = result.source.tasks[result.name], result.probes
    columns = features[test][:, chosen].toarray().T
    for rank, (feature, delta, column) in enumerate(zip(chosen, deltas, columns, strict=True), 1):
        if delta:
            auc = float(roc_auc(labels[test], np.sign(delta) * column))
            yield RankedFeature(result.name, int(feature), rank, float(delta), auc)


def _examples(result: _Probed, features: Any) -> Iterator[Example]:
    """The strongest held-out texts of the task's first feature that rises with its label."""
    source = result.source
    for feature in result.probes.features[result.probes.deltas > 0][:1].tolist():
        values = features[:, [feature]].toarray()[:, 0] * source.held_out
        for rank, row in enumerate(np.argsort(-values, kind="stable")[:EXAMPLES], 1):
            if source.texts and values[row] > 0:
                label, text = str(source.classes[row]), source.texts[row]
                yield Example(result.name, feature, rank, float(values[row]), label, text)


def _datasets(data: Data) -> Sequence[LabelledTexts]:
    return [data] if isinstance(data, LabelledTexts) else data


@torch.no_grad()
def evaluate(
    dictionary: Dictionary,
    data: Data,
    config: NoSettings = NoSettings(),
    untrained: Dictionary | None = None,
) -> Result:
    """Probe each text's mean code for its label, on one dataset or several."""
    datasets, c, result, probed = _datasets(data), dictionary.config, Result([]), []
    for source in datasets:
        features = source.pooled(dictionary)
        for task in _probe(source, features):
            probed.append(task)
            result.ranked_features += _ranked(task, features)
            result.ranked_examples += _examples(task, features)
    result.scores += _scores(probed)
    result.resamples = _resamples(probed)
    if untrained is not None:
        floor = [task for source in datasets for task in _probe(source, source.pooled(untrained))]
        result.scores += _scores(floor, "untrained")
    lengths = (n for s in datasets for n in open_source(s.activations, c.layers).lengths())
    result.details = {
        "short": count_short((min(n, FRAME) for n in lengths), c.window, "texts"),
        "rows": {n: [len(t.train), len(t.test)] for s in datasets for n, t in s.tasks.items()},
    }
    return result


def controls(data: Data, layer: int = 0, config: NoSettings = NoSettings()) -> Result:
    """The same probes on each text's mean activation."""
    probed: list[_Probed] = []
    for source in _datasets(data):
        probed += _probe(source, sparse_rows(x.mean(0) for x in source.frames([layer])))
    return Result(list(_scores(probed, "raw")))


SUITE = Suite(
    description=DESCRIPTION, version=1, config=NoSettings, evaluate=evaluate, controls=controls
)
