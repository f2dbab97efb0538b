"""Each dictionary's difference from the TopK SAE, with a paired bootstrap interval."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

import numpy as np
from scipy.special import ndtr, stdtrit

from stages.table import Table

Row = dict[str, Any]

DRAWS_SQL = """
SELECT protocol, cache, layer, arch, variant, smoke, s.metric, s.budget, value, unit, units, draws
FROM resamples r
JOIN leaderboard s
    ON eval_id = r.key AND s.metric = r.metric AND s.budget IS NOT DISTINCT FROM r.budget
WHERE task IS NULL AND control IS NULL AND value IS NOT NULL
ORDER BY s.metric DESC, s.budget, variant, seed
"""
BASELINES = ("topk", "sae-arditi")
"""Both are TopK SAEs. The misalignment study trains only the second."""
FEWEST_UNITS = 6
"""Five units all favour one side by chance in 1 case of 16, so they settle nothing."""


def _seed_margin(*sides: Sequence[Row]) -> float:
    """The noise of training, by Welch's t. A bootstrap of two or three seeds understates it."""
    values = [[row["value"] for row in seeds] for seeds in sides if len(seeds) > 1]
    variances = np.array([np.var(own, ddof=1) / len(own) for own in values])
    if not (total := variances.sum()):
        return 0.0
    freedom = 1 / ((variances / total) ** 2 / [len(own) - 1 for own in values]).sum()
    return float(stdtrit(freedom, 0.975) * np.sqrt(total))


def interval(own: Sequence[Row], baseline: Sequence[Row]) -> tuple[float, float] | None:
    """95% for the difference of the means over seeds; None if there are too few units.

    Plain percentiles are too narrow for few units, so they are widened to match Student's t.
    The margins for units and for seeds add in squares.
    """
    if (n := own[0]["units"]) < FEWEST_UNITS:
        return None
    first, second = (np.array([r["draws"] for r in s], float).mean(0) for s in (own, baseline))
    tail = ndtr(np.sqrt(n / (n - 1)) * stdtrit(n - 1, 0.025))
    low, middle, high = np.nanquantile(first - second, [tail, 0.5, 1 - tail])
    below, above = np.hypot([middle - low, high - middle], _seed_margin(own, baseline))
    return middle - below, middle + above


def _verdict(own: Sequence[Row], baseline: Sequence[Row]) -> list[str]:
    means = [np.mean([row["value"] for row in seeds]) for seeds in (own, baseline)]
    difference = f"{means[0] - means[1]:+.3f}"
    if (ends := interval(own, baseline)) is None:
        return [difference, "", f"cannot be told apart: too few {own[0]['unit']}"]
    verdict = "higher" if ends[0] > 0 else "lower" if ends[1] < 0 else "cannot be told apart"
    return [difference, f"{ends[0]:+.3f} to {ends[1]:+.3f}", verdict]


def comparison(rows: Sequence[Row], labels: Mapping[str, str]) -> Table | None:
    """`rows` come from DRAWS_SQL, for one leaderboard. `labels` names its variants."""
    lines, lone = [], False
    for (metric, budget), group in groupby(rows, lambda row: (row["metric"], row["budget"])):
        variants = {v: list(seeds) for v, seeds in groupby(group, lambda row: row["variant"])}
        archs = {v: seeds[0]["arch"] for v, seeds in variants.items()}
        first = next((arch for arch in BASELINES if arch in archs.values()), None)
        baselines = [v for v in variants if archs[v] == first]
        for variant, seeds in variants.items():
            if baselines and variant not in baselines:
                words = set(variant.split())
                nearest = min(baselines, key=lambda other: len(words ^ set(other.split())))
                score = metric + (f"@{budget}" if budget else "")
                verdict = _verdict(seeds, variants[nearest])
                lines.append([score, labels[variant], labels[nearest], *verdict])
                lone |= min(len(seeds), len(variants[nearest])) == 1
    if not lines:
        return None
    notes = [
        f"Paired bootstrap over {rows[0]['units']:,} {rows[0]['unit']}, widened by the spread "
        "of seeds, with no correction for the number of comparisons."
    ]
    if lone:
        notes.append("With one seed, an interval leaves out the noise of training.")
    headings = ["score", "dictionary", "against", "difference", "95% interval", "verdict"]
    return Table(headings, lines, "Difference from the TopK SAE", notes)
