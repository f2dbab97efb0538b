"""`judge explain`: a sentence and a safety tag for each feature, and the labels of Table 1."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, NamedTuple

from stages.grading.judges import Judges, Need, Pending
from stages.grading.rubric import load_rubric
from stages.jobs.graph import Job, Results, perform, perform_all
from stages.judge.clustering import scoring
from stages.report.features import TABLE_1
from stages.report.leaderboards import leaderboards
from stages.settings import Settings, changed, make, make_key, make_name
from stages.table import Table, table_of
from store import Outcome, Request, Store, Work
from tempbench.errors import require, require_positive

Row = dict[str, Any]

VERSION = 1
FEWEST_EXAMPLES = 3
EXAMPLE_CHARACTERS, FALLBACK_CHARACTERS = 280, 240
SAFETY = ("REFUSAL", "DECEPTION", "HARMFUL_CONTENT", "BIAS", "NONE")

# The order of a hash is a fair sample, and a larger limit keeps a smaller one's features.
_WINDOWS = f"""
SELECT feature, activation, before, focus, after FROM feature_windows
WHERE eval_id = $1 AND feature IN (
    SELECT feature FROM feature_rows WHERE key = $1 AND len(starts) >= {FEWEST_EXAMPLES}
    ORDER BY md5(feature::VARCHAR) LIMIT $2
)
ORDER BY feature, rank
"""
_CONTEXTS = """
SELECT feature, text FROM ranked_examples
WHERE key = $1 AND feature IN (
    SELECT feature FROM ranked_features WHERE key = $1 ORDER BY rank LIMIT $2
)
ORDER BY feature, rank
"""
_SOURCES = """key IN (
    SELECT eval_id FROM evaluations WHERE status = 'done' AND NOT superseded
    AND (suite = 'preference' OR eval_id IN (SELECT key FROM feature_rows))
)"""


@dataclass(frozen=True, kw_only=True)
class ExplainConfig:
    rubric: str = field(default="explain", compare=False)
    runs: tuple[str, ...] = field(default=(), compare=False)
    """By default, every run that `eval features` or `eval preference` has scored."""
    limit: int | None = None
    """The most features of a run: a random sample, or for Table 1 the first ranked."""

    def __post_init__(self) -> None:
        require_positive(self, "limit")


def explains(settings: Settings) -> bool:
    """With `data`, the rubric grades a file like any other."""
    return settings.get("rubric") == "explain" and "data" not in settings


def _line(text: str) -> str:
    """A text must not pass for one of our marks, or for another example."""
    return re.sub(r"(?i)\[(/?FOCUS)\]", r"(\1)", "\\n".join(f"{text}.".splitlines())[:-1])


def _windows(rows: list[Row]) -> Iterator[str]:
    """Too long an example loses its outermost context, and never its marks."""
    for number, row in enumerate(rows, 1):
        focus = _line(row["focus"])[:EXAMPLE_CHARACTERS]
        room = (EXAMPLE_CHARACTERS - len(focus)) // 2
        before, after = (_line(row[side] or "") for side in ("before", "after"))
        text = f"{before[max(0, len(before) - room) :]}[FOCUS]{focus}[/FOCUS]{after[:room]}"
        yield f"Example {number} (act={row['activation'] / rows[0]['activation']:.2f}): {text}"


def _contexts(rows: list[Row]) -> Iterator[str]:
    return (f"Example {number}: {_line(row['text'])}" for number, row in enumerate(rows, 1))


def read_reply(reply: str) -> tuple[str, str | None]:
    """The explanation and its tag. As in G.2, a reply out of form counts by its opening.

    A tag that is missing or in doubt is no value, never NONE.
    """
    body, *tails = re.split(r"(?i)[*\[]+SAFETY[*\]]*:|^SAFETY:", reply, flags=re.MULTILINE)
    tags = {tag for tail in tails for tag in SAFETY if re.search(rf"(?i)\b{tag}\b", tail)}
    *named, text = re.split(r"(?i)[*\[]*\bEXPLANATION[*\]]*:\**", body, maxsplit=1)
    text = " ".join(text.split())
    return text if named else text[:FALLBACK_CHARACTERS], tags.pop() if len(tags) == 1 else None


class _Kind(NamedTuple):
    rubric: str
    sql: str
    lines: Callable[[list[Row]], Iterator[str]]


_KINDS = {
    "features": _Kind("explain", _WINDOWS, _windows),
    "preference": _Kind("label", _CONTEXTS, _contexts),
}


def _examples(store: Store, source: Work, limit: int | None) -> dict[int, str]:
    kind = _KINDS[source.facts["suite"]]
    groups = groupby(store.select(kind.sql, source.key, limit), key=lambda row: row["feature"])
    return {feature: "\n".join(kind.lines(list(rows))) for feature, rows in groups}


def _record(judges: Judges, source: Work, examples: dict[int, str]) -> tuple[Work, dict[int, str]]:
    """Ask the judge, and keep what it says before anything is made of it."""
    rubric = load_rubric(_KINDS[source.facts["suite"]].rubric)
    verdicts = judges.grade(rubric, [{"examples": text} for text in examples.values()])
    replies = {j: v.answers for j, v in zip(examples, verdicts, strict=True) if v.answers}
    read = ((j, *read_reply(*answers.values())) for j, answers in replies.items())
    rows: list[Row]
    rows = [{"feature": j, "explanation": text, "safety": tag} for j, text, tag in read if text]
    method = make_key(VERSION, rubric.contents, judges.identity(rubric))
    key = make_key("explain", method, source.key, list(examples), rows)
    about = {"evaluation": source.key, "judge": judges.name(rubric), "run": source.facts["run"]}
    request = Request(
        key=key,
        kind="explanation",
        default_name=make_name(key, "explain", source.default_name),
        has_folder=False,
        config={"rubric": rubric.name},
        facts=about | {"method": method, "asked": len(examples)},
        inputs=[source.key],
    )
    work = perform(judges.store, Job(request, lambda _: Outcome({}, {"explanation_rows": rows})))
    assert work
    return work, {row["feature"]: row["explanation"] for row in rows}


def explain_calls(settings: Settings, runs: int, latents: int) -> Need:
    """Before a recipe has trained its runs. Each of 12 examples takes about 45 tokens."""
    calls = runs * min(make(ExplainConfig, settings).limit or latents, latents)
    return Need(load_rubric("explain"), calls, 12 * 45)


def explain(
    judges: Judges, settings: Settings, trained: Sequence[Work] | None = None
) -> tuple[Results, list[Table]]:
    """A recipe gives the runs that it has `trained`."""
    config, store = make(ExplainConfig, settings), judges.store
    runs = [store.find("run", name) for name in config.runs] or trained
    sources = [w for w in store.work(_SOURCES) if w.facts["run"]]
    if runs is not None:
        sources = [w for w in sources if w.facts["run"] in {run.key for run in runs}]
    scored = {source.facts["run"] for source in sources}
    missing = " ".join(run.name for run in runs or () if run.key not in scored)
    require(
        sources and not missing,
        f"There are no top windows to explain for {missing or store.root}. Collect them with "
        "`tempbench eval features` or `tempbench eval preference`.",
    )
    examples = {source.key: _examples(store, source, config.limit) for source in sources}
    require(
        any(examples.values()),
        f"No feature has the {FEWEST_EXAMPLES} top windows that an explanation needs. Repeat "
        "`tempbench eval features` with more sequences or examples.",
    )
    cells, lines, results = [], [], Results()
    for source in sources:
        name, asked = store.find("run", source.facts["run"]).name, len(examples[source.key])
        with suppress(Pending):
            work, explained = _record(judges, source, examples[source.key])
            lines.append([name, source.facts["suite"], work.facts["judge"], asked, len(explained)])
            if asked and not explained:
                results.failed.append((name, "The judge explained nothing; see judge_calls."))
            elif explained and source.facts["suite"] == "features":
                cells.append(scoring(source, work, explained, changed(config)))
    results.extend(perform_all(store, cells))
    tables = [Table(["run", "windows from", "judge", "features", "explained"], lines)] * bool(lines)
    tables += leaderboards(store, {work.facts["protocol"] for work in results.done})
    if any(source.facts["suite"] == "preference" for source in sources):
        tables.append(table_of(store.select(TABLE_1.sql), TABLE_1.title))
    return results, tables
