"""`eval probing`: how well a few features tell a text's class (section 5.1, appendix C)."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Literal, NamedTuple

import numpy as np

from stages.data import open_data
from stages.data.labelled import RIGHT, Labelled, panel
from stages.eval.readout import Readout, ReadoutConfig, count_short, draws
from stages.eval.suite import Dataset, Run, Score, outcome
from stages.inputs.evaluation_cache import EvaluationCache, Passage, Reader
from stages.jobs.progress import bar, log
from stages.settings import changed
from store import Outcome, Store
from tempbench.dictionaries import Dictionary
from tempbench.errors import InputError, require
from tempbench.evals.encoding import encode_each, filled, sparse_rows
from tempbench.lm.tokens import Tokens, tokenize
from tempbench.metrics.bootstrap import known_mean, resampled
from tempbench.metrics.probes import (
    Floats,
    Probes,
    Task,
    auc_bar,
    fit_probes,
    roc_auc,
)
from tempbench.metrics.splits import hold_out, one_vs_rest
from tempbench.sparse.pooling import window_mean

VERSION = 1
BUDGETS = (1, 5, 10, 20, 40, 80, 160, 320, 640)
CONTEXT, FRAME = 128, 32
"""The model reads a text's first tokens, and the last of those are pooled."""
FEWEST = 3
"""Rows that a class needs on each side of the split."""
EXAMPLES = 3
ALL_TASKS = "all tasks"


@dataclass(frozen=True, kw_only=True)
class ProbingConfig(ReadoutConfig):
    text_column: str = "text"
    label_column: str = "label"
    group_column: str | None = None
    """Rows that share its value stay on one side of the split."""
    layout: Literal["labels", "winogrande", "wsc", "wsc-target"] = "labels"
    """For a file in the columns of WinoGrande, or of WSC with its spans flat or in `target`."""
    per_class: int = 2500
    """The most rows to use of each class, both sides together."""

    def __post_init__(self) -> None:
        require(self.per_class >= 5 * FEWEST, f"per_class must be {5 * FEWEST} or more.")
        columns = [name for name in changed(self) if name.endswith("_column")]
        require(
            self.data or not (columns or self.layout != "labels"),
            "Columns and a layout describe a file. Name it with --data.",
        )
        require(
            self.layout == "labels" or not columns,
            f"The layout {self.layout} has columns of its own. Leave the column options out.",
        )


def _passages(spec: Labelled, reader: Reader, left_out: Counter[str]) -> Iterator[Passage]:
    context = min(CONTEXT, reader.lm.max_positions or CONTEXT)
    for e in spec.sample(left_out):
        ids, spans = tokenize(reader.lm.tokenizer, e.text)
        ids, spans = ids[:context], spans[:context]
        if len(ids) < 2:
            left_out["texts with no token after position 0"] += 1
            continue
        notes = {"label": e.label, "group": e.group, "side": e.side}
        text = e.text[: spans[-1][1]]
        yield Passage(text, Tokens(ids, spans), notes, max(1, len(ids) - FRAME))


class ProbeSet:
    """One dataset's reading and its tasks. Making it checks them, without a forward pass."""

    def __init__(self, store: Store, reader: Reader, spec: Labelled, prefix: str = "") -> None:
        contents = [data.fingerprint(spec.examples()) for data in spec.parts.values()]
        self.spec, passages = spec, partial(_passages, spec, reader)
        identity = ["probing", VERSION, changed(spec), contents]
        self.cached = EvaluationCache(store, reader, spec.name, identity, passages)
        self.classes, self.groups, sides = (
            np.array([notes[name] for notes in self.cached.notes])
            for name in ("label", "group", "side")
        )
        self.held_out = sides == "test" if sides[0] else hold_out(self.classes, self.groups)
        names = self._usable_classes()
        self.tasks: dict[str, Task] = {}
        if spec.is_cross_token:
            rows = np.flatnonzero(~self.held_out), np.flatnonzero(self.held_out)
            self.tasks[spec.name if prefix else RIGHT] = Task(self.classes == RIGHT, *rows)
        else:
            self.tasks = {prefix + n: one_vs_rest(self.classes, self.held_out, n) for n in names}

    def _usable_classes(self) -> list[str]:
        name, names = self.spec.name, sorted(set(self.classes.tolist()))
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
        require(
            len(usable) >= self.spec.tasks,
            f"{name} gave {len(usable)} of its {self.spec.tasks} classes with enough rows.",
        )
        if rare:
            log.warning("%s They get no task, and serve only as negatives.", cause)
        if len({n.casefold() for n in names}) < len(names):
            log.warning("%s has labels that differ only in case. Each is its own class.", name)
        return usable

    def pooled(self, layers: Sequence[int], dictionary: Dictionary) -> Any:
        """(texts, latents): the mean code over each text's windows."""
        rows = bar(self.spec.name, len(self.classes), "texts", self.cached.rows(layers))
        frames = (filled(row.x, dictionary.config.window) for row in rows)
        return sparse_rows(map(window_mean, encode_each(dictionary, frames)))

    def raw(self, layer: int) -> Any:
        return sparse_rows(row.x.mean(0) for row in self.cached.rows([layer]))


class _Probed(NamedTuple):
    source: ProbeSet
    name: str
    probes: Probes
    aucs: Floats
    """(budgets,)"""


def _probe(source: ProbeSet, features: Any) -> Iterator[_Probed]:
    for name, task in bar("probes", len(source.tasks), "tasks", source.tasks.items()):
        probes = fit_probes(features, task, BUDGETS)
        aucs = [roc_auc(task.labels[task.test], decisions) for decisions in probes.decisions]
        yield _Probed(source, name, probes, np.array(aucs))


