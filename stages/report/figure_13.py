"""Figure 13 of the paper: held-out scores over training, for each cache."""

from collections.abc import Iterator
from itertools import groupby

from matplotlib.figure import Figure

from stages.report.figures import Plot, Row, drawable, look, mark_smoke, without_smoke
from stages.report.readouts import DASHES, variant_labels

SQL = """\
SELECT cache, r.arch, r.variant, smoke, run, r.seed, step, nmse, c.l0, dead
FROM curves c
JOIN runs r USING (run)
ORDER BY cache, r.variant, r.seed, run, step
"""
PANELS = {"nmse": "held-out NMSE", "l0": "L0 per position", "dead": "dead latents"}
MOST_VARIANTS = 12
"""With more, the legend names only the architectures."""


def _figure(rows: list[Row]) -> Figure:
    runs = [list(points) for _, points in groupby(rows, lambda row: row["run"])]
    runs.sort(key=lambda points: look(points[0]["arch"]).order)
    figure, labels = Figure(figsize=(11, 3.8)), variant_labels([points[0] for points in runs])
    panels, lines, few = figure.subplots(1, 3), {}, len(labels) <= MOST_VARIANTS
    for points in runs:
        arch, variant, style = points[0]["arch"], points[0]["variant"], look(points[0]["arch"])
        siblings = sorted(other for other in labels if other.split()[0] == arch)
        dashes = DASHES[siblings.index(variant) % len(DASHES) * few]
        pen = {"color": style.colour, "marker": style.marker, "ms": 4, "markevery": [-1]}
        for axes, name in zip(panels, PANELS, strict=True):
            x, y = ([point[column] for point in points] for column in ("step", name))
            [line] = axes.plot(x, y, ls=dashes, lw=1.2 if few else 0.5, **pen)
            lines[labels[variant] if few else style.label] = line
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
    mark_smoke(figure, rows)
    return figure


def _draw(rows: list[Row]) -> Iterator[tuple[str, Figure]]:
    caches = {cache: list(group) for cache, group in groupby(rows, lambda row: row["cache"])}
    for cache, own in caches.items():
        yield cache if len(caches) > 1 else "", _figure(without_smoke(own))


FIGURE_13 = Plot("figure-13", SQL, _draw)
