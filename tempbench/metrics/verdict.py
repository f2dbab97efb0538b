"""The rule that says whether a dictionary's window helps, given its scores and its rivals'."""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tempbench.metrics.bootstrap import known_mean, paired_interval

MARGIN = 0.01
"""A difference smaller than this counts as none."""
ENOUGH_SEEDS = 3
BEST = "best"
"""The control that takes a per-token code alone, pooled or concatenated, as suits each task."""
Answer = Literal[
    "no signal", "window helps", "pooling is enough", "one token is enough", "undecided"
]


class Comparison(NamedTuple):
    """One run's or control's headline score, with what a verdict needs to know about it."""

    task: str | None
    """None for the mean over tasks."""
    control: str | None
    metric: str
    budget: int | None
    value: float
    """On the test split."""
    validation: float | None
    """On the validation split, by which rivals are chosen."""
    unit: str
    """What the bootstrap draws, such as documents."""
    units: int
    draws: NDArray[np.float64]
    """The test score on each draw of `resampled(units)`."""
    choice: str | None = None
    """What the validation split chose, such as "mean over 32"."""


def mean_over_tasks(tasks: Sequence[Comparison]) -> Comparison:
    """The mean of one control's scores on tasks that share their bootstrap draws."""
    choices, validations = {own.choice for own in tasks}, [own.validation for own in tasks]
    return tasks[0]._replace(
        task=None,
        value=float(np.mean([own.value for own in tasks])),
        validation=None if None in validations else float(np.mean(np.array(validations))),
        draws=known_mean([own.draws for own in tasks], 0),
        choice=choices.pop() if len(choices) == 1 else "chosen for each task",
    )


Seeds = Sequence[Comparison]
Variant = Mapping[str | None, Seeds]
"""One variant's scores on one task, by control. None stands for its own score."""


class Difference(NamedTuple):
    """The difference of two means over seeds. With too few units, its interval is NaN."""

    mean: float
    low: float
    high: float


def _mean(seeds: Seeds) -> float:
    return float(np.mean([seed.value for seed in seeds]))


def difference(first: Seeds, second: Seeds, with_seeds: bool = True) -> Difference:
    scores = [[seed.value for seed in side] for side in (first, second)]
    draws = [[seed.draws for seed in side] for side in (first, second)]
    ends = paired_interval(scores if with_seeds else [], draws, first[0].units)
    return Difference(_mean(first) - _mean(second), *ends or (np.nan, np.nan))


class Verdict(NamedTuple):
    answer: Answer
    rival: tuple[str, str | None] | None
    """The name and the control of the rival that did best on the validation split."""
    difference: Difference | None
    seeds: int
    """The fewer of the variant's and the rival's."""
    order_matters: bool | None
    """Whether shuffling lowers the score by over the margin. None if there is no such control."""
    needs: Literal["rival", "training", "seeds", "rows"] | None = None
    """What would settle an undecided verdict."""
    ahead: tuple[str, str | None] | None = None
    """A rival that validation passed over, and that undoes the variant's lead on the test split."""


def reads_several_tokens(control: str | None) -> bool:
    return (control or "").removeprefix("raw_").startswith(("pooled", "concat", BEST))


def _best(sides: Mapping[tuple[str, str | None], Seeds]) -> tuple[str, str | None]:
    """A tie goes to the first, so a rival's own score comes before its pooled ones."""

    def validation(name: tuple[str, str | None]) -> float:
        scores = np.array([seed.validation for seed in sides[name]], float)
        return float(np.nan_to_num(known_mean(scores), nan=-np.inf))

    return max(sides, key=validation)


def decide(variant: Variant, rivals: Mapping[str, Variant]) -> Verdict:
    """Compare a variant that reads several tokens with the per-token variants in `rivals`.

    Every variant has the controls `prior` and, where known, `untrained`. A rival also has its
    pooled ones. Where a suite pools every code anyway, `last_token` is the single token's score.
    """
    own = variant[None]

    def beats(first: Seeds, second: Seeds | None, with_seeds: bool = True) -> bool:
        return bool(second and difference(first, second, with_seeds).low > 0)

    shuffled = None
    if "shuffled" in variant:
        shuffled = bool(difference(own, variant["shuffled"]).low > MARGIN)
    if not rivals:
        return Verdict("undecided", None, None, len(own), shuffled, "rival")
    single, several = {}, {}
    for name, controls in rivals.items():
        alone = "last_token" if "last_token" in controls else None
        single[name, alone] = controls[alone]
        for control in sorted(controls, key=lambda own: (own == BEST, own or "")):
            if reads_several_tokens(control) or (control is None and alone):
                several[name, control] = controls[control]
    sides = single | several
    rival = _best(sides)
    gap = difference(own, sides[rival])
    verdict = Verdict("undecided", rival, gap, min(len(own), len(sides[rival])), shuffled)
    strongest = max(sides, key=lambda name: _mean(sides[name]))
    if gap.mean > MARGIN and _mean(sides[strongest]) >= _mean(own):
        verdict = verdict._replace(ahead=strongest)
    if np.isnan(gap.low):
        return verdict._replace(needs="rows")
    best_single, best_several = single[_best(single)], several[_best(several)]
    # Two seeds that differ can hide any score, which is no evidence that it is absent.
    leaders, prior = (own, best_single, best_several), variant["prior"]
    if not any(beats(side, prior) for side in leaders):
        if any(beats(side, prior, with_seeds=False) for side in leaders):
            return verdict._replace(needs="seeds")
        return verdict._replace(answer="no signal")
    if gap.low > MARGIN:
        if beats(own, variant.get("untrained")):
            return verdict._replace(answer="window helps")
        hidden = beats(own, variant.get("untrained"), with_seeds=False)
        return verdict._replace(needs="seeds" if hidden else "training")
    if gap.high < MARGIN:
        pools = beats(best_several, best_single)
        return verdict._replace(answer="pooling is enough" if pools else "one token is enough")
    # Margins add in squares, so the seeds are the larger part if they widen it by √2.
    rows_alone = difference(own, sides[rival], with_seeds=False)
    seeds_dominate = gap.high - gap.low > 2**0.5 * (rows_alone.high - rows_alone.low)
    return verdict._replace(needs="seeds" if seeds_dominate else "rows")
