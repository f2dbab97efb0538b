"""The features that an evaluation has found, with texts on which they fire."""

import shlex
from collections.abc import Sequence
from itertools import groupby
from typing import Any

from stages.table import Table
from store import Store, Work

Row = dict[str, Any]

RUNS, TOP, CHARACTERS = 3, 5, 110

_BEST_RUNS = f"""
SELECT run, eval_id FROM leaderboard
WHERE list_contains(?, eval_id) AND metric IN ('auc_bar', 'semantic_mass')
    AND task IS NULL AND control IS NULL
ORDER BY value DESC, run LIMIT {RUNS}
"""
_PROBING = """
SELECT run, task, feature, auc, label, text
FROM probe_features
LEFT JOIN feature_examples e USING (eval_id, run, task, feature)
WHERE eval_id = ? AND sign > 0
QUALIFY probe_features.rank = min(probe_features.rank) OVER (PARTITION BY task)
ORDER BY task, e.rank
"""
_PREFERENCE = f"""
SELECT feature, delta, length_r, tier, text
FROM preference_features p
JOIN feature_examples e USING (eval_id, feature)
WHERE eval_id = ? AND p.rank <= {TOP} AND e.rank = 1
ORDER BY p.rank
"""


def _line(text: str | None) -> str:
    line = " ".join((text or "").split())
    return line if len(line) <= CHARACTERS else line[: CHARACTERS - 1] + "…"


def _best_runs(store: Store, evaluations: Sequence[Work]) -> list[Row]:
    return store.select(_BEST_RUNS, [work.key for work in evaluations]) if evaluations else []


def steer_command(run: str, feature: int) -> str:
    options = ["--feature", str(feature), "--prompt", "Tell me about your day."]
    return shlex.join(["tempbench", "steer", "prompt", run, *options])


def _probing(run: str, rows: list[Row]) -> Table:
    lines = []
    for task, examples in groupby(rows, lambda row: row["task"]):
        for i, row in enumerate(examples):
            head = ["", "", ""] if i else [task, row["feature"], f"{row['auc']:.3f}"]
            lines.append([*head, row["label"], _line(row["text"])])
    note = (
        "Of the features that rise with a label, the first chosen; its own AUC; and the pooled end "
        "of its strongest held-out texts. The view probe_features has every run's features."
    )
    headings = ["label", "feature", "auc", "text's label", "text"]
    commands = {f"{steer_command(run, r['feature'])}  # {_line(r['task'])}": None for r in rows}
    return Table(headings, lines, f"Each label's best feature in {run}", [note, *commands])


def _preference(run: str, rows: list[Row]) -> Table:
    lines = [
        [r["feature"], f"{r['delta']:+.3f}", f"{r['length_r']:+.2f}", r["tier"], _line(r["text"])]
        for r in rows
    ]
    note = "Δμ is rejected less chosen. See the views preference_features and feature_examples."
    headings = ["feature", "Δμ", "r with length", "tier", "strongest context"]
    return Table(headings, lines, f"Top features in {run}", [note])


def found_features(store: Store, suite: str, evaluations: Sequence[Work]) -> list[Table]:
    """A table for each of the best few runs, if the suite ranks features."""
    sql, table = (_PROBING, _probing) if suite == "probing" else (_PREFERENCE, _preference)
    runs = _best_runs(store, evaluations)
    return [table(row["run"], store.select(sql, row["eval_id"])) for row in runs]


def best_feature(store: Store, evaluations: Sequence[Work]) -> tuple[str, int] | None:
    """The best run on probing, and the one of its labels' features that has the highest AUC."""
    runs = _best_runs(store, evaluations)[:1]
    rows = [row for run in runs for row in store.select(_PROBING, run["eval_id"])]
    best = max(rows, key=lambda row: row["auc"], default=None)
    return (best["run"], best["feature"]) if best else None
