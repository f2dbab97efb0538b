"""The leaderboards: one table for each set of scores that can be compared."""

from collections.abc import Collection, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from stages.report.comparisons import DRAWS_SQL, comparison
from stages.table import Table
from store import Store

Row = dict[str, Any]


class Column(NamedTuple):
    metric: str
    budget: int | None = None
    task: str | None = None

    @property
    def heading(self) -> str:
        budget = "" if self.budget is None else f"@{self.budget}"
        return self.metric + budget + (f", {self.task}" if self.task else "")


class Board(NamedTuple):
    columns: Sequence[Column]
    """Rows are ranked by the first."""
    lower_is_better: bool = False
    note: str = ""


BOARDS = {
    "core": Board(
        [
            Column(metric)
            for metric in (
                "fvu_inliers",
                "fvu",
                "l0",
                "l0_novel",
                "dead_fraction",
                "ce_recovered",
                "kl",
            )
        ],
        lower_is_better=True,
        note="fvu_inliers leaves out the windows with an outlier token, which can dominate fvu.",
    ),
    "features": Board(
        [
            Column(metric)
            for metric in (
                *("span", "survival", "firing", "silhouette", "cohesion", "temporal_fraction"),
                *("clusters", "noise_fraction", "explained", "unexplained"),
            )
        ],
        note="These describe a dictionary; more is not better. Means are over firing features.",
    ),
    "denoising": Board(
        [Column(metric) for metric in ("r2_global", "r2_local", "r_global", "r_local", "auc")],
        note="`emissions` is the most that one token can tell, and `bayes` the ceiling for the "
        "global metrics. Averaging a per-token code over a window also passes `emissions`.",
    ),
    "coupling": Board(
        [Column("gauc"), Column("eauc")],
        note="`mean` has the data's mean as its only atom. A perfect match scores 0.990.",
    ),
    "probing": Board(
        [
            Column("auc_bar"),
            *(Column("auc", budget) for budget in (1, 5, 20, 160, 640)),
            Column("auc_bar", task="all tasks"),
        ],
        note="Means over tasks. auc_bar spans 5 to 640 features.",
    ),
    "preference": Board(
        [
            Column(metric)
            for metric in (
                *("semantic_mass", "semantic", "mixed", "length_spurious"),
                *("length_chosen", "length_rejected", "length_p"),
            )
        ],
        note="`semantic` means only that a feature's correlation with length is under 0.2.",
    ),
    "backtracking": Board(
        [Column("pr_auc", 8), Column("pr_auc", 1), Column("pr_auc", 32), Column("roc_auc", 8)],
        note="`pooled` takes a per-token code's peak over offsets −13 to −8. `shuffled` reorders "
        "each window.",
    ),
    "misalignment": Board(
        [Column("pr_auc", 16), Column("pr_auc", 1), Column("pr_auc", 32), Column("roc_auc", 16)],
        note="Every code is pooled over the answer, so `pooled` repeats a per-token score. "
        "`shuffled` reorders each window.",
    ),
}
# A steering study shares its suite's name with detection. Its first metric tells the two apart.
STEERED = {
    "delta_gc": Board(
        [
            Column(metric)
            for metric in (
                *("delta_gc", "delta_gc_low", "delta_gc_high", "delta_gc_held_out"),
                *("peak_magnitude", "net_rescue", "keyword_rate", "unscored"),
            )
        ],
        note="delta_gc is a maximum over magnitudes, which noise lifts; delta_gc_held_out is not.",
    ),
    "delta_align": Board(
        [
            Column(metric)
            for metric in (
                *("delta_align", "delta_align_fresh", "coherence_fresh"),
                *("align_at_0", "coherent_cells", "unscored"),
            )
        ],
        note="delta_align is a range over cells, which noise widens; delta_align_fresh is not.",
    ),
}

_COUNTS = (
    *("semantic", "mixed", "length_spurious", "firing", "clusters", "explained", "unexplained"),
    *("unscored", "coherent_cells"),
)
_SCORES = """
SELECT * FROM summary
ORDER BY suite, model, cache, layer, data, settings, judge, protocol, variant, control
"""
COMPARABLE = ("suite", "model", "cache", "layer", "data", "settings", "judge", "protocol")


