"""The `probing` suite: how well a few features tell a text's class (section 5.1, appendix C)."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from tempbench.dictionaries import Dictionary
from tempbench.evals.description import Column, Description, Metric
from tempbench.evals.encoding import count_short, sparse_rows
from tempbench.evals.labelled_texts import FEWEST as FEWEST
from tempbench.evals.labelled_texts import FRAME as FRAME
from tempbench.evals.labelled_texts import LabelledTexts as LabelledTexts
from tempbench.evals.rivals import LAST_TOKEN, is_per_token, pooled_choices
from tempbench.evals.suite import (
    Example,
    NoSettings,
    RankedFeature,
    Resamples,
    Result,
    Score,
    Suite,
    open_source,
)
from tempbench.evals.validation import Candidates, screen, validation_task
from tempbench.metrics.bootstrap import DRAWS, known_mean, resampled
from tempbench.metrics.probes import Floats, Probes, Task, auc_bar, fit_probes, roc_auc
from tempbench.metrics.verdict import Comparison, mean_over_tasks
from tempbench.progress import bar

DESCRIPTION = Description(
    name="probing",
    title="Probing",
    about="How well a linear probe on a few features tells a text's label.",
    metrics={
        "auc": Metric("Held-out ROC-AUC of an L1 logistic probe on the given number of features."),
        "auc_bar": Metric(
            "A probe's held-out ROC-AUC, averaged over 5 to 640 features on a log scale."
        ),
    },
    columns=[
        Column("auc_bar"),
        *(Column("auc", budget) for budget in (1, 5, 20, 160, 640)),
        Column("auc_bar", task="all tasks"),
    ],
    controls={
        "raw": "The same probe on the text's mean activation.",
        "untrained": "The same dictionary before its first training step.",
        "pooled": "A per-token code's mean or maximum over the text's last w tokens. Each task "
        "chooses which, and w, on its training texts. There is no `concat`, since tokens side by "
        "side mean nothing once a text is averaged.",
        "last_token": "A per-token code at the text's last token alone.",
        "shuffled": "The code of each window with its positions reordered, probed afresh.",
    },
    note="Means over tasks. auc_bar spans 5 to 640 features.",
    recipe="paper-probing",
    order=40,
)
BUDGETS = (1, 5, 10, 20, 40, 80, 160, 320, 640)
SCREENING_BUDGET = 20
VALIDATION_BUDGETS = (5, 20, 80)
"""The mean AUC at these budgets stands in for auc_bar on the validation split."""
EXAMPLES = 3
ALL_TASKS = "all tasks"


Data = LabelledTexts | Sequence[LabelledTexts]


class _Probed(NamedTuple):
    source: LabelledTexts
    name: str
    probes: Probes
    aucs: Floats
    """(budgets,)"""


def _probe_task(source: LabelledTexts, name: str, features: Any) -> _Probed:
    task = source.tasks[name]
    probes = fit_probes(features, task, BUDGETS)
    aucs = [roc_auc(task.labels[task.test], decisions) for decisions in probes.decisions]
    return _Probed(source, name, probes, np.array(aucs))


def _probe(source: LabelledTexts, features: Any) -> Iterator[_Probed]:
    for name in bar("probes", len(source.tasks), "tasks", source.tasks):
        yield _probe_task(source, name, features)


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


class _Rows:
    """The bootstrap's draws of one dataset's held-out rows, or of their groups."""

    def __init__(self, source: LabelledTexts) -> None:
        self._names = np.unique(source.groups[source.held_out])
        self.units = len(self._names)
        self.unit = "held-out rows" if self.units == source.held_out.sum() else "held-out groups"
        self._counts = resampled(self.units)

    def aucs(self, result: _Probed) -> Floats:
        """A task's AUCs (budgets, draws)."""
        labels, _, test = result.source.tasks[result.name]
        weights = self._counts[:, np.searchsorted(self._names, result.source.groups[test])]
        return np.stack([roc_auc(labels[test], d, weights) for d in result.probes.decisions])


def _resamples(results: list[_Probed]) -> list[Resamples]:
    """Resample the tasks of several datasets. One dataset has too few, so resample its rows."""
    results = _headline(results)
    source = results[0].source
    if any(r.source is not source for r in results):
        unit, units = "tasks", len(results)
        aucs = np.stack([r.aucs for r in results], 1) @ resampled(units).T / units
    else:
        rows = _Rows(source)
        unit, units = rows.unit, rows.units
        aucs = known_mean([rows.aucs(r) for r in results], 0)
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


