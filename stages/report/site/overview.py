"""Figure 1c: every architecture on every task, and the command that would fill each gap."""

import json
import shlex
from collections.abc import Iterator, Sequence
from textwrap import fill
from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from stages.descriptions import UNDESCRIBED
from stages.report.figures import CONTROL_COLOUR, Plot, best_variants, drawable, grouped
from stages.report.leaderboards import column_of, measured_on, spread
from stages.report.variants import Row, Style, Variants, poor_run_notes, variant_names
from stages.table import Table
from store import Store
from tempbench.evals.description import Column, Description, Metric
from tempbench.shipped import shipped

MOST_SETS = 6
"""The most datasets and settings to show for one task. Its suite's page has the rest."""
_INPUTS = (
    *("data", "model", "adapter", "cohort", "questions", "traces", "problems"),
    *("rubric", "coherence_rubric", "sentence_rubric"),
)
"""The settings that a key takes by content."""
_TRAINING = (
    *("k_pos", "k_win", "d_sae", "steps", "batch_size"),
    *("lr", "warmup_steps", "lr_decay", "skip_outliers", "skip_positions"),
)
"""The settings that every architecture takes."""


class Task(NamedTuple):
    name: str
    column: Column
    metric: Metric
    suite: Description

    @property
    def heading(self) -> str:
        return self.column.heading + (" (lower is better)" if self.metric.better == "lower" else "")


class Standing(NamedTuple):
    """Scores on one task that can be compared."""

    task: Task
    best: dict[Style, Row]
    """Each architecture's best variant, by its mean over seeds."""
    variants: list[Row]
    controls: dict[str, list[Row]]

    @property
    def first(self) -> Row:
        return next(iter(self.best.values()))


def literal(text: str) -> str:
    """Quote text for a query that the site shows, which therefore cannot take parameters."""
    return "'" + text.replace("'", "''") + "'"


def _task(suite: Description) -> Task:
    column = suite.overview_score or suite.columns[0]
    metric = suite.metrics.get(column.metric, UNDESCRIBED)
    return Task(suite.overview_task or suite.title, column, metric, suite)


def _sql(tasks: Sequence[Task]) -> str:
    wanted = "\n    OR ".join(
        f"suite = {literal(task.suite.name)} AND metric = {literal(task.column.metric)} AND task "
        + (f"= {literal(task.column.task)}" if task.column.task else "IS NULL")
        for task in tasks
    )
    return (
        f"SELECT * FROM summary\nWHERE mean IS NOT NULL AND (\n    {wanted or 'false'}\n)\n"
        "ORDER BY data, protocol, cache, layer, variant, control\n"
    )


def _standings(task: Task, rows: list[Row]) -> list[Standing]:
    """Find a task's sets of comparable scores, those with the most architectures first."""
    found = []
    own = (r for r in rows if r["suite"] == task.suite.name and column_of(r) == task.column)
    for group in grouped(own, "protocol", "cache", "layer"):
        best = best_variants(group, lower=task.metric.better == "lower")
        controls: dict[str, list[Row]] = {}
        for row in group:
            if row["control"] and row["variant"] in (None, *(r["variant"] for r in best.values())):
                controls.setdefault(row["control"], []).append(row)
        found.append(Standing(task, best, [row for row in group if not row["control"]], controls))
    return sorted(found, key=lambda s: (s.first["smoke"], -len(s.best), -len(s.variants)))


def _panel(axes: Axes, standing: Standing) -> None:
    for y, (style, row) in enumerate(standing.best.items()):
        axes.plot((row["low"], row["high"]), (y, y), color=style.colour)
        axes.plot(row["mean"], y, style.marker, color=style.colour)
    for y, rows in enumerate(standing.controls.values(), len(standing.best)):
        colours = [r["dictionary"].style.colour if r["variant"] else CONTROL_COLOUR for r in rows]
        axes.scatter([row["mean"] for row in rows], [y] * len(rows), 80, colours, marker="|")
    names = [style.label for style in standing.best] + [f"({c})" for c in standing.controls]
    axes.set_yticks(range(len(names)), [drawable(name) for name in names])
    axes.grid(axis="y", color="#EEEEEE")
    axes.set(axisbelow=True, ylim=(len(names) - 0.5, -0.5), xmargin=0.1)
    axes.locator_params("x", nbins=4)
    axes.set_xlabel(drawable(standing.task.heading))
    about = fill(drawable(measured_on(standing.first)), 44, max_lines=2, placeholder="…")
    axes.set_title(drawable(standing.task.name), loc="left", pad=6 + 8.5 * len(about.splitlines()))
    where = (0, 1), (0, 2), "axes fraction", "offset points"
    axes.annotate(about, *where, size=6.5, color=CONTROL_COLOUR, va="bottom")


