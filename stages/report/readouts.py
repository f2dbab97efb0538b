"""Figures 3, 4b, 5b, 6, 7 and 10 and Table 2 of the paper: one of each for every leaderboard."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import groupby
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from stages.report.figures import (
    CONTROL_COLOUR,
    Plot,
    Row,
    captioned,
    drawable,
    look,
    without_smoke,
)
from stages.report.leaderboards import COMPARABLE, short_labels, spread, title
from stages.table import Table

TIERS = {"semantic": "#009E73", "mixed": "#BBBBBB", "length_spurious": "#D55E00"}
LINES = {"raw": "--", "prior": ":"}
DASHES = ("-", "-.", (0, (5, 1)), (0, (3, 1, 1, 1, 1, 1)))
MOST_TASKS = 60


class Entry(NamedTuple):
    """A variant, a variant's control, or a control that needs no dictionary."""

    label: str
    colour: str
    arch: str | None
    control: str | None
    rows: list[Row]

    def where(self, metric: str) -> list[Row]:
        return [row for row in self.rows if row["metric"] == metric]


def variant_labels(rows: Sequence[Row]) -> dict[str, str]:
    """An architecture's name, with whatever settings tell its variants apart."""
    labels: dict[str, str] = {}
    for arch in {row["arch"] for row in rows if row["arch"]}:
        own, _ = short_labels({row["variant"] for row in rows if row["arch"] == arch})
        labels |= {v: look(arch).label + text.removeprefix(arch) for v, text in own.items()}
    return labels


def _entries(rows: list[Row]) -> list[Entry]:
    labels, entries = variant_labels(rows), []
    for (variant, control), group in groupby(rows, lambda row: (row["variant"], row["control"])):
        own = list(group)
        arch, label = own[0]["arch"], ", ".join(filter(None, [labels.get(variant), control]))
        colour = look(arch).colour if arch else CONTROL_COLOUR
        entries.append(Entry(label, colour, arch, control, own))
    return sorted(entries, key=lambda e: (not e.arch, e.arch and look(e.arch).order))


def _bars(axes: Axes, entries: list[Entry], metric: str, label: str, base: float = 0) -> None:
    """A bar for each dictionary, a mark for its own control, and a line for each other control."""
    places: dict[str, int] = {}
    for e in entries:
        for row in e.where(metric):
            mean = row["mean"]
            if not e.arch:
                style = LINES[row["control"]]
                axes.axvline(mean, color=e.colour, ls=style, lw=1, label=f"{e.label}: {mean:.3f}")
                continue
            y = places.setdefault(row["variant"], len(places))
            if e.control:
                marker = "s" if e.control == "pooled" else "o"
                axes.plot(mean, y, marker, mfc="white", mec="black", ms=5, label=e.control)
            else:
                whisker = [[max(0, mean - row["low"])], [max(0, row["high"] - mean)]]
                axes.barh(y, mean - base, 0.7, base, xerr=whisker, color=e.colour)
                axes.text(1.01, y, f"{mean:.3f}", va="center", transform=axes.get_yaxis_transform())
    labels = variant_labels([row for e in entries for row in e.rows])
    axes.set_yticks(list(places.values()), [labels[variant] for variant in places])
    axes.set(xlabel=label, ylim=(len(places) - 0.4, -0.6))
    _legend(axes)


def _legend(axes: Axes) -> None:
    handles, labels = axes.get_legend_handles_labels()
    unique = dict(zip(labels, handles, strict=True))
    axes.legend(unique.values(), unique, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3)


def _curves(axes: Axes, entries: list[Entry]) -> None:
    seen: list[str] = []
    for e in entries:
        x, mean, low, high = (
            [r[n] for r in e.where("auc")] for n in ("budget", "mean", "low", "high")
        )
        if not e.arch:
            axes.plot(x, mean, "--", color=e.colour, label=e.label)
        elif e.control:
            axes.plot(x, mean, ":", color=e.colour, lw=0.9)
        else:
            style, marker = DASHES[seen.count(e.arch) % len(DASHES)], look(e.arch).marker
            axes.plot(x, mean, ls=style, marker=marker, ms=4, color=e.colour, label=e.label)
            axes.fill_between(x, low, high, color=e.colour, alpha=0.2, lw=0)
            seen.append(e.arch)
    axes.plot([], [], ":", color=CONTROL_COLOUR, lw=0.9, label="untrained")
    axes.set_xscale("log", base=2)
    axes.set_xticks(x, map(str, x))
    axes.set(xlabel="probe features", ylabel="mean ROC-AUC")
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1))


def _blank(entries: list[Entry], width: float) -> Figure:
    return Figure(figsize=(width, max(3.6, 2 + 0.3 * sum(not e.control for e in entries))))


def _figure_3(entries: list[Entry]) -> Figure:
    """As in the paper, TFA is left out of the curves, for scale."""
    bars, curves = (figure := _blank(entries, 11)).subplots(1, 2)
    _bars(bars, entries, "auc_bar", "mean ROC-AUC over 5 to 640 features (equation 1)", base=0.5)
    _curves(curves, [e for e in entries if e.arch not in ("tfa", "tfa-pos")])
    return figure


