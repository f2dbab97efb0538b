"""Figure 13 of the paper: held-out scores over training, for each cache."""

from itertools import groupby

from matplotlib.figure import Figure

from stages.report.figures import DASHES, Parts, Plot, drawable, grouped, series
from stages.report.variants import Row

SQL = """\
SELECT cache, r.arch, r.variant, smoke, run, r.seed, step, nmse, c.l0, dead
FROM curves c
JOIN runs r USING (run)
ORDER BY cache, r.variant, r.seed, run, step
"""
PANELS = {"nmse": "held-out NMSE", "l0": "L0 per position", "dead": "latents past dead_threshold"}
MOST_VARIANTS = 12
"""With more, the legend names only the architectures."""


def _figure(rows: list[Row]) -> Figure:
    figure, variants = Figure(figsize=(11, 3.8)), series(rows)
    panels, lines = figure.subplots(1, 3), {}
    few = len(variants) <= MOST_VARIANTS
    for i, (label, style, _, _, own) in enumerate(variants):
        earlier = sum(other.style == style for other in variants[:i]) if few else 0
        pen = {"color": style.colour, "marker": style.marker, "ms": 4, "markevery": [-1]}
        pen |= {"ls": DASHES[earlier % len(DASHES)], "lw": 1.2 if few else 0.5}
        for _, run in groupby(own, lambda row: row["run"]):
            steps, *curves = zip(*([row[n] for n in ("step", *PANELS)] for row in run), strict=True)
            for axes, curve in zip(panels, curves, strict=True):
                [line] = axes.plot(steps, curve, **pen)
            lines[label if few else drawable(style.label)] = line
    for axes, (name, label) in zip(panels, PANELS.items(), strict=True):
        values = [row[name] or 0 for row in rows]
        axes.set(xlabel="step", ylabel=label, xlim=(0, None))
        if max(values) > 10 * min(filter(None, values), default=1):
            axes.set_yscale("log" if all(values) else "symlog")
            axes.yaxis.set_major_formatter("{x:g}")
            axes.yaxis.set_minor_formatter("")
        if name == "dead":
            axes.set_ylim(-0.2, 1.5 * max(5, *values))
        elif axes.get_yscale() == "linear":
            axes.set_ylim(0, 1.1 * max(values) or 1)
    about = f"Cache {drawable(rows[0]['cache'])}; one line for each run"
    figure.legend(lines.values(), lines, loc="outside lower center", ncols=5, title=about)
    return figure


def _split(rows: list[Row]) -> Parts:
    caches = grouped(rows, "cache")
    return [(own[0]["cache"] if len(caches) > 1 else "", own) for own in caches]


FIGURE_13 = Plot("figure-13", [], SQL, _figure, _split)