def short_labels(variants: Collection[str]) -> tuple[dict[str, str], str]:
    """Each variant without the settings that all of them share, and those shared settings."""
    words = {variant: variant.split() for variant in variants}
    first = next(iter(words.values()), [])
    shared = [word for word in first[1:] if all(word in other for other in words.values())]
    labels = {v: " ".join(word for word in own if word not in shared) for v, own in words.items()}
    return labels, " ".join(word for word in shared if not word.startswith(("cache=", "method=")))


def spread(row: Row | None) -> str:
    """A mean over seeds, with their range if there are several."""
    if row is None:
        return ""
    if row["mean"] is None:
        return "no value"
    form = ".2g" if row["metric"] == "length_p" else ".3f" if abs(row["mean"]) < 10 else ".1f"
    mean, low, high = (
        f"{round(row[name], 1):g}" if row["metric"] in _COUNTS else f"{row[name]:{form}}"
        for name in ("mean", "low", "high")
    )
    return mean if row["seeds"] == 1 or low == high else f"{mean} ({low} to {high})"


def title(row: Row) -> str:
    """What a row of `summary` was measured on."""
    model = f"{row['model']} layer {row['layer']}" if row["model"] else None
    judge = row["judge"] and f"judged by {row['judge']}"
    return f"{row['suite']}: " + ", ".join(
        filter(None, [model, row["data"], row["settings"], judge])
    )


def _fewer(row: Row | None, seeds: int | None) -> str:
    short = row and seeds and 0 < row["seeds"] < seeds
    return f" ({row['seeds']} of {seeds} seeds)" if row and short else ""


def _table(board: Board, rows: list[Row]) -> Table:
    entries: dict[tuple[str | None, str | None], dict[Column, Row]] = {}
    for row in rows:
        if (column := Column(row["metric"], row["budget"], row["task"])) in board.columns:
            entries.setdefault((row["variant"], row["control"]), {})[column] = row
    columns = [c for c in board.columns if any(c in cells for cells in entries.values())]
    labels, shared = short_labels({variant for variant, _ in entries if variant})

    def rank(entry: tuple[str | None, str | None]) -> tuple[bool, bool, float]:
        value = entries[entry].get(columns[0], {}).get("mean")
        return (
            entry[1] is not None,
            value is None,
            (value or 0) * (1 if board.lower_is_better else -1),
        )

    lines = []
    for variant, control in sorted(entries, key=rank):
        cells = entries[variant, control]
        smoke = "(smoke)" if any(cell["smoke"] for cell in cells.values()) else None
        label = [control and f"control: {control}", variant and labels[variant], smoke]
        seeds = max(cell["seeds"] for cell in cells.values()) if variant else None
        shown = [spread(cells.get(c)) + _fewer(cells.get(c), seeds) for c in columns]
        lines.append([" ".join(filter(None, label)), seeds, *shown])
    notes = [f"Cache {rows[0]['cache']}" + (f"; all with {shared}." if shared else "."), board.note]
    if any(row["smoke"] for row in rows):
        notes.append("A smoke run has under 1,000 steps. Do not publish it.")
    headings = ["dictionary", "seeds", *(column.heading for column in columns)]
    return Table(headings, lines, title(rows[0]), [note for note in notes if note])


def leaderboards(store: Store, protocols: Collection[str] | None = None) -> list[Table]:
    """Every leaderboard, or those of some protocols, each followed by any comparison with TopK."""
    rows = [r for r in store.select(_SCORES) if protocols is None or r["protocol"] in protocols]
    draws, tables = store.select(DRAWS_SQL), []
    for (suite, *_), group in groupby(rows, key=lambda row: [row[name] for name in COMPARABLE]):
        board = list(group)
        labels, _ = short_labels({row["variant"] for row in board if row["variant"]})
        own = [d for d in draws if all(d[n] == board[0][n] for n in ("protocol", "cache", "layer"))]
        kind = next((STEERED[r["metric"]] for r in board if r["metric"] in STEERED), BOARDS[suite])
        tables += [_table(kind, board), *filter(None, [comparison(own, labels)])]
    return tables
