"""Tables of features: those that an evaluation has found, and all that is known of one."""

import shlex
from collections.abc import Sequence
from itertools import groupby

from stages.report.variants import Row
from stages.table import Listing, Table, table_of, visible
from store import Store
from tempbench.errors import require

RUNS, TOP, CHARACTERS = 3, 5, 110

TABLE_1 = Listing(
    "table-1",
    "Table 1: the features that most separate rejected from chosen responses (model-labelled)",
    """\
SELECT run, data, rank, feature, length_r, delta AS rejected_minus_chosen,
       explanation AS label, judge
FROM preference_features
LEFT JOIN (SELECT * EXCLUDE (run) FROM explanations WHERE latest) USING (eval_id, feature)
WHERE rank <= 5
ORDER BY data, settings, run, eval_id, rank
""",
)
_BEST_RUNS = f"""
SELECT run, eval_id FROM leaderboard
WHERE list_contains(?::VARCHAR[], eval_id) AND metric IN ('auc_bar', 'semantic_mass')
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
_STATISTICS = """
SELECT eval_id, max(feature) AS last FROM features JOIN work ON key = eval_id
WHERE facts ->> 'run' = ? GROUP BY eval_id, asked ORDER BY asked DESC LIMIT 1
"""
_ONE = "WHERE eval_id = ? AND feature = ?"
_OF_RUN = "WHERE eval_id IN (SELECT eval_id FROM evaluations WHERE run_id = ?) AND feature = ?"
_SUMMARY = f"SELECT rate, span, survival, explanation, safety, judge FROM features {_ONE}"
_PROFILE = f"""
SELECT generate_subscripts(profile, 1) - 1 AS slot, round(unnest(profile)::DOUBLE, 3) AS share
FROM features {_ONE} ORDER BY slot
"""
_WINDOWS = f"""
SELECT rank, round(activation::DOUBLE, 3) AS activation,
       concat(before, '⟦', focus, '⟧', after) AS text
FROM feature_windows {_ONE} ORDER BY rank
"""
_LABELS = f"""
SELECT task AS label, sign, rank, auc, data FROM probe_features {_OF_RUN} ORDER BY auc DESC, task
"""
_GAPS = f"""
SELECT rank, delta AS "Δμ", length_r AS "r with length", tier, data
FROM preference_features {_OF_RUN} ORDER BY data, rank
"""
_NOTES = {
    _SUMMARY: "rate is the share of windows that it fires in, span the positions that it "
    "effectively writes to, and survival the share of its activation left after a shuffle. "
    "`tempbench judge explain` writes explanations.",
    _PROFILE: "The share of its squared norm in each slot, from the earliest position or layer.",
    _WINDOWS: "The window is between ⟦ and ⟧.",
    _LABELS: "With sign 1 it rises with the label. auc is its own, on held-out rows.",
    _GAPS: "Δμ is its mean on rejected responses less that on chosen ones.",
}


def _line(text: str | None) -> str:
    line = " ".join((text or "").split())
    return line if len(line) <= CHARACTERS else line[: CHARACTERS - 1] + "…"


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


def found_features(store: Store, suite: str, eval_ids: Sequence[str]) -> list[Table]:
    """Tabulate the top features of the best few of these evaluations, if the suite ranks any."""
    sql, table = (_PROBING, _probing) if suite == "probing" else (_PREFERENCE, _preference)
    runs = store.select(_BEST_RUNS, list(eval_ids)) if eval_ids else []
    return [table(row["run"], store.select(sql, row["eval_id"])) for row in runs]


def preference_labels(store: Store) -> list[Table]:
    """Table 1, if `eval preference` has ranked any features."""
    rows = store.select(TABLE_1.sql)
    return [table_of(rows, TABLE_1.title)] if rows else []


def best_feature(store: Store, eval_ids: Sequence[str]) -> tuple[str, int] | None:
    """Name the best of these runs on probing, and its label feature with the highest AUC."""
    runs = store.select(_BEST_RUNS, list(eval_ids)) if eval_ids else []
    rows = store.select(_PROBING, runs[0]["eval_id"]) if runs else []
    best = max(rows, key=lambda row: row["auc"], default=None)
    return (best["run"], best["feature"]) if best else None


def describe_feature(store: Store, run_key: str, feature: int) -> list[Table]:
    """Tabulate a feature's statistics, decoder profile, top windows, labels and preference rank.

    A table with no rows has a note that names the command which would fill it.
    """
    [run] = store.select("SELECT name FROM work WHERE key = ?", run_key)
    name = run["name"]
    require(feature >= 0, f"Features are numbered from 0, so {name} has no feature {feature}.")
    eval_id = None
    for row in store.select(_STATISTICS, run_key):
        eval_id = row["eval_id"]
        require(feature <= row["last"], f"{name} has features 0 to {row['last']}, not {feature}.")

    features, probing, preference = (
        f"`{shlex.join(['tempbench', 'eval', suite, name])}`"
        for suite in ("features", "probing", "preference")
    )
    collect = f"Not collected yet; {features} does that."
    no_profile = "This dictionary has no decoder." if eval_id else collect
    no_windows = f"It fired on none of the text that {features} read." if eval_id else collect
    no_labels = f"No probe has chosen it; {probing} with --data tries your own labels."
    no_rank = f"It is not among the top features of {preference}, or that has not run."

    def table(title: str, sql: str, key: str | None, if_empty: str) -> Table:
        rows = store.select(sql, key, feature)
        shown = [row | {"text": visible(row["text"])} if "text" in row else row for row in rows]
        return table_of(shown, title, _NOTES[sql] if rows else if_empty)

    return [
        table(f"Feature {feature} of {name}", _SUMMARY, eval_id, collect),
        table("Decoder profile", _PROFILE, eval_id, no_profile),
        table("Top windows", _WINDOWS, eval_id, no_windows),
        table("Labels that it predicts", _LABELS, run_key, no_labels),
        table("Preference", _GAPS, run_key, no_rank),
    ]
