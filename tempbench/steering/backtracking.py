"""Inducing backtracking with a mined feature (section 5.2, appendix F)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, get_args

import numpy as np

from tempbench.dictionaries import Dictionary
from tempbench.errors import InputError, require, require_positive
from tempbench.evals.backtracking import Traces
from tempbench.evals.description import Column, Description, Metric
from tempbench.evals.suite import Score
from tempbench.lm.directions import Mode, check_feature
from tempbench.lm.generation import Sampling
from tempbench.lm.model import LanguageModel
from tempbench.metrics import steering as metrics
from tempbench.metrics.bootstrap import known_mean, mean_interval
from tempbench.metrics.steering import Floats
from tempbench.steering import mining
from tempbench.steering.answers import is_correct
from tempbench.steering.cohort import Baseline, Problem, cut25
from tempbench.steering.generation import RANDOM, Generate, Generation, Write, generator
from tempbench.steering.study import (
    Grader,
    SteeringResult,
    check_magnitudes,
    check_scored,
    estimate,
    graded,
    point,
    resample,
)

DESCRIPTION = Description(
    name="backtracking",
    stage="steer",
    title="Backtracking",
    about="Whether steering with one feature induces backtracking.",
    metrics={
        "delta_gc": Metric("Backtracking events added for each question, at the best magnitude."),
        "delta_gc_held_out": Metric(
            "Backtracking events added for each question, at a magnitude chosen on other questions."
        ),
        **{
            f"{metric}_{end}": Metric(f"The {end} end of {metric}'s 95% interval over questions.")
            for metric in ("delta_gc", "delta_gc_held_out")
            for end in ("low", "high")
        },
        "peak_magnitude": Metric("The magnitude m* with the highest delta_gc.", "neither"),
        "net_rescue": Metric("Right answers at m*, less those at magnitude 0."),
        **{
            f"{name}{suffix}": Metric(f"Answers that turn {turn} {between}.", "neither", "count")
            for name, turn in (("rescues", "right"), ("regressions", "wrong"))
            for suffix, between in (
                ("", "from magnitude 0 to m*"),
                ("_uncut", "from the uncut trace to m*"),
                ("_uncut_at_0", "from the uncut trace to magnitude 0"),
            )
        },
        **{
            f"{name}{suffix}": Metric(f"Continuations at {at} that {kind}.", "neither", "count")
            for name, kind in (
                ("coherent_backtracking", "are coherent and backtrack"),
                ("coherent_other", "are coherent and do not backtrack"),
                ("incoherent_backtracking", "are incoherent and backtrack"),
                ("incoherent_other", "are incoherent and do not backtrack"),
                ("missing", "lack a grade"),
            )
            for suffix, at in (("", "m*"), ("_at_0", "magnitude 0"))
        },
        "keyword_rate": Metric('The share of words at m* that are "wait" or "hmm".', "neither"),
        "keyword_rate_at_0": Metric("keyword_rate at magnitude 0.", "neither"),
        "unscored": Metric("Continuations for which the judge gave no count.", "lower", "count"),
    },
    columns=[
        *map(Column, ("delta_gc", "delta_gc_low", "delta_gc_high", "delta_gc_held_out")),
        *map(Column, ("peak_magnitude", "net_rescue", "keyword_rate", "unscored")),
    ],
    controls={"random": "A random direction of the same norm, through the same sweep."},
    note="delta_gc is a maximum over magnitudes, which noise lifts; delta_gc_held_out is not.",
    recipe="paper-backtracking",
    overview_task="Inducing backtracking",
    overview_score=Column("delta_gc_held_out"),
    order=61,
)
GRID = (0.5, 1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0, 8.0, 10.0, 12.0, 16.0)
COHERENT = 2
"""The lowest grade, from 0 to 3, at which a text counts as coherent."""


@dataclass(frozen=True, kw_only=True)
class Config:
    norm: float | None = None
    """The length of a write of magnitude 1; by default that of the difference of means."""
    feature: int | None = None
    """The feature to steer; by default the best mined one."""
    magnitudes: tuple[float, ...] = (*(-m for m in reversed(GRID)), 0.0, *GRID)
    extension: tuple[float, ...] = ()
    """More magnitudes for the curve. The peak is not chosen among them."""
    mode: Mode = "V0"
    max_tokens: int = 1024
    temperature: float = 1.0

    def __post_init__(self) -> None:
        require_positive(self, "norm", "max_tokens")
        require_positive(self, "feature", "temperature", or_zero=True)
        require(self.mode in get_args(Mode), f"mode is one of {get_args(Mode)}, not {self.mode}.")
        check_magnitudes("magnitudes", self.magnitudes)
        check_magnitudes("magnitudes with extension", (*self.magnitudes, *self.extension))

    @property
    def steered(self) -> list[float]:
        return sorted(m for m in (*self.magnitudes, *self.extension) if m)

    @property
    def sampling(self) -> Sampling:
        return Sampling(self.max_tokens, self.temperature)


def _graded(grader: Grader, grid: Sequence[Sequence[Generation]]) -> Floats:
    return graded(grader, [g for line in grid for g in line]).reshape(len(grid), -1)


def _rescues(baseline: Baseline, before: list[bool], after: list[bool]) -> list[Score]:
    """Score Table 3, from which answers are right at magnitude 0 and at the peak."""
    solved = zip(baseline.uncut, baseline.problems, strict=True)
    uncut = [is_correct(g.text, problem.answer) for g, problem in solved]
    pairs = {"": (before, after), "_uncut": (uncut, after), "_uncut_at_0": (uncut, before)}
    scores = [Score("net_rescue", sum(after) - sum(before))]
    for suffix, pair in pairs.items():
        scores += map(Score, (f"rescues{suffix}", f"regressions{suffix}"), metrics.flips(*pair))
    return scores


def _contingency(counts: Floats, coherence: Floats, suffix: str) -> list[Score]:
    """Score Table 4. A text that lacks either grade counts only as `missing`."""
    kinds = {"coherent": coherence >= COHERENT, "incoherent": coherence < COHERENT}
    totals = {
        f"{kind}_{behaviour}{suffix}": (first & second).sum()
        for kind, first in kinds.items()
        for behaviour, second in (("backtracking", counts >= 1), ("other", counts < 1))
    }
    totals[f"missing{suffix}"] = len(counts) - sum(totals.values())
    return [Score(name, float(total)) for name, total in totals.items()]


def _continuations(
    generate: Generate, baseline: Baseline, feature: int | None, norm: float, config: Config
) -> list[list[Generation]]:
    """Continue every prefix at magnitude 0, and then at each of `config.steered`."""
    direction: dict[str, Any] = (
        {"feature": 0, "control": RANDOM} if feature is None else {"feature": feature}
    )
    lines: dict[float, list[Generation]] = {m: [] for m in config.steered}
    # The extension is a round apart, so adding one changes no batch of the main grid.
    for part in (config.magnitudes, config.extension):
        rows = [
            g.row._replace(**direction, magnitude=magnitude)
            for magnitude in sorted(m for m in part if m)
            for g in baseline.unsteered
        ]
        write = Write(norm, config.mode, prompt=False)
        for g in generate("cut25", rows, config.sampling, write) if rows else ():
            lines[g.row.magnitude].append(g)
    return [baseline.unsteered, *lines.values()]


def sweep(
    generate: Generate,
    count: Grader,
    coherence: Grader,
    baseline: Baseline,
    feature: int | None,
    norm: float,
    config: Config,
) -> SteeringResult:
    """Steer with one feature, or for None a random direction, and score the best magnitude."""
    grid = _continuations(generate, baseline, feature, norm, config)
    magnitudes, counts = [0.0, *config.steered], _graded(count, grid)
    # A gap at magnitude 0 loses a whole question, so those rows must pass on their own too.
    check_scored(np.isnan(counts[0]).tolist(), "the judge at magnitude 0")
    gains = counts - counts[0]
    eligible = [m if m in config.magnitudes else 0 for m in magnitudes]
    if (best := metrics.peak(gains, eligible)) is None:
        raise InputError("No magnitude has grades, steered and unsteered, for half the questions.")
    coherences = _graded(coherence, [grid[0], grid[best]])
    keywords = np.array([[metrics.keyword_rate(g.text) for g in line] for line in grid])
    held_out = metrics.held_out_gains(gains, eligible)
    before, after = baseline.correct(grid[0]), baseline.correct(grid[best])

    ids = [problem.question_id for problem in baseline.problems]
    scores = [
        Score("peak_magnitude", magnitudes[best]),
        Score("keyword_rate", known_mean(keywords[best])),
        Score("keyword_rate_at_0", known_mean(keywords[0])),
        Score("unscored", float(np.isnan(counts).sum())),
        *estimate("delta_gc", gains[best], ids),
        *estimate("delta_gc_held_out", held_out, ids),
        *_contingency(counts[best], coherences[1], ""),
        *_contingency(counts[0], coherences[0], "_at_0"),
        *_rescues(baseline, before, after),
    ]
    points = [
        point(feature or 0, magnitude, name, values, *mean_interval(values))
        for name, table in (("delta_gc", gains), ("gc", counts), ("keyword_rate", keywords))
        for magnitude, values in zip(magnitudes, table, strict=True)
    ]

    # Figure 12 shows a best case: coherent if possible, then rescued, then the largest gain.
    shown = max(
        np.flatnonzero(~np.isnan(gains[best])).tolist(),
        key=lambda q: (coherences[1, q] >= COHERENT, after[q] - before[q], gains[best, q]),
    )
    example: dict[str, Any] = {
        side: {"text": grid[i][shown].text, "count": counts[i, shown], "correct": right[shown]}
        for side, i, right in (("unsteered", 0, before), ("steered", best, after))
    }
    example |= {"question_id": ids[shown], "problem": baseline.problems[shown].problem}
    details = {"feature": feature or 0, "norm": norm, "questions": len(ids), "example": example}
    details["peak_magnitude"] = magnitudes[best]
    resamples = [resample("delta_gc_held_out", held_out)]
    return SteeringResult(scores, resamples, details=details, steering_points=points)


def evaluate(
    lm: LanguageModel,
    dictionary: Dictionary,
    problems: Sequence[Problem],
    count: Grader,
    coherence: Grader,
    traces: Traces | None = None,
    config: Config | None = None,
    generate: Generate | None = None,
) -> SteeringResult:
    """Run the whole study on one dictionary, with a random direction as its control.

    `count` gives each text's backtracking events, and `coherence` its grade from 0 to 3. The
    feature and the norm are mined from `traces`, unless `config` gives them.
    """
    config, generate = config or Config(), generate or generator(lm, dictionary)
    feature, norm = config.feature, config.norm
    if traces and norm is None:
        norm = mining.difference_of_means(traces, dictionary.config.layer).norm().item()
    if traces and feature is None:
        [feature] = mining.ranking(mining.backtracking_scores(dictionary, traces), 1).features
    if feature is None or norm is None:
        raise InputError("Give labelled traces, or a config with both a feature and a norm.")
    check_feature(dictionary.config, feature)
    baseline = cut25(lm, generate, problems, config.sampling)
    own = sweep(generate, count, coherence, baseline, feature, norm, config)
    return own.beside(sweep(generate, count, coherence, baseline, None, norm, config))
