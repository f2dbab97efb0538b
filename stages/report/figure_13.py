"""Figure 13 of the paper: held-out scores over training, for each cache of a language model."""

from collections.abc import Iterator
from itertools import groupby

from matplotlib.figure import Figure
from matplotlib.ticker import FormatStrFormatter

from stages.report.figures import Plot, Row, look, mark_smoke, without_smoke
from stages.report.readouts import DASHES, variant_labels

SQL = """\
SELECT cache, r.arch, r.variant, smoke, run, r.seed, step, nmse, c.l0, dead
FROM curves c
JOIN runs r USING (run)
WHERE model IS NOT NULL AND status = 'done'
ORDER BY cache, r.variant, r.seed, step
"""
PANELS = {"nmse": "held-out NMSE", "l0": "L0 per position", "dead": "dead latents"}


def _figure(rows: list[Row]) -> Figure:
    figure, labels = Figure(figsize=(11, 3.8)), variant_labels(rows)
    panels, lines = figure.subplots(1, 3), {}
    for _, group in groupby(rows, lambda row: row["run"]):
        points = list(group)
        arch, variant = points[0]["arch"], points[0]["variant"]
        siblings = sorted({row["variant"] for row in rows if row["arch"] == arch})
        style = DASHES[siblings.index(variant) % len(DASHES)]
        for axes, name in zip(panels, PANELS, strict=True):
            x, y = ([point[column] for point in points] for column in ("step", name))
            [lines[labels[variant]]] = axes.plot(x, y, ls=style, lw=1.2, color=look(arch).colour)
    for axes, (name, label) in zip(panels, PANELS.items(), strict=True):
        axes.set(xlabel="step", ylabel=label)
        if name == "dead":  # a count that is often zero
            axes.set_yscale("symlog", linthresh=1)
            axes.set_ylim(-0.2, 2 * max(5, *(row["dead"] or 0 for row in rows)))
        else:
            axes.set_yscale("log")
            axes.yaxis.set_minor_formatter(FormatStrFormatter("%g"))
        axes.yaxis.set_major_formatter(FormatStrFormatter("%g"))
    about = f"Cache {rows[0]['cache']}; one line for each seed"
    figure.legend(lines.values(), lines, loc="outside lower center", ncols=5, title=about)
    mark_smoke(figure, rows)
    return figure


def _draw(rows: list[Row]) -> Iterator[tuple[str, Figure]]:
    caches = {cache: list(group) for cache, group in groupby(rows, lambda row: row["cache"])}
    for cache, own in caches.items():
        yield cache if len(caches) > 1 else "", _figure(without_smoke(own))


FIGURE_13 = Plot("figure-13", SQL, _draw)
