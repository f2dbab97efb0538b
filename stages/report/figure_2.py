"""Figure 2 of the paper: recovery on the two synthetic benches."""

from collections.abc import Iterator
from itertools import groupby

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from stages.report.figures import CONTROL_COLOUR, Plot, Row, look, mark_smoke, without_smoke
from stages.report.leaderboards import short_labels

SQL = """\
SELECT suite, cache, data, protocol, arch, variant, window_size, k_pos, d_sae, steps, smoke,
       control, metric, mean, low, high, seeds
FROM summary
WHERE suite IN ('denoising', 'coupling') AND mean IS NOT NULL
ORDER BY suite, protocol, variant, control, metric
"""
_HEADLINE = ("denoising", "coupling n_parents=10")
_CONTROLS = {
    "raw": ("floor: raw activations", ":"),
    "bayes": ("ceiling: Bayes posterior", "--"),
    "mean": ("floor: the data's mean as the only atom", "-."),
}


def _spread(row: Row) -> list[list[float]]:
    return [[max(0, row["mean"] - row["low"])], [max(0, row["high"] - row["mean"])]]


def _controls(rows: list[Row], metric: str) -> dict[str, float]:
    return {r["control"]: r["mean"] for r in rows if r["control"] and r["metric"] == metric}


def _bars(axes: Axes, denoising: list[Row], coupling: list[Row]) -> None:
    """Each architecture's best cell, by its mean over seeds."""
    left, ticks = 0, {}
    for rows, metric, name in ((denoising, "r2_global", "R² global"), (coupling, "gauc", "gAUC")):
        cells = sorted(
            (r for r in rows if r["arch"] and r["metric"] == metric), key=lambda r: r["mean"]
        )
        best = sorted({r["arch"]: r for r in cells}.values(), key=lambda r: look(r["arch"]).order)
        if not best:
            continue
        labels, _ = short_labels({row["variant"] for row in best})
        for x, row in enumerate(best, left):
            axes.bar(x, row["mean"], 0.85, yerr=_spread(row), color=look(row["arch"]).colour)
            words = labels[row["variant"]].split()[1:]
            others = [word for word in words if not word.startswith(("window=", "k_pos="))]
            window = f"T={row['window_size']} " if row["window_size"] > 1 else ""
            box = {"facecolor": "white", "alpha": 0.85, "linewidth": 0, "pad": 1}
            cell = f"{row['mean']:.2f}  {window}k={row['k_pos']} {' '.join(others)}".strip()
            axes.text(x, 0.02, cell, rotation=90, ha="center", va="bottom", size=6.5, bbox=box)
        right = left + len(best) - 1
        for control, value in _controls(rows, metric).items():
            if control in _CONTROLS:
                label, style = _CONTROLS[control]
                ends = left - 0.5, right + 0.5
                axes.plot(ends, (value, value), style, color=CONTROL_COLOUR, label=label)
        ticks[(left + right) / 2] = name + "\n{data}\n{steps:,} steps, d_sae {d_sae}".format(
            **best[0]
        )
        left = right + 2
    axes.set_xticks(list(ticks), list(ticks.values()))
    axes.set(ylim=(0, 1.03), ylabel="global recovery", title="Best cell of each architecture")


def _scatter(axes: Axes, rows: list[Row], local: str, hidden: str) -> None:
    for _, group in groupby((r for r in rows if r["arch"]), key=lambda r: r["variant"]):
        metrics = {row["metric"]: row for row in group}
        x, y = metrics[local], metrics[hidden]
        _, colour, marker, _ = look(x["arch"])
        axes.errorbar(
            x["mean"], y["mean"], _spread(y), _spread(x), marker, color=colour, ms=5, elinewidth=0.7
        )
    axes.axline((0, 0), slope=1, color="#BBBBBB", linewidth=0.8, zorder=0, label="local = global")
    lowest = min([0, *(row["low"] - 0.03 for row in rows if row["metric"] in (local, hidden))])
    axes.set(xlim=(lowest, 1.03), ylim=(lowest, 1.03))
    if not rows:
        axes.text(0.5, 0.7, "no scores yet", ha="center", color=CONTROL_COLOUR)


def _figure(denoising: list[Row], coupling: list[Row]) -> Figure:
    figure = Figure(figsize=(11, 4.3))
    bars, traces, atoms = figure.subplots(1, 3, width_ratios=[1.25, 1, 1])
    _bars(bars, denoising, coupling)

    _scatter(traces, denoising, "r_local", "r_global")
    if controls := _controls(denoising, "r_global"):
        label, slope = "floor: no denoising", controls["emissions"]
        traces.axline((0, 0), slope=slope, color=CONTROL_COLOUR, linewidth=0.8, label=label)
        traces.axhline(controls["bayes"], color=CONTROL_COLOUR, linestyle="--")
    traces.set_title("Denoising: the matched latent")
    traces.set(xlabel="correlation with firings (r local)", ylabel="with hidden states (r global)")

    _scatter(atoms, coupling, "eauc", "gauc")
    if controls := _controls(coupling, "gauc"):
        atoms.axhline(controls["mean"], color=CONTROL_COLOUR, linestyle="-.", zorder=0)
    atoms.set_title("Coupling: decoder alignment")
    atoms.set(xlabel="with emission directions (eAUC)", ylabel="with chain footprints (gAUC)")

    rows = denoising + coupling
    looks = sorted({look(row["arch"]) for row in rows if row["arch"]}, key=lambda s: s.order)
    marks = [Line2D([], [], color=s.colour, marker=s.marker, ls="", label=s.label) for s in looks]
    lines = [*bars.get_legend_handles_labels()[0], *traces.get_legend_handles_labels()[0]]
    seeds = sorted({row["seeds"] for row in rows if row["arch"]})
    count = " to ".join(map(str, dict.fromkeys([seeds[0], seeds[-1]])))
    title = f"Means over {count} seed(s); whiskers span the seeds"
    figure.legend(handles=marks + lines, loc="outside lower center", ncols=6, title=title)
    mark_smoke(figure, rows)
    return figure


def _draw(rows: list[Row]) -> Iterator[tuple[str, Figure]]:
    """A panel holds runs of one cache, length and width, since all three move the scores.

    The first figure shows each bench's fullest such group, and every other group gets its own.
    """
    groups = []
    for _, of_cache in groupby(rows, key=lambda row: row["protocol"]):
        kept = without_smoke(list(of_cache))
        for size in sorted({(r["steps"], r["d_sae"]) for r in kept if r["steps"]}):
            runs = [r for r in kept if (r["steps"], r["d_sae"]) == size]
            groups.append(runs + [r for r in kept if r["control"]])
    groups.sort(key=lambda g: (-len({r["arch"] for r in g}), g[0]["data"] not in _HEADLINE))
    main = {
        s: next((g for g in groups if g[0]["suite"] == s), []) for s in ("denoising", "coupling")
    }
    if groups:
        yield "", _figure(**main)
    for group in groups:
        if group not in main.values():
            suffix = "{cache} {steps} steps {d_sae} latents".format(**group[0])
            yield suffix, _figure(**main | {group[0]["suite"]: group})


FIGURE_2 = Plot("figure-2", SQL, _draw)