def _figure(shown: Sequence[Standing]) -> Figure:
    columns, lines = min(3, len(shown)), -(-len(shown) // 3)
    height = 1.2 + 0.18 * max(len(s.best) + len(s.controls) for s in shown)
    width = 2.8 + 0.07 * max(12, *(len(style.label) for s in shown for style in s.best))
    figure = Figure(figsize=(max(5.5, width * columns), height * lines + 0.5))
    for i, standing in enumerate(shown, 1):
        _panel(figure.add_subplot(lines, columns, i), standing)
    note = "Each architecture's best config: mean and range over seeds. Controls in brackets."
    figure.supxlabel(note, size=8, color=CONTROL_COLOUR)
    return figure


def _assignments(settings: Row) -> Iterator[str]:
    for name, value in settings.items():
        yield "--set"
        yield f"{name}={','.join(map(str, value)) if isinstance(value, list) else value}"


def _training(store: Store, arch: str, like: Row) -> list[str] | None:
    """Return the command that trains `arch` as `like` was, or None if no command can."""
    if (entry := shipped("locked_archs").get(arch)) is None:
        return None
    [cache] = store.select("SELECT layers FROM caches WHERE cache = ?", like["cache"])
    layer, reach = like["layer"], entry.get("defaults", {}).get("n_layers", 1) // 2
    if not {layer - reach, layer + reach} <= set(cache["layers"]):
        return None
    given = like["dictionary"].options
    settings = {"layer": layer} | {name: given[name] for name in _TRAINING if name in given}
    name = f"{arch}-{like['dictionary'].cache_id[:6]}-L{layer}"
    return ["train", arch, "--cache", like["cache"], *_assignments(settings), "--name", name]


def _fill(store: Store, standing: Standing, runs: list[Row]) -> str | None:
    """Return the command that scores one architecture as the others were, given all its runs."""
    suite, like, arch = standing.task.suite, standing.first, runs[0]["arch"]
    same = [run for run in runs if all(run[n] == like[n] for n in ("cache", "layer"))]
    commands = []
    if not (names := [run["run"] for run in same if like["smoke"] or not run["smoke"]]):
        if (training := _training(store, arch, like)) is None:
            return None
        commands.append(training)
        names = training[-1:]
    sql = "SELECT config FROM evaluations WHERE protocol = ? AND run IS NOT NULL LIMIT 1"
    settings = {
        name: value
        for name, value in json.loads(store.select(sql, like["protocol"])[0]["config"]).items()
        if value is not None and (name in _INPUTS or f" {name}=" in f" {like['settings']}")
    }
    judge = {"judge": like["judge"]} if suite.stage == "steer" else {}
    if arch != "imported" and arch not in shipped("locked_archs"):
        # The store holds no code, so only Python that has the object can score it.
        keywords = "".join(f", {name}={value!r}" for name, value in (judge | settings).items())
        call = f"bench.{suite.stage}({suite.name!r}, {names!r}{keywords})"
        return f"{call}  # in Python, after giving bench the dictionary again"
    flags = ["--judge", like["judge"]] if judge else []
    commands.append([suite.stage, suite.name, *names, *flags, *_assignments(settings)])
    return " && ".join(shlex.join(["tempbench", *words]) for words in commands)


def _first_commands(suite: Description, runs: list[Row]) -> Iterator[str]:
    """Yield the ways to a task's first score: on the store's own runs, or from scratch."""
    if not suite.recipe or (not suite.synthetic and any(run["model"] for run in runs)):
        yield shlex.join(["tempbench", suite.stage, suite.name])
    if suite.recipe:
        yield shlex.join(["tempbench", "run", suite.recipe])


def _range(rows: list[Row]) -> str:
    means = [row["mean"] for row in rows]
    return " to ".join(dict.fromkeys(f"{value:.3f}" for value in (min(means), max(means))))


def overview(
    store: Store, variants: Variants, described: Sequence[Description]
) -> tuple[Table, Plot, Table]:
    """Return the table of scores, its figure, and the table of gaps."""
    tasks = [_task(suite) for suite in described if suite.in_overview]
    rows = variants.select(_sql(tasks))
    runs = variants.select("FROM runs WHERE status = 'done' ORDER BY run")
    styles = sorted({run["dictionary"].style for run in runs})
    shown, lines, notes = [], [], []
    gaps: list[list[object]] = []
    for task in tasks:
        if not (standings := _standings(task, rows)):
            gaps.append([task.name, "all", list(_first_commands(task.suite, runs))])
        if len(standings) > MOST_SETS:
            notes.append(f"{task.name} has {len(standings) - MOST_SETS} more on its own page.")
        for standing in standings[:MOST_SETS]:
            shown.append(standing)
            names, scores, chosen = variant_names(standing.variants), [], []
            for style in styles:
                own = [run for run in runs if run["dictionary"].style == style]
                if row := standing.best.get(style):
                    scores.append(spread(row, task.metric) + (" (smoke)" if row["smoke"] else ""))
                    if (n := sum(r["dictionary"].style == style for r in standing.variants)) > 1:
                        scores[-1] += "*"
                        chosen.append(f"{names[row['variant']]}, of {n}")
                elif command := _fill(store, standing, own):
                    scores.append("–")
                    gaps.append([task.name, style.label, [command]])
                else:
                    scores.append("n/a")
            controls = "; ".join(f"{c} {_range(own)}" for c, own in standing.controls.items())
            lines.append([task.name, task.heading, *scores, controls, measured_on(standing.first)])
            if chosen:
                notes.append(f"* {task.name}, {standing.first['data']}: {'; '.join(chosen)}.")
    about = (
        "Higher is better, unless the score or its suite's page says otherwise. Means over seeds, "
        "with their range if there are several; each task's page says more about which differences "
        "are noise. A star marks the best of several configs, which flatters it. n/a: no command "
        "can make it for that cache and layer."
    )
    notes += poor_run_notes(row for standing in shown for row in standing.best.values())
    columns = ["task", "score", *(style.label for style in styles), "controls", "measured on"]
    parts = [("", [standing.first for standing in shown])] if shown else []
    return (
        Table(columns, lines, "Architectures against tasks", [about, *notes]),
        Plot("figure-1c", [], _sql(tasks), lambda _: _figure(shown), lambda _: parts),
        Table(["task", "architecture", "command"], gaps, "Gaps"),
    )
