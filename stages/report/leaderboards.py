"""The leaderboards: one table for each set of scores that can be compared."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

from stages import descriptions
from stages.descriptions import UNDESCRIBED
from stages.report.comparisons import DRAWS_SQL, comparison
from stages.report.variants import (
    Row,
    Variants,
    as_words,
    poor_run_notes,
    shared_options,
    variant_names,
)
from stages.report.verdicts import VERDICTS_SQL, verdict_table
from stages.table import Table
from store import Store
from tempbench.evals.description import Column, Description, Metric

COMPARABLE = ("suite", "model", "cache", "layer", "data", "settings", "judge", "protocol")
"""Scores can be compared if they agree in all of these columns."""
_L0 = "SELECT variant, avg(l0) AS l0 FROM runs GROUP BY variant"
_UNREAD = """
SELECT DISTINCT judge FROM judge_replies
WHERE status = 'unread' AND prompt_hash IN (SELECT prompt_hash FROM judge_items WHERE for_study)
"""
_DOUBT = (
    "An earlier release may have misread some of this judge's replies. Repeat the `tempbench "
    "steer` commands that used it before you publish."
)


class Leaderboard(NamedTuple):
    description: Description
    rows: list[Row]
    """Its rows of the view `summary`."""
    tables: list[Table]
    """The ranking, and its verdicts or else any comparison with the TopK SAE."""


def column_of(row: Row) -> Column:
    return Column(row["metric"], row["budget"], row["task"])


def spread(row: Row, metric: Metric = UNDESCRIBED) -> str:
    """Write a row of `summary` as its mean over seeds, with their range if there are several."""
    if row["mean"] is None:
        return "no value"
    form = ".2g" if metric.format == "p-value" else ".3f" if abs(row["mean"]) < 10 else ".1f"
    mean, low, high = (
        f"{round(row[name], 1):g}" if metric.format == "count" else f"{row[name]:{form}}"
        for name in ("mean", "low", "high")
    )
    return mean if row["seeds"] == 1 or low == high else f"{mean} ({low} to {high})"


def measured_on(row: Row) -> str:
    """Name the model, data, settings and judge behind a row of scores."""
    model = row["model"] and f"{row['model']} layer {row['layer']}"
    judge = row["judge"] and f"judged by {row['judge']}"
    return ", ".join(filter(None, [model, row["data"], row["settings"], judge]))


def _ranking(
    description: Description,
    rows: list[Row],
    l0: Mapping[str, float | None],
    headline: Column | None,
) -> Table:
    present, metrics = dict.fromkeys(map(column_of, rows)), description.metrics
    columns = [column for column in description.columns if column in present]
    columns += [c for c in present if c.metric not in metrics and c.task is None]
    columns = sorted(columns or present, key=lambda column: column != headline)
    with_l0 = "l0" not in metrics and any(l0.get(row["variant"]) for row in rows)
    entries: dict[tuple[str | None, str | None], dict[Column, Row]] = {}
    for row in rows:
        if (column := column_of(row)) in columns:
            entries.setdefault((row["variant"], row["control"]), {})[column] = row
    sign = 1 if metrics.get(columns[0].metric, UNDESCRIBED).better == "lower" else -1

    def rank(entry: tuple[str | None, str | None]) -> tuple[bool, bool, float]:
        value = entries[entry].get(columns[0], {}).get("mean")
        return entry[1] is not None, value is None, sign * (value or 0)

    def text(row: Row, seeds: int | None) -> str:
        fewer = f" ({row['seeds']} of {seeds} seeds)" if 0 < row["seeds"] < (seeds or 0) else ""
        return spread(row, metrics.get(row["metric"], UNDESCRIBED)) + fewer

    names, lines = variant_names(rows), []
    for variant, control in sorted(entries, key=rank):
        scores = entries[variant, control]
        smoke = "(smoke)" if any(row["smoke"] for row in scores.values()) else None
        label = [control and f"control: {control}", variant and names[variant], smoke]
        seeds = max(row["seeds"] for row in scores.values()) if variant else None
        shown = [text(scores[column], seeds) if column in scores else "" for column in columns]
        if with_l0:
            own = l0.get(variant) if variant and not control else None
            shown.append("" if own is None else f"{own:.3g}")
        lines.append([" ".join(filter(None, label)), seeds, *shown])
    shared = shared_options(row["dictionary"] for row in rows if row["variant"])
    common = " ".join(as_words(shared, without=["method"]))
    cache = rows[0]["cache"] and f"Cache {rows[0]['cache']}{common and '; all with '}{common}."
    notes = [cache, description.note, *poor_run_notes(rows)]
    if any(row["smoke"] for row in rows):
        notes.append("A smoke run has under 1,000 steps. Do not publish it.")
    headings = ["dictionary", "seeds", *(column.heading for column in columns)]
    headings += ["l0"] if with_l0 else []
    title = f"{description.name}: {measured_on(rows[0])}"
    return Table(headings, lines, title, [note for note in notes if note])


def each_leaderboard(
    variants: Variants, described: Sequence[Description], protocols: Collection[str] | None = None
) -> Iterator[Leaderboard]:
    order = ", ".join([*COMPARABLE, "variant", "control", "metric", "budget"])
    scores, draws = variants.select(f"FROM summary ORDER BY {order}"), variants.select(DRAWS_SQL)
    verdicts = variants.select(VERDICTS_SQL)
    l0 = {row["variant"]: row["l0"] for row in variants.select(_L0)}
    doubted = {row["judge"] for row in variants.select(_UNREAD)}
    place = itemgetter("protocol", "cache", "layer")
    wanted = (row for row in scores if protocols is None or row["protocol"] in protocols)
    for (suite, *_), group in groupby(wanted, itemgetter(*COMPARABLE)):
        rows = list(group)
        description = descriptions.matching(described, suite, {row["metric"] for row in rows})
        if description:  # unless another process has just recorded the suite's first scores
            decided, drawn = (
                [r for r in own if place(r) == place(rows[0])] for own in (verdicts, draws)
            )
            names = variant_names(rows)
            after = verdict_table(decided, names) if decided else comparison(drawn, names)
            headline = Column(decided[0]["metric"], decided[0]["budget"]) if decided else None
            ranking = _ranking(description, rows, l0, headline)
            if rows[0]["judge"] in doubted:
                ranking = replace(ranking, notes=[*ranking.notes, _DOUBT])
            tables = [ranking, after]
            yield Leaderboard(description, rows, [table for table in tables if table])


def leaderboards(store: Store, protocols: Collection[str] | None = None) -> list[Table]:
    """Return every leaderboard, or those of some protocols, each with its comparison after it."""
    found = each_leaderboard(Variants(store), descriptions.load(store), protocols)
    return [table for leaderboard in found for table in leaderboard.tables]