def _figure_6(entries: list[Entry]) -> Figure:
    entries = [e for e in entries if not (e.arch and e.control)]
    entries.sort(key=lambda e: (not e.arch, -np.mean([row["mean"] for row in e.rows])))
    tasks = sorted({row["task"] for row in entries[0].rows})
    cut = f" (the first {MOST_TASKS} of {len(tasks)} tasks)" if len(tasks) > MOST_TASKS else ""
    tasks, cells = tasks[:MOST_TASKS], [{r["task"]: r["mean"] for r in e.rows} for e in entries]
    values = np.array([[own.get(task, np.nan) for task in tasks] for own in cells])
    figure = Figure(figsize=(4.5 + 0.34 * len(tasks), 2 + 0.28 * len(entries)))
    axes = figure.subplots()
    axes.imshow(values, cmap="Blues", vmin=0.5, vmax=1, aspect="auto")
    for (y, x), value in np.ndenumerate(values):
        colour, text = "white" if value > 0.8 else "black", f"{value:.2f}".removeprefix("0")
        axes.text(x, y, text, ha="center", va="center", size=7, color=colour)
    ticks = [drawable(task, 40) for task in tasks]
    axes.set_xticks(range(len(tasks)), ticks, rotation=45, ha="right", rotation_mode="anchor")
    axes.set_yticks(range(len(entries)), [e.label for e in entries])
    axes.set_title(f"ROC-AUC at 160 features{cut}")
    return figure


def _figure_7(entries: list[Entry]) -> Figure:
    _curves((figure := _blank(entries, 7)).subplots(), entries)
    return figure


def _detection(entries: list[Entry]) -> Figure:
    label = f"PR-AUC at S = {entries[0].rows[0]['budget']}"
    _bars((figure := _blank(entries, 6)).subplots(), entries, "pr_auc", label)
    return figure


def _table_2(entries: list[Entry]) -> Table:
    cells = [{(r["metric"], r["budget"]): spread(r) for r in e.rows} for e in entries]
    columns = sorted({column for own in cells for column in own})
    names = [f"{metric.upper().replace('_', '-')}, S = {budget}" for metric, budget in columns]
    lines = [[e.label, *map(own.get, columns)] for e, own in zip(entries, cells, strict=True)]
    return Table(["dictionary or control", *names], lines, "Table 2: detection with S features")


def _figure_10(entries: list[Entry]) -> Figure:
    tiers, mass = (figure := _blank(entries, 10)).subplots(1, 2)
    trained = [e for e in entries if not e.control and e.where("semantic_mass")]
    left = np.zeros(len(trained))
    for tier, colour in TIERS.items():
        counts = [e.where(tier)[0]["mean"] for e in trained]
        bars = tiers.barh(range(len(trained)), counts, 0.7, left, color=colour, label=tier)
        tiers.bar_label(bars, [f"{n:.3g}" if n else "" for n in counts], label_type="center")
        left += counts
    tiers.set_yticks(range(len(trained)), [e.label for e in trained])
    tiers.set(xlabel="top features by |Δμ|", ylim=(len(trained) - 0.4, -0.6))
    tiers.locator_params("x", integer=True)
    _legend(tiers)
    _bars(mass, entries, "semantic_mass", "semantic share of |Δμ|")
    return figure


_Maker = Callable[[list[Entry]], Figure | Table]


def _draw(make: _Maker, rows: list[Row]) -> Iterator[tuple[str, Figure | Table]]:
    boards = [
        without_smoke(list(g)) for _, g in groupby(rows, lambda r: [r[n] for n in COMPARABLE])
    ]
    boards = [board for board in boards if any(row["arch"] for row in board)]
    for board in boards:
        seeds = " or ".join(map(str, sorted({row["seeds"] for row in board if row["arch"]})))
        over = "One seed" if seeds == "1" else f"Means over {seeds} seeds, with their range"
        made = captioned(make(_entries(board)), f"{title(board[0])}. {over}.", board)
        partial_panel = board[0]["data"].startswith("PARTIAL")
        yield board[0]["data"] if len(boards) > 1 or partial_panel else "", made


def _plot(name: str, make: _Maker, suite: str, condition: str) -> Plot:
    board = ", ".join(COMPARABLE)
    sql = f"""\
SELECT {board},
       arch, variant, smoke, control, task, metric, budget, mean, low, high, seeds
FROM summary
WHERE suite = '{suite}' AND mean IS NOT NULL AND {condition}
ORDER BY {board},
         variant, control NULLS FIRST, task, metric, budget
"""
    return Plot(name, sql, partial(_draw, make))


_MEANS = "task IS NULL AND coalesce(budget, 5) >= 5"
PLOTS = [
    _plot("figure-3", _figure_3, "probing", _MEANS),
    _plot("figure-4b", _detection, "backtracking", "metric = 'pr_auc' AND budget = 8"),
    _plot("figure-5b", _detection, "misalignment", "metric = 'pr_auc' AND budget = 16"),
    _plot("figure-6", _figure_6, "probing", "task != 'all tasks' AND budget = 160"),
    _plot("figure-7", _figure_7, "probing", _MEANS),
    _plot("figure-10", _figure_10, "preference", "task IS NULL"),
    _plot("table-2", _table_2, "backtracking", "metric IN ('pr_auc', 'roc_auc')"),
]
