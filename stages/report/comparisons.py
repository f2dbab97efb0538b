"""Each dictionary's difference from the TopK SAE, with a paired bootstrap interval."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from statistics import fmean

from stages.report.variants import Row
from stages.table import Table
from tempbench.evals.description import Column
from tempbench.metrics.bootstrap import paired_interval

DRAWS_SQL = """
SELECT protocol, cache, layer, arch, variant, s.metric, s.budget, value, unit, units, draws
FROM resamples r
JOIN leaderboard s
    ON eval_id = r.key AND s.metric = r.metric AND s.budget IS NOT DISTINCT FROM r.budget
WHERE task IS NULL AND control IS NULL AND value IS NOT NULL
ORDER BY s.metric DESC, s.budget, variant, seed
"""
BASELINES = ("topk", "sae-arditi")
"""Both are TopK SAEs. The misalignment study trains only the second."""


def _verdict(*sides: Sequence[Row]) -> list[str]:
    scores, draws = ([[row[name] for row in side] for side in sides] for name in ("value", "draws"))
    difference = f"{fmean(scores[0]) - fmean(scores[1]):+.3f}"
    if (ends := paired_interval(scores, draws, sides[0][0]["units"])) is None:
        return [difference, "", f"cannot be told apart: too few {sides[0][0]['unit']}"]
    verdict = "higher" if ends[0] > 0 else "lower" if ends[1] < 0 else "cannot be told apart"
    return [difference, f"{ends[0]:+.3f} to {ends[1]:+.3f}", verdict]


def comparison(rows: Sequence[Row], names: Mapping[str, str]) -> Table | None:
    """Compare each variant in one leaderboard's rows of DRAWS_SQL with the most similar TopK."""
    lines, one_seed = [], False
    for column, group in groupby(rows, lambda row: Column(row["metric"], row["budget"])):
        seeds = {v: list(own) for v, own in groupby(group, lambda row: row["variant"])}
        archs = {v: own[0]["arch"] for v, own in seeds.items()}
        options = {v: own[0]["dictionary"].options.items() for v, own in seeds.items()}
        first = next((arch for arch in BASELINES if arch in archs.values()), None)
        baselines = [v for v in seeds if archs[v] == first]
        for variant in seeds:
            if baselines and variant not in baselines:
                nearest = min(baselines, key=lambda other: len(options[variant] ^ options[other]))
                verdict = _verdict(seeds[variant], seeds[nearest])
                lines.append([column.heading, names[variant], names[nearest], *verdict])
                one_seed |= min(len(seeds[variant]), len(seeds[nearest])) == 1
    if not lines:
        return None
    notes = [
        f"Paired bootstrap over {rows[0]['units']:,} {rows[0]['unit']}, widened by the spread "
        "of seeds, with no correction for the number of comparisons."
    ]
    if one_seed:
        notes.append("With one seed, an interval leaves out the noise of training.")
    headings = ["score", "dictionary", "against", "difference", "95% interval", "verdict"]
    return Table(headings, lines, "Difference from the TopK SAE", notes)
