"""Every figure that the store can fill, with the query and rows behind it."""

import re
from pathlib import Path

import matplotlib

from stages.report import readouts
from stages.report.export import table_of
from stages.report.feature_figures import FEATURES
from stages.report.figure_2 import FIGURE_2
from stages.report.figure_13 import FIGURE_13
from stages.report.figures import STYLE, Plot
from stages.report.steering import STEERING
from store import Store

PLOTS = [
    FIGURE_2,
    readouts.FIGURE_3,
    readouts.FIGURE_4B,
    readouts.FIGURE_5B,
    readouts.FIGURE_6,
    readouts.FIGURE_7,
    readouts.FIGURE_10,
    FIGURE_13,
    readouts.TABLE_2,
    *STEERING,
    *FEATURES,
]


def write_figures(store: Store, plot: Plot, out: Path) -> list[str]:
    """The names of its figures, each written as PNG, SVG and PDF."""
    rows, names = store.select(plot.sql), list[str]()
    with matplotlib.rc_context(STYLE):
        for suffix, figure in plot.draw(rows) if rows else ():
            name = re.sub(r"[^\w.]+", "-", f"{plot.name} {suffix}", flags=re.ASCII)[:120].strip("-")
            names.append(f"{name}-{len(names)}" if name in names else name)
            for kind in ("png", "svg", "pdf"):
                figure.savefig(out / f"{names[-1]}.{kind}")
    if names:
        (out / f"{plot.name}.sql").write_text(plot.sql, "utf-8")
        (out / f"{plot.name}.csv").write_text(table_of(rows).to_csv(), "utf-8")
    return names
