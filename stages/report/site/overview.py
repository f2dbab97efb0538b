"""Figure 1c: every architecture on every task, and the command that would fill each gap."""

import json
import shlex
from collections.abc import Iterator
from itertools import groupby
from textwrap import fill
from typing import NamedTuple

from matplotlib.figure import Figure

from stages.configs import FOLDER
from stages.report.export import visible
from stages.report.figures import (
    CONTROL_COLOUR,
    IMPORTED,
    Plot,
    Row,
    look,
    mark_smoke,
    without_smoke,
)
from stages.report.leaderboards import BOARDS, Column, short_labels, spread, title
from stages.report.table import Table
from store import Store

STEERED = {"backtracking": "delta_gc", "misalignment": "delta_align"}
_INPUTS = ("data", "model", "adapter", "cohort", "questions")
"""The settings that a key takes by content, and `settings` therefore leaves out."""


class Task(NamedTuple):
    verb: str
    suite: str
    column: Column

    @property
    def heading(self) -> str:
        arrow = "↓" if BOARDS[self.suite].lower_is_better else "↑"
        return f"{self.suite}: {self.column.heading} {arrow}"

    def has(self, row: Row) -> bool:
        column = Column(row["metric"], row["budget"], row["task"])
        return (row["suite"], column) == (self.suite, self.column)


# The suite `features` describes a dictionary: no value of it is better than another.
TASKS = [Task("eval", s, board.columns[0]) for s, board in BOARDS.items() if s != "features"]
TASKS += [Task("steer", suite, Column(metric)) for suite, metric in STEERED.items()]
SQL = f"""\
SELECT * FROM summary
WHERE mean IS NOT NULL AND task IS NULL
    AND metric IN ({", ".join(sorted({repr(task.column.metric) for task in TASKS}))})
ORDER BY protocol, cache, layer, variant, control
"""


class Standing(NamedTuple):
    """One task's comparable scores: of those in the store, the set with most architectures."""

    best: dict[str, Row]
    """Each architecture's best cell, by its mean over seeds."""
    cells: list[Row]
    controls: dict[str, list[float]]


def _standing(task: Task, rows: list[Row]) -> Standing:
    groups = groupby(filter(task.has, rows), lambda r: (r["protocol"], r["cache"], r["layer"]))

    def fullness(group: list[Row]) -> tuple[bool, int, int]:
        own = [row for row in group if not row["control"]]
        return any(not r["smoke"] for r in own), len({r["arch"] for r in own}), len(own)

    group = max((without_smoke(list(own)) for _, own in groups), key=fullness, default=[])
    cells, controls = [row for row in group if not row["control"]], dict[str, list[float]]()
    ranked = sorted(cells, key=lambda r: r["mean"], reverse=BOARDS[task.suite].lower_is_better)
    best = dict(sorted({r["arch"]: r for r in ranked}.items(), key=lambda e: look(e[0]).order))
    for row in group:
        if row["control"] and row["variant"] in (None, *(r["variant"] for r in best.values())):
            controls.setdefault(row["control"], []).append(row["mean"])
    return Standing(best, cells, controls)


def _panel(figure: Figure, place: tuple[int, int, int], task: Task, standing: Standing) -> None:
    axes, best = figure.add_subplot(*place), list(standing.best.values())
    for y, row in enumerate(best):
        style = look(row["arch"])
        axes.plot((row["low"], row["high"]), (y, y), color=style.colour)
        axes.plot(row["mean"], y, style.marker, color=style.colour)
    for y, values in enumerate(standing.controls.values(), len(best)):
        axes.plot(values, [y] * len(values), "|", color=CONTROL_COLOUR, ms=9, mew=1.3)
    names = [look(arch).label for arch in standing.best] + [f"({c})" for c in standing.controls]
    axes.set_yticks(range(len(names)), names)
    axes.grid(axis="y", color="#EEEEEE")
    axes.locator_params("x", nbins=4)
    axes.set(ylim=(len(names) - 0.5, -0.5), xlabel=task.heading.split(": ")[1], xmargin=0.1)
    about = fill(visible(title(best[0])), 48, max_lines=3, placeholder="…")
    axes.set_title(about, size=7.5, loc="left")


