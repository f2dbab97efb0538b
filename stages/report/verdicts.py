"""Verdicts as tables and sentences."""

import re
from collections.abc import Mapping, Sequence
from itertools import groupby
from operator import itemgetter

import numpy as np

from stages.report.variants import Row, Variants, variant_names
from stages.table import Table
from store import Store
from tempbench.evals.description import Column
from tempbench.metrics.verdict import ENOUGH_SEEDS, MARGIN, Comparison, difference

VERDICTS_SQL = """
FROM verdicts
ORDER BY suite, protocol, cache, layer, task NULLS FIRST, difference DESC NULLS LAST, variant
"""
_SCREENS = """
SELECT h.*, draws FROM headline_scores h
JOIN comparisons c
    ON c.key = eval_id AND c.task IS NOT DISTINCT FROM h.task AND c.control = h.control
WHERE h.run IS NULL AND h.value IS NOT NULL AND suite = 'tokens'
    AND h.task IS NOT NULL AND list_contains(?::VARCHAR[], eval_id)
ORDER BY protocol, eval_id, h.task, h.control
"""
_SCORED = """
SELECT DISTINCT protocol, cache, layer FROM evaluations
WHERE run_id IS NOT NULL AND list_contains(?::VARCHAR[], eval_id)
"""
MOST_SENTENCES, MOST_TASK_ROWS = 8, 60
"""For one leaderboard. The view `verdicts` has the rest."""
NOTES = (
    "The rival is the per-token run of the same cache and d_sae that did best on the validation "
    f"split: alone, pooled or concatenated. A difference under {MARGIN} counts as none.",
    "Only the mean over tasks is a headline: among many tasks, one or two win by chance.",
)


def _interval(row: Row) -> str:
    return "" if row["low"] is None else f"{row['low']:+.3f} to {row['high']:+.3f}"


def _heading(row: Row) -> str:
    return Column(row["metric"], row["budget"]).heading


def verdict_table(rows: Sequence[Row], names: Mapping[str, str]) -> Table:
    """One leaderboard's rows of VERDICTS_SQL: the means over tasks first, then single tasks."""
    means = [row for row in rows if row["task"] is None]
    tasks = [row for row in rows if row["task"] is not None] if len(rows) > 2 * len(means) else []
    lines = [
        [
            names[row["variant"]],
            row["task"] or ("mean over tasks" if tasks else ""),
            row["answer"],
            "" if row["difference"] is None else f"{row['difference']:+.3f}",
            _interval(row),
            row["against"],
            row["seeds"],
            {True: "lowers it", False: "no clear effect", None: ""}[row["order_matters"]],
        ]
        for row in [*means, *tasks[:MOST_TASK_ROWS]]
    ]
    columns = [
        "dictionary",
        "task",
        "verdict",
        "difference",
        "95% interval",
        "rival",
        "seeds",
        "shuffling",
    ]
    notes = [*NOTES] if tasks else [NOTES[0]]
    if len(tasks) > MOST_TASK_ROWS:
        notes.append(f"The view verdicts has {len(tasks) - MOST_TASK_ROWS:,} more rows.")
    return Table(columns, lines, f"Does the window help? By {_heading(rows[0])}", notes)


def sentence(row: Row, name: str, with_cache: bool = False) -> str:
    """A verdict with its difference, its interval and its rival, and any advice after it."""
    details = [
        text for text in (row["data"], row["settings"]) if text not in ("", None, row["suite"])
    ]
    if with_cache:
        details.append(f"layer {row['layer']} of the cache {row['cache']}")
    where = f"{row['suite']} ({', '.join(details)})" if details else row["suite"]
    if row["against"] is None:
        return f"Undecided on {where}: {name} has no rival. {row['advice']}"
    side = "above" if row["difference"] >= 0 else "below"
    parts = [f"95% interval {_interval(row)}" if row["low"] is not None else "no interval"]
    parts.append(
        f"{row['seeds']} seeds"
        if row["seeds"] >= ENOUGH_SEEDS
        else f"only {row['seeds']} of the {ENOUGH_SEEDS} seeds advised"
    )
    if row["order_matters"] is not None:
        parts.append(
            f"shuffling {'lowers' if row['order_matters'] else 'does not clearly lower'} it"
        )
    if row["smoke"]:
        parts.append("a smoke run")
    return (
        f"{row['answer'].capitalize()} on {where}: {name} is {abs(row['difference']):.3f} {side} "
        f"its best rival, {row['against']}, in {_heading(row)} ({'; '.join(parts)}). "
        f"{row['advice'] or ''}"
    ).strip()


def _screen(rows: Sequence[Row]) -> str:
    """Whether a linear probe on raw activations gains from context, for one task."""
    scores = {
        row["control"]: Comparison(*(row[name] for name in Comparison._fields))._replace(
            draws=np.array(row["draws"], float)
        )
        for row in rows
    }
    several = [own for control, own in scores.items() if control.startswith("raw_")]
    best, raw, prior = (
        max(several, key=lambda own: own.validation or 0),
        scores["raw"],
        scores["prior"],
    )
    gain = difference([best], [raw])
    if all(not difference([own], [prior]).low > 0 for own in (best, raw)):
        answer = "no signal"
    else:
        answer = (
            "context helps"
            if gain.low > MARGIN
            else "one token is enough"
            if gain.high < MARGIN
            else "undecided"
        )
    offset = re.findall(r"\boffset=\d+", rows[0]["settings"] or "")
    label = ", ".join([rows[0]["task"], *offset])
    return (
        f"{label}: {answer}. {_heading(rows[0])} is {raw.value:.3f} from one token and "
        f"{best.value:.3f} from {best.control} ({best.choice}), a difference of {gain.mean:+.3f} "
        f"(95% interval {gain.low:+.3f} to {gain.high:+.3f}); the prior is {prior.value:.3f}."
    )


def conclusions(store: Store, keys: Sequence[str]) -> list[str]:
    """The sentences for the evaluations with these keys. Controls without runs are a screen."""
    place, title = itemgetter("protocol", "cache", "layer"), itemgetter("suite", "data", "settings")
    scored = set(map(place, store.select(_SCORED, keys)))
    every = Variants(store).select(VERDICTS_SQL)
    rows = [row for row in every if row["task"] is None and place(row) in scored]
    found = []
    for here, group in groupby(rows, place):
        means = list(group)
        names = variant_names(means)
        alike = any(title(row) == title(means[0]) and place(row) != here for row in rows)
        found += [sentence(row, names[row["variant"]], alike) for row in means[:MOST_SENTENCES]]
        if len(means) > MOST_SENTENCES:
            found.append(f"The view verdicts has {len(means) - MOST_SENTENCES:,} more.")
    screens = [row for row in store.select(_SCREENS, keys) if place(row) not in scored]
    if screens:
        found += [_screen(list(own)) for _, own in groupby(screens, itemgetter("eval_id", "task"))]
        found.append(
            "This screens raw activations with a linear probe, which misses patterns that only a "
            "nonlinear code of several tokens can read, such as those of `tempbench cache tones`."
        )
    return found
