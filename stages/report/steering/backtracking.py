"""Appendix F of the paper: Figures 11, 12, 14 and 15, and Tables 3 and 4."""

from functools import partial
from textwrap import fill, wrap

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from stages.report.figures import Row
from stages.report.steering.shared import (
    arms,
    bar,
    bar_axes,
    colour,
    curves_sql,
    fact,
    panels,
    plot,
    scores_sql,
)
from stages.table import Table

_CELLS = {
    "coherent_backtracking": ("coh + bt", "#009E73"),
    "coherent_other": ("coh + no bt", "#56B4E9"),
    "incoherent_backtracking": ("inc + bt", "#E69F00"),
    "incoherent_other": ("inc + no bt", "#D55E00"),
    "missing": ("missing", "#BBBBBB"),
}
_TABLE_3 = {
    "peak_magnitude": "m*",
    "rescues": "rescues",
    "regressions": "regressions",
    "net_rescue": "net",
    "rescues_uncut": "rescues at m*, uncut",
    "regressions_uncut": "regressions at m*, uncut",
    "rescues_uncut_at_0": "rescues at 0, uncut",
    "regressions_uncut_at_0": "regressions at 0, uncut",
}
_TABLE_4 = {"peak_magnitude": "m*"} | {name: label for name, (label, _) in _CELLS.items()}
EXAMPLE_LINES = 30


def _curves(rows: list[Row]) -> Figure:
    """A panel for each run: a feature's sign is arbitrary, so seeds cannot be averaged."""
    runs = arms([row for row in rows if not row["control"]])
    figure, all_axes = panels(len(runs), (3.2, 2.6))
    for axes, (label, own) in zip(all_axes, runs.items(), strict=True):
        controls = [row for row in rows if row["control"]]
        matched = [row for row in controls if row["run"] == own[0]["run"]]
        control = matched or [row for row in controls if row["run"] is None]
        for curve, name in ((control, "random direction"), (own, f"feature {own[0]['feature']}")):
            if curve:
                m, mean, low, high = np.array(
                    [[r[k] for k in ("magnitude", "value", "low", "high")] for r in curve], float
                ).T
                axes.fill_between(m, low, high, color=colour(curve[0]), alpha=0.15, linewidth=0)
                style = "--" if curve is control else ".-"
                axes.plot(m, mean, style, color=colour(curve[0]), label=name)
        axes.axvline(fact(own[0], "peak_magnitude"), color=colour(own[0]), ls=":", label="m*")
        axes.set(title=fill(label, 36), xlabel="magnitude m", ylabel="Δgc, with 95% interval")
        axes.legend()
    return figure


def _excerpt(text: str, width: int) -> str:
    printable = "".join(c if c.isprintable() or c == "\n" else " " for c in text)
    lines = [part for line in printable.splitlines() for part in wrap(line, width)]
    half = EXAMPLE_LINES // 2
    return "\n".join(lines if len(lines) <= 2 * half else [*lines[:half], "[…]", *lines[-half:]])


def _example(rows: list[Row]) -> Figure:
    """The best case of the run with the highest Δgc."""
    runs = arms([row for row in rows if not row["control"]])
    peaks = {
        label: next(r for r in own if r["magnitude"] == fact(r, "peak_magnitude"))
        for label, own in runs.items()
    }
    label, row = max(peaks.items(), key=lambda pair: pair[1]["value"])
    example = fact(row, "example")
    texts = {side: _excerpt(example[side]["text"], 66) for side in ("unsteered", "steered")}
    problem = _excerpt(f"{example['question_id']}: {example['problem'][:600]}", 140)
    heights = [problem.count("\n") + 2, max(text.count("\n") for text in texts.values()) + 2]
    figure = Figure(figsize=(9, 1.5 + 0.14 * sum(heights)))
    grid = figure.subplot_mosaic([["problem"] * 2, [*texts]], height_ratios=heights)
    titles = {"problem": "A chosen best case, not a typical one"}
    for side, name in zip(
        texts, ("Unsteered", f"{label} at m = {row['magnitude']:g}"), strict=True
    ):
        answer = "right" if example[side]["correct"] else "wrong or no"
        titles[side] = f"{name}\n{example[side]['count']:g} backtracking events, {answer} answer"
    for side, text in (texts | {"problem": problem}).items():
        grid[side].axis("off")
        grid[side].set_title(titles[side], loc="left")
        grid[side].text(0, 1, text, va="top", family="monospace", size=7).set_in_layout(False)
    return figure


def _rescues(rows: list[Row]) -> Figure:
    groups = arms(rows, by_seed=False)
    figure, axes = bar_axes(list(groups))
    for x, own in enumerate(groups.values()):
        bar(axes, x, own, "net_rescue", 0.6, hollow=False)
    axes.set_title("Net rescues at m*, against m = 0; whiskers span the seeds")
    axes.set_ylabel("rescues − regressions")
    return figure


def _contingency(rows: list[Row]) -> Figure:
    runs = {f"{label} m*={r['peak_magnitude']:g}": r for label, [r] in arms(rows).items()}
    counts = np.array([[row[name] for name in _CELLS] for row in runs.values()])
    counts = np.vstack([counts, [rows[0][f"{name}_at_0"] for name in _CELLS]])
    figure, axes = bar_axes([*runs, "unsteered"])
    bottoms = counts.cumsum(1) - counts
    for (label, own), heights, bottom in zip(_CELLS.values(), counts.T, bottoms.T, strict=True):
        bars = axes.bar(range(len(counts)), heights, 0.6, bottom, color=own, label=label)
        axes.bar_label(bars, [f"{h:g}" if h else "" for h in heights], label_type="center", size=8)
    axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), reverse=True)
    axes.yaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set(ylabel="questions", title="Coherence (coh, inc) and backtracking (bt) at m*")
    return figure


def _table(columns: dict[str, str], title: str, rows: list[Row]) -> Table:
    lines = [[label, *(row[name] for name in columns)] for label, [row] in arms(rows).items()]
    return Table(["dictionary or control", *columns.values()], lines, title)


_SCORES = partial(scores_sql, "backtracking")
_CURVES = partial(curves_sql, "backtracking", ["delta_gc"])
_AT_0 = [f"{name}_at_0" for name in _CELLS]
_RESCUES = "Table 3: answers changed at m*, against m = 0 and against the uncut trace"
_KINDS = "Table 4: questions that are coherent (coh) or not (inc), and backtrack (bt), at m*"
PLOTS = [
    plot("figure-11", _CURVES(["peak_magnitude"]), _curves),
    plot("figure-12", _CURVES(["peak_magnitude", "example"]), _example),
    plot("figure-14", _SCORES(["net_rescue"]), _rescues),
    plot("figure-15", _SCORES([*_TABLE_4, *_AT_0]), _contingency),
    plot("table-3", _SCORES([*_TABLE_3]), partial(_table, _TABLE_3, _RESCUES)),
    plot("table-4", _SCORES([*_TABLE_4]), partial(_table, _TABLE_4, _KINDS)),
]
