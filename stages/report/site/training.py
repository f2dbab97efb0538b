"""Training curves, and where each run came from."""

import json
from collections.abc import Iterator
from itertools import groupby

from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from stages.report.export import Listing, visible
from stages.report.figures import Plot, Row, look, mark_smoke
from store import Store

RUNS = Listing(
    "runs",
    "Runs",
    """\
SELECT run, arch, cache, layer, window_size, k_pos, d_sae, seed, steps, status, l0, parameters,
       round(seconds)::BIGINT AS seconds
FROM runs
ORDER BY cache, variant, seed
""",
)
_CURVES = """\
SELECT cache, run, r.arch, smoke, step, loss, nmse, c.l0, dead
FROM curves c JOIN runs r USING (run)
ORDER BY cache, run, step
"""
_PROVENANCE = """
SELECT run, run_id, r.status, r.error, r.config, variant, r.device, precision, tokens_seen,
       r.version, r.created_at::VARCHAR AS "started (UTC)", r.path, cache, w.facts AS cache_facts,
       w.config AS cache_config
FROM runs r JOIN caches USING (cache) JOIN work w ON key = cache_id
ORDER BY cache, variant, seed
"""
_PANELS = {"nmse": "held-out NMSE", "l0": "active latents per position", "dead": "dead latents"}


def _draw(rows: list[Row]) -> Iterator[tuple[str, Figure]]:
    for cache, group in groupby(rows, key=lambda row: row["cache"]):
        figure, own = Figure(figsize=(11, 3.5)), list(group)
        runs = [list(points) for _, points in groupby(own, key=lambda row: row["run"])]
        for axes, (metric, label) in zip(figure.subplots(1, 3), _PANELS.items(), strict=True):
            for points in runs:
                known, style = [p for p in points if p[metric] is not None], look(points[0]["arch"])
                x, y = [p["step"] for p in known], [p[metric] for p in known]
                ends = {"marker": style.marker, "markevery": [-1] * bool(x), "ms": 4}
                axes.plot(x, y, color=style.colour, lw=1.2 if len(runs) < 20 else 0.5, **ends)
            axes.set(xlabel="step", ylabel=label, xlim=(0, None))
            if metric == "nmse" and any(row[metric] for row in own):
                axes.set_yscale("log", subs=(2, 3, 5))
                for formatter in (axes.yaxis.set_major_formatter, axes.yaxis.set_minor_formatter):
                    formatter("{x:g}")
            else:
                axes.set_ylim(0, max(1, 1.1 * axes.get_ylim()[1]))
        looks = sorted({look(row["arch"]) for row in own}, key=lambda style: style.order)
        marks = [Line2D([], [], color=s.colour, marker=s.marker, label=s.label) for s in looks]
        heading = f"Cache {visible(cache)}: one line for each run"
        figure.legend(handles=marks, loc="outside lower center", ncols=9, title=heading)
        mark_smoke(figure, own if all(row["smoke"] for row in own) else [])
        yield cache, figure


CURVES = Plot("training-curves", _CURVES, _draw)


def provenance(store: Store) -> Iterator[tuple[str, dict[str, Row]]]:
    """Each run's name, with groups of facts about it."""
    for row in store.select(_PROVENANCE):
        config, facts, cache = (
            json.loads(row.pop(n)) for n in ("config", "cache_facts", "cache_config")
        )
        sources = {name: facts.get(name) for name in ("source", "adapter")}
        cache |= {name: "{name} at {revision}".format(**s) for name, s in sources.items() if s}
        cache |= {name: facts.get(name) for name in ("data", "contents", "tokens")}
        groups = {name: value for name, value in config.items() if isinstance(value, dict)}
        yield row.pop("run"), {"provenance": row, **groups, "cache": cache}
