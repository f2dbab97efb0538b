"""The data behind the two pages that scripts draw: a file for each choice in their menu."""

import json
from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

from stages.report.variants import Row, Variants
from store import Store

_EVALUATIONS = """
SELECT eval_id, run, variant, window_size, e.model, e.layer, data, settings, smoke
FROM evaluations e JOIN runs USING (run)
WHERE NOT superseded AND eval_id IN (SELECT key FROM feature_rows)
ORDER BY window_size = 1, run, settings
"""
# A run's preference scores are those last asked for.
_FEATURES = """
WITH preference AS (
    SELECT feature, delta, length_r, explanation AS label
    FROM preference_features
    LEFT JOIN (FROM explanations WHERE latest) USING (eval_id, feature)
    WHERE eval_id = (
        SELECT arg_max(key, asked) FROM work
        WHERE key IN (SELECT eval_id FROM preference_features WHERE run = $2)
    )
)
SELECT to_json({
    'feature': feature, 'rate': round(f.rate, 8), 'span': round(f.span, 3),
    'survival': round(f.survival, 3), 'explanation': explanation, 'safety': safety, 'judge': judge,
    'gap': delta, 'r': length_r, 'label': label, 'sequences': sequences, 'starts': starts,
    'profile': [round(m::DOUBLE, 3) FOR m IN f.profile],
    'activations': [printf('%.3g', a)::DOUBLE FOR a IN activations]
}) AS json
FROM features f
JOIN (SELECT feature, sequences, starts, activations FROM feature_rows WHERE key = $1)
    USING (feature)
LEFT JOIN preference USING (feature)
WHERE eval_id = $1
ORDER BY feature
"""
_TEXTS = "SELECT sequence, tokens FROM feature_texts WHERE key = ?"

_STEERED = """
SELECT study, model, run, list(DISTINCT round_id) AS rounds FROM generations WHERE magnitude != 0
GROUP BY ALL ORDER BY study, model, run NULLS LAST
"""
# A baseline comes from the same model, sampling and prompt; if it can, from the same random draws.
_PAIRS = """
WITH verdicts AS (
    SELECT prompt, text, list([rubric, judge, verdict] ORDER BY rubric, judge) AS verdicts
    FROM (
        SELECT prompt, generation AS text, rubric, judge,
               arg_max(coalesce(answers::VARCHAR, status), (status = 'ok', created_at)) AS verdict
        FROM judge_calls GROUP BY ALL
    )
    GROUP BY ALL
),
made AS (
    SELECT g.*, config, facts -> 'source' AS source, verdicts
    FROM generations g JOIN work ON key = round_id LEFT JOIN verdicts USING (prompt, text)
    WHERE study = $1
)
SELECT s.round, s.feature, s.draw, s.magnitude, s.question_id, s.prompt, s.text, s.verdicts,
       u.text AS plain, u.verdicts AS plain_verdicts,
       (u.round, u.rollout) = (s.round, s.rollout) AS paired
FROM made s
LEFT JOIN (FROM made WHERE magnitude = 0 AND round NOT IN ('uncut', 'cohort', 'traces')) u
    USING (model, source, config, question_id, prompt)
WHERE s.magnitude != 0 AND s.round_id IN (SELECT unnest($2)) AND s.run IS NOT DISTINCT FROM $3
QUALIFY row_number() OVER (
    PARTITION BY s.round_id, s.position
    ORDER BY u.round_id != s.round_id, u.round != s.round, u.rollout != s.rollout, u.round_id
) = 1
ORDER BY s.round, s.feature, s.draw, s.magnitude, s.round_id, s.position
"""


class Choice(NamedTuple):
    """An entry of a page's menu, with the data that the page loads for it."""

    label: str
    json: str

    @property
    def script(self) -> str:
        """A page on disk may load a script, but not fetch a file. JSON parses faster than code."""
        return f"receive(JSON.parse({json.dumps(self.json)}));\n"


def features(store: Store, variants: Variants) -> Iterator[Choice]:
    for evaluation in variants.select(_EVALUATIONS):
        key, style = evaluation["eval_id"], evaluation.pop("dictionary").style
        texts = {row["sequence"]: row["tokens"] for row in store.select(_TEXTS, key)}
        about = json.dumps(evaluation | {"arch": style.label, "colour": style.colour})
        rows = ",".join(row["json"] for row in store.select(_FEATURES, key, evaluation["run"]))
        yield Choice(
            f"{evaluation['run']} {evaluation['settings']}".strip(),
            f'{{"about":{about},"texts":{json.dumps(texts)},"features":[{rows}]}}',
        )


def _setting(row: Row) -> str:
    direction = f"feature {row['feature']}" if row["draw"] is None else f"random {row['draw']}"
    return f"{direction} at {row['magnitude']:+g} ({row['round']})"


def generations(store: Store) -> Iterator[Choice]:
    """Yield each study's steered and unsteered texts. Many recur, so each is written once."""
    for study in store.select(_STEERED):
        rows = store.select(_PAIRS, study["study"], study["rounds"], study["run"])
        texts: dict[str | None, int] = {}
        for row in rows:
            row |= {n: texts.setdefault(row[n], len(texts)) for n in ("prompt", "text", "plain")}
        settings = [{"name": name, "pairs": list(pairs)} for name, pairs in groupby(rows, _setting)]
        label = f"{study['study']}: {study['run'] or 'random directions'} on {study['model']}"
        yield Choice(label, json.dumps({"texts": list(texts), "settings": settings}))