def _examples(result: _Probed, ranked: list[RankedFeature], features: Any) -> Iterator[Example]:
    """The strongest held-out texts of a task's first rising feature, and of its best by AUC."""
    source, rising = result.source, [own for own in ranked if own.delta > 0]
    best = sorted(ranked, key=lambda own: -(own.auc or 0))
    for feature in dict.fromkeys(own.feature for own in rising[:1] + best[:1]):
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
            ranked = list(_ranked(task, features))
            result.ranked_features += ranked
            result.ranked_examples += _examples(task, ranked, features)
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


def _sides(
    dictionary: Dictionary,
    source: LabelledTexts,
    windows: Sequence[int],
    untrained: Dictionary | None,
) -> Iterator[tuple[str | None, Candidates]]:
    yield None, {None: source.pooled(dictionary)}
    if is_per_token(dictionary.config):
        choices = pooled_choices([window for window in windows if window <= FRAME])
        views = source.recent(dictionary, [LAST_TOKEN, *choices])
        yield "last_token", {None: views.pop(LAST_TOKEN)}
        yield "pooled", views
    if dictionary.config.window > 1:
        yield "shuffled", {None: source.pooled(dictionary, shuffle=True)}
    if untrained is not None:
        yield "untrained", {None: source.pooled(untrained)}


def _validate(features: Any, task: Task) -> float:
    decisions = fit_probes(features, task, VALIDATION_BUDGETS).decisions
    return float(np.mean([roc_auc(task.labels[task.test], own) for own in decisions]))


def _mean(results: list[_Probed], comparisons: list[Comparison]) -> Comparison:
    """The headline over tasks, with draws of the same units as those of `_resamples`."""
    headline = _headline(results)
    names = {r.name for r in headline}
    tasks = [own for own in comparisons if own.task in names]
    mean = mean_over_tasks(tasks)
    if all(r.source is headline[0].source for r in headline):
        return mean
    draws = resampled(len(tasks)) @ np.array([own.value for own in tasks]) / len(tasks)
    return mean._replace(unit="tasks", units=len(tasks), draws=draws)


@torch.no_grad()
def compare(
    dictionary: Dictionary,
    data: Data,
    windows: Sequence[int] = (),
    untrained: Dictionary | None = None,
) -> Result:
    """Score the controls that a verdict needs. `windows` are those that are being compared."""
    probed: dict[str | None, list[_Probed]] = defaultdict(list)
    compared: dict[str | None, list[Comparison]] = defaultdict(list)
    for source in _datasets(data):
        rows = _Rows(source)
        inner = {
            name: validation_task(task, source.groups, source.copies)
            for name, task in source.tasks.items()
        }
        for control, candidates in _sides(dictionary, source, windows, untrained):
            for name, task in bar("probes", len(inner), "tasks", inner.items()):
                choice = screen(candidates, task, SCREENING_BUDGET, roc_auc)
                probed[control].append(own := _probe_task(source, name, candidates[choice]))
                compared[control].append(
                    Comparison(
                        task=name,
                        control=control,
                        metric="auc_bar",
                        budget=None,
                        value=float(auc_bar(own.aucs[1:], BUDGETS[1:])),
                        validation=_validate(candidates[choice], task),
                        unit=rows.unit,
                        units=rows.units,
                        draws=auc_bar(rows.aucs(own)[1:], BUDGETS[1:]),
                        choice=choice,
                    )
                )
    result = Result([])
    for control, tasks in compared.items():
        if len(tasks) > 1:
            result.comparisons += tasks
        result.comparisons.append(_mean(probed[control], tasks))
        if control not in (None, "untrained"):
            result.scores += _scores(probed[control], control)
    result.comparisons += [
        own._replace(control="prior", value=0.5, validation=None, draws=np.full(DRAWS, 0.5))
        for own in result.comparisons
        if own.control is None
    ]
    return result


SUITE = Suite(
    description=DESCRIPTION,
    version=1,
    config=NoSettings,
    evaluate=evaluate,
    untrained=True,
    controls=controls,
    compare=compare,
)
