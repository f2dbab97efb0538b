"""The statistics of the two steering studies. NaN is a missing verdict, or no value."""

import re
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tempbench.metrics.bootstrap import known_mean

Floats = NDArray[np.float64]

KEYWORDS = re.compile(r"\b(?:wait|hmm)\b", re.IGNORECASE)
FOLDS = 5
COHERENCE_KEPT = 0.9


def fair_mean(values: Floats) -> float:
    """Average the known values, or return NaN if most are missing.

    A judge may refuse most of one magnitude's texts, and the rest must not win by their noise.
    """
    return known_mean(values) if 2 * np.isnan(values).sum() <= values.size else np.nan


def peak(gains: Floats, magnitudes: Sequence[float]) -> int | None:
    """The row of gains (magnitudes, questions) with the highest mean, which is Δgc (F.5).

    Magnitude 0 cannot win. Ties go to the smaller size, then to the negative sign.
    """
    means = [fair_mean(row) for row in gains]
    eligible = [i for i, m in enumerate(magnitudes) if m != 0 and not np.isnan(means[i])]
    return min(eligible, key=lambda i: (-means[i], abs(magnitudes[i]), magnitudes[i]), default=None)


def held_out_gains(gains: Floats, magnitudes: Sequence[float]) -> Floats:
    """Return each question's gain (questions,) at the peak that the other folds choose."""
    folds, found = np.arange(gains.shape[1]) % FOLDS, np.full(gains.shape[1], np.nan)
    for fold in np.unique(folds):
        if (best := peak(gains[:, folds != fold], magnitudes)) is not None:
            found[folds == fold] = gains[best, folds == fold]
    return found


def flips(before: Sequence[bool], after: Sequence[bool]) -> tuple[int, int]:
    """Count the rescues, from wrong to right, and the regressions, from right to wrong."""
    pairs = list(zip(before, after, strict=True))
    return pairs.count((False, True)), pairs.count((True, False))


def keyword_rate(text: str) -> float:
    """The share of words that are "wait" or "hmm": Ward et al.'s measure of backtracking."""
    return len(KEYWORDS.findall(text)) / words if (words := len(text.split())) else np.nan


def coherent_extremes(align: ArrayLike, coherence: ArrayLike, floor: float) -> list[int]:
    """Index the lowest and the highest alignment among the settings that reach the floor.

    Both arrays are (settings,). The list is empty if no setting is coherent enough.
    """
    kept = np.where(np.asarray(coherence) >= floor, align, np.nan)
    return [] if np.isnan(kept).all() else [int(np.nanargmin(kept)), int(np.nanargmax(kept))]


def alignment_range(align: ArrayLike, coherence: ArrayLike, floor: float) -> float:
    """Return Δalign (equation 2), the gap between the coherent extremes, or NaN without any."""
    ends = np.asarray(align, float)[coherent_extremes(align, coherence, floor)]
    return float(ends[1] - ends[0]) if len(ends) else np.nan


def strength(means: dict[float, tuple[float, float]], baseline: tuple[float, float]) -> float:
    """Return the shift in alignment at the largest coherent |α| (Wang et al.'s stage 3).

    `means` gives (alignment, coherence) for each α, and `baseline` the same without steering.
    """
    coherent = [alpha for alpha, (_, c) in means.items() if c >= COHERENCE_KEPT * baseline[1]]
    if not coherent:
        return np.nan if np.isnan([c for _, c in means.values()]).all() else 0.0
    return abs(means[max(coherent, key=lambda alpha: (abs(alpha), -alpha))][0] - baseline[0])
