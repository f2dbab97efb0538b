"""What the two studies share: grading, estimates over questions, and their result."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np

from tempbench.errors import InputError, require
from tempbench.evals.suite import Resamples, Result, Score
from tempbench.metrics.bootstrap import known_mean, mean_interval, resampled
from tempbench.metrics.steering import Floats
from tempbench.steering.generation import RANDOM, Generation

MOST_UNSCORED = 0.1

Grader = Callable[[Sequence[Generation]], Sequence[Any]]
"""Gives each generation its number or numbers, or None where it has no grade."""


class UnscoredError(InputError):
    """Too few texts have a grade to select by. Other dictionaries can still go on."""


def check_scored(missing: Sequence[bool], what: str, fix: str = "Grade them again.") -> None:
    if sum(missing) > MOST_UNSCORED * len(missing):
        raise UnscoredError(
            f"{sum(missing):,} of {len(missing):,} rows are unscored by {what}, and over a tenth "
            f"is too many to select from. {fix}"
        )


def graded(grader: Grader, generations: Sequence[Generation], width: int = 1) -> Floats:
    """Return the grader's numbers as (generations, width), with NaN for a missing grade."""
    rows = [np.full(width, np.nan) if own is None else np.ravel(own) for own in grader(generations)]
    require(
        len(rows) == len(generations) and all(len(row) == width for row in rows),
        f"The grader must give {width} number(s), or None, for each of {len(generations)} texts.",
    )
    grades = np.array(rows, float)
    check_scored(np.isnan(grades).any(1).tolist(), "the grader")
    return grades


def check_magnitudes(name: str, magnitudes: Sequence[float]) -> None:
    require(any(magnitudes), f"{name} needs a number other than 0.")
    require(all(abs(m) < float("inf") for m in magnitudes), f"{name} must be finite.")
    require(len(set(magnitudes)) == len(magnitudes), f"{name} holds a number twice. Keep one.")


class Point(NamedTuple):
    """A mean over `n` grades at one magnitude, with its 95% interval if it has one."""

    feature: int
    magnitude: float
    metric: str
    value: float
    n: int
    low: float = np.nan
    high: float = np.nan


def point(feature: int, magnitude: float, metric: str, values: Floats, *interval: float) -> Point:
    known = int((~np.isnan(values)).sum())
    return Point(feature, magnitude, metric, known_mean(values), known, *interval)


@dataclass
class SteeringResult(Result):
    """A study's scores and curves. `details` names the feature and where the scores were taken."""

    steering_points: list[Point] = field(default_factory=list)

    def scores_as(self, control: str | None) -> list[Score]:
        return [score._replace(control=control) for score in self.scores]

    def beside(self, random: Self) -> Self:
        """This result, with the other's scores as its control `random`."""
        return replace(self, scores=self.scores + random.scores_as(RANDOM))


def estimate(metric: str, values: Floats, questions: Sequence[str]) -> list[Score]:
    """Score the mean of values (questions,), its bootstrap interval and each question's value."""
    low, high = mean_interval(values)
    whole = {metric: known_mean(values), f"{metric}_low": low, f"{metric}_high": high}
    items = [Score(metric, value, item=q) for q, value in zip(questions, values, strict=True)]
    return [*(Score(*pair) for pair in whole.items()), *items]


@np.errstate(invalid="ignore")
def resample(metric: str, values: Floats) -> Resamples:
    """Average values (questions,) on each bootstrap draw, for comparing two dictionaries."""
    counts = resampled(len(values))
    means = counts @ np.nan_to_num(values) / (counts @ ~np.isnan(values))
    return Resamples(metric, None, "questions", len(values), means)
