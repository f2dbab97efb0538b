"""Figure 1c: every architecture on every task, and the command that would fill each gap."""

import json
import shlex
from collections.abc import Iterator
from itertools import groupby
from textwrap import fill
from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from stages.report.figures import (
    CONTROL_COLOUR,
    IMPORTED,
    Plot,
    Row,
    drawable,
    look,
    mark_smoke,
    without_smoke,
)
from stages.report.leaderboards import Column, short_labels, spread, title
from stages.table import Table
from store import Store
from tempbench.shipped import shipped

MOST_SETS = 6
"""Of one task's datasets and settings. Its suite's page has the rest."""
_INPUTS = (
    *("data", "model", "adapter", "cohort", "questions", "traces", "problems"),
    *("rubric", "coherence_rubric", "sentence_rubric"),
)
"""The settings that a key takes by content."""
_TRAINING = ("k_pos", "d_sae", "steps", "batch_size", "lr", "warmup_steps", "skip_outliers")
"""The settings that every architecture takes."""


class Task(NamedTuple):
    name: str
    verb: str
    suite: str
    column: Column
    """Higher is better."""
    recipe: str


# `features` only describes a dictionary. `ce_recovered` covers the same positions and layer for
# every architecture, which `fvu` does not.
TASKS = [
    Task("Reconstruction", "eval", "core", Column("ce_recovered"), "demo"),
    Task("Denoising", "eval", "denoising", Column("r2_global"), "synthetic"),
    Task("Coupling", "eval", "coupling", Column("gauc"), "synthetic"),
    Task("Probing", "eval", "probing", Column("auc_bar"), "paper-probing"),
    Task("Preference", "eval", "preference", Column("semantic_mass"), "paper-preference"),
    Task(
        "Detecting backtracking", "eval", "backtracking", Column("pr_auc", 8), "paper-backtracking"
    ),
    Task(
        "Inducing backtracking", "steer", "backtracking", Column("delta_gc"), "paper-backtracking"
    ),
    Task(
        "Detecting misalignment", "eval", "misalignment", Column("pr_auc", 16), "paper-misalignment"
    ),
    Task(
        "Steering alignment", "steer", "misalignment", Column("delta_align"), "paper-misalignment"
    ),
]
SQL = f"""\
SELECT * FROM summary
WHERE mean IS NOT NULL AND task IS NULL
    AND metric IN ({", ".join(sorted({repr(task.column.metric) for task in TASKS}))})
ORDER BY data, protocol, cache, layer, variant, control
"""


class Standing(NamedTuple):
    """Scores on one task that can be compared."""

    task: Task
    best: dict[str, Row]
    """Each architecture's best cell, by its mean over seeds."""
    cells: list[Row]
    controls: dict[str, list[Row]]

    @property
    def first(self) -> Row:
        return next(iter(self.best.values()))

    @property
    def measured_on(self) -> str:
        return title(self.first).split(": ", 1)[1]


def _standings(task: Task, rows: list[Row]) -> list[Standing]:
    """Those with most architectures come first."""
    wanted, found = (task.suite, task.column), []
    own = (r for r in rows if (r["suite"], Column(r["metric"], r["budget"])) == wanted)
    for _, group in groupby(own, lambda row: (row["protocol"], row["cache"], row["layer"])):
        kept, controls = without_smoke(list(group)), dict[str, list[Row]]()
        cells = sorted((row for row in kept if not row["control"]), key=lambda row: row["mean"])
        best = dict(sorted({r["arch"]: r for r in cells}.items(), key=lambda e: look(e[0]).order))
        for row in kept:
            if row["control"] and row["variant"] in (None, *(r["variant"] for r in best.values())):
                controls.setdefault(row["control"], []).append(row)
        found += [Standing(task, best, cells, controls)] * bool(best)
    return sorted(found, key=lambda s: (s.first["smoke"], -len(s.best), -len(s.cells)))


def _panel(axes: Axes, standing: Standing) -> None:
    for y, row in enumerate(standing.best.values()):
        style = look(row["arch"])
        axes.plot((row["low"], row["high"]), (y, y), color=style.colour)
        axes.plot(row["mean"], y, style.marker, color=style.colour)
    for y, rows in enumerate(standing.controls.values(), len(standing.best)):
        colours = [look(row["arch"]).colour if row["arch"] else CONTROL_COLOUR for row in rows]
        axes.scatter([row["mean"] for row in rows], [y] * len(rows), 80, colours, marker="|")
    names = [look(arch).label for arch in standing.best] + [f"({c})" for c in standing.controls]
    axes.set_yticks(range(len(names)), names)
    axes.grid(axis="y", color="#EEEEEE")
    axes.set(axisbelow=True, ylim=(len(names) - 0.5, -0.5), xmargin=0.1)
    axes.locator_params("x", nbins=4)
    axes.set_xlabel(standing.task.column.heading)
    about = fill(drawable(standing.measured_on), 44, max_lines=2, placeholder="…")
    axes.set_title(standing.task.name, loc="left", pad=6 + 8.5 * len(about.splitlines()))
    where = (0, 1), (0, 2), "axes fraction", "offset points"
    axes.annotate(about, *where, size=6.5, color=CONTROL_COLOUR, va="bottom")