def _headline(results: list[_Probed]) -> list[_Probed]:
    """The panel's mean leaves the cross-token tasks out."""
    return [r for r in results if not r.source.spec.is_cross_token] or results


def _scores(results: list[_Probed], control: str | None = None) -> Iterator[Score]:
    curves: list[tuple[str | None, Floats]] = [(r.name, r.aucs) for r in results]
    curves.append((None, np.mean([r.aucs for r in _headline(results)], 0)))
    if len(_headline(results)) < len(results):
        curves.append((ALL_TASKS, np.mean([r.aucs for r in results], 0)))
    for task, aucs in curves:
        yield Score("auc_bar", auc_bar(aucs[1:], BUDGETS[1:]), task, None, control)
        for budget, auc in zip(BUDGETS, aucs, strict=True):
            yield Score("auc", auc, task, budget, control)


def _draws(results: list[_Probed]) -> list[dict[str, Any]]:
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
        aucs = known_mean(each, axis=0)
    return [
        draws("auc_bar", None, unit, units, auc_bar(aucs[1:], BUDGETS[1:])),
        draws("auc", BUDGETS[1], unit, units, aucs[1]),
    ]


def _ranked(result: _Probed, features: Any) -> Iterator[dict[str, Any]]:
    (labels, _, test), (chosen, deltas, _) = result.source.tasks[result.name], result.probes
    columns = features[test][:, chosen].toarray().T
    for rank, (feature, delta, column) in enumerate(zip(chosen, deltas, columns, strict=True), 1):
        if delta:
            auc = float(roc_auc(labels[test], np.sign(delta) * column))
            row = {"feature": int(feature), "rank": rank, "delta": float(delta), "auc": auc}
            yield {"task": result.name, **row}


def _examples(results: list[_Probed], features: Any) -> list[dict[str, Any]]:
    """For each task's first feature that rises with the label, its strongest held-out texts."""
    source, found = results[0].source, []
    for r in results:
        for feature in r.probes.features[r.probes.deltas > 0][:1]:
            values = features[:, [feature]].toarray()[:, 0] * source.held_out
            for rank, row in enumerate(np.argsort(-values, kind="stable")[:EXAMPLES], 1):
                example = {"task": r.name, "feature": int(feature), "rank": rank}
                if values[row] > 0:
                    found.append((row, example | {"activation": float(values[row])}))
    wanted = {row for row, _ in found}
    texts = {
        row: {"label": p.notes["label"], "text": p.text[p.tokens.spans[p.start][0] :].strip()}
        for row, p in enumerate(source.cached.passages())
        if row in wanted
    }
    return [example | texts[row] for row, example in found]


class Probing(Readout[ProbingConfig, list[ProbeSet]]):
    version = VERSION
    config_type = ProbingConfig
    has_controls = True

    @cached_property
    def _specs(self) -> Sequence[Labelled]:
        c = self.config
        if c.data is None:
            return panel(c.per_class)
        data = open_data(c.data)
        columns: dict[str, Any] = {"text": c.text_column, "label": c.label_column}
        columns |= {"group": c.group_column, "layout": c.layout}
        return [Labelled(name=data.label, parts={"": data}, per_class=c.per_class, **columns)]

    def _load(self, reader: Reader) -> list[ProbeSet]:
        if self.config.data:
            return [ProbeSet(self.store, reader, self._specs[0])]
        sets = []
        for spec in self._specs:
            try:
                sets.append(ProbeSet(self.store, reader, spec, f"{spec.name}: "))
            except InputError as error:
                self.failed[spec.name] = str(error)
        first = next(iter(self.failed.values()), "")
        require(sets, f"None of the panel's datasets could be loaded. {first}")
        return sets

    def dataset(self, run: Run) -> Dataset:
        sets = self.loaded(run)
        readings = [source.cached for source in sets]
        if self.config.data:
            [data] = self._specs[0].parts.values()
            return self.described(run, data.label, data.origin, readings)
        loaded = [source.spec.name for source in sets]
        missing = [spec.name for spec in self._specs if spec.name not in loaded]
        have, total = sum(len(s.tasks) for s in sets), sum(spec.tasks for spec in self._specs)
        label = f"PARTIAL panel ({have} of {total} tasks; no {', '.join(missing)})"
        # With an origin of its own, a partial panel never supersedes the full one.
        return self.described(run, label if missing else "panel", loaded, readings)

    def prepare(self, run: Run) -> None:
        run.activations()
        for source in self.loaded(run):
            source.cached.make()

    def score(self, run: Run) -> Outcome:
        sets, c = self.loaded(run), run.config
        results, ranked, examples = [], [], []
        dictionary = run.dictionary()
        for source in sets:
            features = source.pooled(c.layers, dictionary)
            probed = list(_probe(source, features))
            results += probed
            ranked += [row for result in probed for row in _ranked(result, features)]
            examples += _examples(probed, features)
        dictionary = run.untrained()
        floor = [r for source in sets for r in _probe(source, source.pooled(c.layers, dictionary))]
        lengths = (len(p.tokens.ids) - p.start for s in sets for p in s.cached.passages())
        return outcome(
            [*_scores(results), *_scores(floor, "untrained")],
            {"ranked_features": ranked, "ranked_examples": examples, "resamples": _draws(results)},
            short=count_short(run, lengths, "texts"),
            rows={n: [len(t.train), len(t.test)] for s in sets for n, t in s.tasks.items()},
        )

    def controls(self, run: Run) -> Outcome:
        layer = run.config.layer
        results = [r for source in self.loaded(run) for r in _probe(source, source.raw(layer))]
        return outcome(_scores(results, "raw"))