def _draw(rows: list[Row]) -> Iterator[tuple[str, Figure]]:
    filled = {task: s for task in TASKS if (s := _standing(task, rows)).best}
    if filled:
        columns, lines = min(len(filled), 3), -(-len(filled) // 3)
        figure = Figure(figsize=(max(5.5, 3.6 * columns), 2.5 * lines + 0.4))
        for i, pair in enumerate(filled.items(), 1):
            _panel(figure, (lines, columns, i), *pair)
        note = "Each architecture's best cell: mean and range over seeds. Controls are in brackets."
        figure.supxlabel(note, size=8, color=CONTROL_COLOUR)
        mark_smoke(figure, [row for standing in filled.values() for row in standing.best.values()])
        yield "", figure


FIGURE_1C = Plot("figure-1c", SQL, _draw)


def _fill(store: Store, task: Task, arch: str, like: Row, runs: list[Row]) -> str:
    """The command that scores an architecture just as the row `like` was."""
    own = [r for r in runs if (r["arch"], r["cache"]) == (arch, like["cache"])]
    own = [r for r in own if r["layer"] == like["layer"]]
    if not (names := [r["run"] for r in own if like["smoke"] or not r["smoke"]]):
        layer = ["--layer", str(like["layer"])] * bool(like["model"])
        make = ["import", "SOURCE"] if arch == IMPORTED else ["train", arch]
        return shlex.join(["tempbench", *make, "--cache", like["cache"], *layer])
    sql = "SELECT config FROM evaluations WHERE protocol = ? AND run IS NOT NULL LIMIT 1"
    config = json.loads(store.select(sql, like["protocol"])[0]["config"])
    words = ["--judge", like["judge"]] if task.verb == "steer" else []
    for name, value in config.items():
        if value is not None and (name in _INPUTS or f" {name}=" in f" {like['settings']}"):
            text = ",".join(map(str, value)) if isinstance(value, list) else value
            words += ["--set", f"{name}={text}"]
    return shlex.join(["tempbench", task.verb, task.suite, *names, *words])


def _range(values: list[float]) -> str:
    return " to ".join(dict.fromkeys(f"{value:.3f}" for value in (min(values), max(values))))


def overview(store: Store) -> tuple[Table, Table]:
    """The scores, and the gaps in them."""
    rows, runs = store.select(SQL), store.select("FROM runs WHERE status = 'done' ORDER BY run")
    archs = sorted({run["arch"] for run in runs}, key=lambda arch: look(arch).order)
    lines, gaps, chosen = [], list[list[object]](), []
    for task in TASKS:
        best, cells, controls = _standing(task, rows)
        if not best:
            recipe = f"paper-{task.suite}"
            commands = [f"tempbench {task.verb} {task.suite}"]
            commands += [f"tempbench run {recipe}"] * (FOLDER / f"recipes/{recipe}.yaml").is_file()
            gaps.append([task.heading, "all", commands])
            continue
        first, line = next(iter(best.values())), []
        labels, _ = short_labels({cell["variant"] for cell in cells})
        for arch in archs:
            if arch not in best:
                gaps.append(
                    [task.heading, look(arch).label, [_fill(store, task, arch, first, runs)]]
                )
            row, count = best.get(arch), sum(cell["arch"] == arch for cell in cells)
            smoke = " (smoke)" * bool(row and row["smoke"])
            line.append((spread(row) or "–") + smoke + "*" * (count > 1))
            if row and count > 1:
                chosen.append(f"{task.suite}: {labels[row['variant']]}, of {count}")
        floors = "; ".join(f"{name} {_range(values)}" for name, values in controls.items())
        lines.append([task.heading, *line, floors, title(first).split(": ", 1)[1]])
    notes = ["Means over seeds, with their range if there are several."]
    notes += [f"* The best of several configs, which flatters it. {'; '.join(chosen)}."] * bool(
        chosen
    )
    columns = ["task", *(look(arch).label for arch in archs), "controls", "measured on"]
    return (
        Table(columns, lines, "Architectures against tasks", notes),
        Table(["task", "architecture", "command"], gaps, "Gaps"),
    )