def _draw(rows: list[Row]) -> Iterator[tuple[str, Figure]]:
    if shown := [standing for task in TASKS for standing in _standings(task, rows)[:MOST_SETS]]:
        columns, lines = min(3, len(shown)), -(-len(shown) // 3)
        height = 1.2 + 0.18 * max(len(s.best) + len(s.controls) for s in shown)
        figure = Figure(figsize=(max(5.5, 3.6 * columns), height * lines + 0.5))
        for i, standing in enumerate(shown, 1):
            _panel(figure.add_subplot(lines, columns, i), standing)
        note = "Each architecture's best config: mean and range over seeds. Controls in brackets."
        figure.supxlabel(note, size=8, color=CONTROL_COLOUR)
        mark_smoke(figure, [standing.first for standing in shown])
        yield "", figure


FIGURE_1C = Plot("figure-1c", SQL, _draw)


def _assignments(settings: Row) -> Iterator[str]:
    for name, value in settings.items():
        yield from (
            "--set",
            f"{name}={','.join(map(str, value)) if isinstance(value, list) else value}",
        )


def _fill(store: Store, standing: Standing, arch: str, runs: list[Row]) -> str | None:
    """The command that scores an architecture as the others were; None if it has no such run."""
    task, like, commands = standing.task, standing.first, []
    own = [
        r for r in runs if r["arch"] == arch and all(r[n] == like[n] for n in ("cache", "layer"))
    ]
    if not (names := [r["run"] for r in own if like["smoke"] or not r["smoke"]]):
        if arch == IMPORTED:
            return None
        [cache] = store.select("SELECT layers FROM caches WHERE cache = ?", like["cache"])
        reach = shipped("locked_archs")[arch].get("defaults", {}).get("n_layers", 1) // 2
        if not {like["layer"] - reach, like["layer"] + reach} <= set(cache["layers"]):
            return None
        given = dict(word.split("=", 1) for word in like["variant"].split()[1:])
        settings = {"layer": like["layer"]} | {n: given[n] for n in _TRAINING if n in given}
        names = [f"{arch}-{like['variant'].split('cache=')[-1][:6]}-L{like['layer']}"]
        start = ["train", arch, "--name", *names, "--cache", like["cache"]]
        commands.append([*start, *_assignments(settings)])
    sql = "SELECT config FROM evaluations WHERE protocol = ? AND run IS NOT NULL LIMIT 1"
    settings = {
        name: value
        for name, value in json.loads(store.select(sql, like["protocol"])[0]["config"]).items()
        if value is not None and (name in _INPUTS or f" {name}=" in f" {like['settings']}")
    }
    judge = ["--judge", like["judge"]] * (task.verb == "steer")
    commands.append([task.verb, task.suite, *names, *judge, *_assignments(settings)])
    return " && ".join(shlex.join(["tempbench", *words]) for words in commands)


def _first_commands(task: Task, runs: list[Row]) -> list[str]:
    """For a task with no score: on the store's own runs, if any reads a model, or from scratch."""
    suits = task.recipe != "synthetic" and any(run["model"] for run in runs)
    return [*[f"tempbench {task.verb} {task.suite}"] * suits, f"tempbench run {task.recipe}"]


def _range(rows: list[Row]) -> str:
    means = [row["mean"] for row in rows]
    return " to ".join(dict.fromkeys(f"{value:.3f}" for value in (min(means), max(means))))


def overview(store: Store) -> tuple[Table, Table]:
    """The scores, and the gaps in them."""
    rows, runs = store.select(SQL), store.select("FROM runs WHERE status = 'done' ORDER BY run")
    archs = sorted({run["arch"] for run in runs}, key=lambda arch: look(arch).order)
    lines, gaps, notes = [], list[list[object]](), []
    for task in TASKS:
        if not (standings := _standings(task, rows)):
            gaps.append([task.name, "all", _first_commands(task, runs)])
        if len(standings) > MOST_SETS:
            notes.append(f"{task.name} has {len(standings) - MOST_SETS} more on its own page.")
        for standing in standings[:MOST_SETS]:
            labels, _ = short_labels({cell["variant"] for cell in standing.cells})
            cells, chosen = [], []
            for arch in archs:
                row, count = standing.best.get(arch), sum(c["arch"] == arch for c in standing.cells)
                if row:
                    cells.append(spread(row) + " (smoke)" * row["smoke"] + "*" * (count > 1))
                    chosen += [f"{labels[row['variant']]}, of {count}"] * (count > 1)
                elif command := _fill(store, standing, arch, runs):
                    cells.append("–")
                    gaps.append([task.name, look(arch).label, [command]])
                else:
                    cells.append("n/a")
            controls = "; ".join(f"{n} {_range(own)}" for n, own in standing.controls.items())
            lines.append([task.name, task.column.heading, *cells, controls, standing.measured_on])
            best_of = f"* {task.name}, {standing.first['data']}: {'; '.join(chosen)}."
            notes += [best_of] * bool(chosen)
    about = (
        "Higher is better. Means over seeds, with their range if there are several; each task's "
        "page says more about which differences are noise. A star marks the best of several "
        "configs, which flatters it. n/a: the cache lacks the layers that it reads."
    )
    columns = ["task", "score", *(look(arch).label for arch in archs), "controls", "measured on"]
    return (
        Table(columns, lines, "Architectures against tasks", [about, *notes]),
        Table(["task", "architecture", "command"], gaps, "Gaps"),
    )
