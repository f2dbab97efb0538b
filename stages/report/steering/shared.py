"""What the figures of both steering studies share, and their headline bars (Figures 4a and 5a)."""

import json
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import groupby
from statistics import fmean
from textwrap import fill
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from stages.report.figures import CONTROL_COLOUR, Plot, Row, captioned, look, without_smoke
from stages.report.leaderboards import short_labels
from stages.table import Table

STUDY = "protocol, cache, model, layer, data, judge, settings"
ARM = "eval_id, run, arch, variant, seed, smoke"


def scores_sql(suite: str, metrics: Sequence[str]) -> str:
    """One row for each run and control, with a column for each metric."""
    columns = ",\n".join(f"    max(value) FILTER (metric = '{m}') AS {m}" for m in metrics)
    return (
        f"SELECT {STUDY}, {ARM}, control,\n{columns}\nFROM leaderboard\n"
        f"WHERE suite = '{suite}' AND eval_id IN (SELECT eval_id FROM steering_curves)\n"
        "GROUP BY ALL\nORDER BY protocol, cache, control NULLS FIRST, variant, seed\n"
    )


def curves_sql(suite: str, metrics: Sequence[str], facts: Sequence[str]) -> str:
    chosen = "".join(f", facts ->> '{name}' AS chosen_{name}" for name in facts)
    return (
        f"SELECT {STUDY}, {ARM}, control,\n"
        f"    feature, magnitude, metric, value, low, high, n{chosen}\n"
        "FROM steering_curves JOIN (SELECT key AS eval_id, facts FROM work) USING (eval_id)\n"
        f"WHERE suite = '{suite}' AND metric IN ({', '.join(map(repr, metrics))})\n"
        "ORDER BY protocol, cache, control NULLS FIRST, variant, seed, feature, magnitude, metric\n"
    )


def fact(row: Row, name: str) -> Any:
    return json.loads(row[f"chosen_{name}"])


def plot(name: str, sql: str, make: Callable[[list[Row]], Figure | Table]) -> Plot:
    """A figure for each study: scores of different data, judges or settings never share one."""

    def draw(rows: list[Row]) -> Iterator[tuple[str, Figure | Table]]:
        groups = groupby(rows, key=lambda row: (row["protocol"], row["cache"]))
        studies = [without_smoke(list(group)) for _, group in groups]
        studies = [study for study in studies if any(not row["control"] for row in study)]
        for study in studies:
            first = study[0]
            about = [f"{first['model']} layer {first['layer']}", first["data"]]
            text = "; ".join([*about, f"judged by {first['judge']}", first["settings"]])
            drawn = captioned(make(study), text, study)
            yield f"{first['cache']} {first['protocol'][:6]}" * (len(studies) > 1), drawn

    return Plot(name, sql, draw)


def colour(row: Row) -> str:
    return CONTROL_COLOUR if row["control"] else look(row["arch"]).colour


def arms(rows: Sequence[Row], by_seed: bool = True) -> dict[str, list[Row]]:
    """The rows of each run or, over seeds, each variant, under a label. Controls come last."""
    variants = {row["variant"] for row in rows if row["variant"]}
    seeds, found = {row["seed"] for row in rows} - {None}, dict[str, list[Row]]()
    for row in sorted(
        rows, key=lambda r: (bool(r["control"]), (r["arch"] and look(r["arch"]).order) or 0)
    ):
        words = ["random direction"] * bool(row["control"])
        if row["arch"]:
            own, _ = short_labels([v for v in variants if v.split()[0] == row["arch"]])
            words += [look(row["arch"]).label, *own[row["variant"]].split()[1:]]
            words += [f"seed {row['seed']}"] * (by_seed and len(seeds) > 1 and row["seed"] in seeds)
        found.setdefault(" ".join(words), []).append(row)
    return found


def panels(count: int, size: tuple[float, float]) -> tuple[Figure, list[Axes]]:
    columns = min(count, 4)
    lines = -(-count // columns)
    figure = Figure(figsize=(max(6, size[0] * columns), size[1] * lines + 1))
    first = figure.add_subplot(lines, columns, 1)
    rest = (figure.add_subplot(lines, columns, i + 1, sharey=first) for i in range(1, count))
    return figure, [first, *rest]


def bar_axes(labels: Sequence[str]) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(max(6, 1.1 * len(labels) + 1), 4.2))
    axes = figure.subplots()
    axes.set_xticks(range(len(labels)), [fill(label, 15) for label in labels], size=8)
    axes.set_xlim(-0.6, len(labels) - 0.4)
    axes.axhline(0, color="black", linewidth=0.8)
    return figure, axes


def bar(axes: Axes, x: float, rows: Sequence[Row], metric: str, width: float, hollow: bool) -> None:
    """The mean over seeds. The whisker spans them or, with one seed, its bootstrap interval."""
    if not (values := [row[metric] for row in rows if row[metric] is not None]):
        axes.annotate(
            "no value", (x, 0), (0, 3), textcoords="offset points", ha="center", rotation=90
        )
        return
    mean, ends = fmean(values), [min(values), max(values)]
    if len(rows) == 1 and rows[0].get(f"{metric}_low") is not None:
        ends = [rows[0][f"{metric}_low"], rows[0][f"{metric}_high"]]
    own = colour(rows[0])
    axes.bar(x, mean, width, color="white" if hollow else own, edgecolor=own, hatch="////" * hollow)
    axes.vlines(x, *ends, color="black", linewidth=0.9)
    text = f"{mean:.2f}" + f"\n{len(values)} of {len(rows)} seeds" * (len(values) < len(rows))
    axes.annotate(text, (x, max(0, *ends)), (0, 2), textcoords="offset points", ha="center", size=7)
    axes.use_sticky_edges = False
    axes.margins(y=0.12)


def _headline(metrics: dict[str, str], label: str, title: str, rows: list[Row]) -> Figure:
    groups = arms(rows, by_seed=False)
    figure, axes = bar_axes(list(groups))
    for x, own in enumerate(groups.values()):
        for side, metric in enumerate(metrics):
            bar(axes, x - 0.2 + 0.4 * side, own, metric, 0.36, hollow=bool(side))
    first, second = metrics.values()
    marks = [
        Patch(color="#999999", label=first),
        Patch(facecolor="white", edgecolor="#999999", hatch="////", label=second),
    ]
    note = "Whiskers span the seeds or, for one seed, a 95% bootstrap interval over questions"
    axes.legend(
        handles=marks, loc="upper center", bbox_to_anchor=(0.5, -0.16), ncols=2, title=note
    ).get_title().set_fontsize(7)
    axes.set(ylabel=label, title=title)
    return figure


def _bars(name: str, suite: str, metrics: dict[str, str], label: str, title: str) -> Plot:
    columns = [metric + end for metric in metrics for end in ("", "_low", "_high")]
    return plot(name, scores_sql(suite, columns), partial(_headline, metrics, label, title))


FIGURE_4A = _bars(
    "figure-4a",
    "backtracking",
    {"delta_gc": "at the peak, as in the paper", "delta_gc_held_out": "on held-out questions"},
    "Δgc: added events per question",
    "Inducing backtracking",
)
FIGURE_5A = _bars(
    "figure-5a",
    "misalignment",
    {"delta_align": "as in the paper", "delta_align_fresh": "extremes measured afresh"},
    "Δalign above the coherence floor",
    "Steering misalignment",
)
