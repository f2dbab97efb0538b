"""`report --out`: every figure that the store can fill, with the query and rows behind it."""

import re
from pathlib import Path

import matplotlib

from stages.progress import log
from stages.report.figure_2 import FIGURE_2
from stages.report.figures import STYLE
from stages.report.steering import STEERING
from stages.report.table import Table
from store import Store

PLOTS = [FIGURE_2, *STEERING]


def write_report(store: Store, out: Path) -> None:
    names: list[str] = []
    for plot in PLOTS:
        if not (rows := store.select(plot.sql)):
            continue
        out.mkdir(parents=True, exist_ok=True)
        table = Table(list(rows[0]), [list(row.values()) for row in rows])
        (out / f"{plot.name}.sql").write_text(plot.sql, "utf-8")
        (out / f"{plot.name}.csv").write_text(table.to_csv(), "utf-8")
        with matplotlib.rc_context(STYLE):
            for suffix, figure in plot.draw(rows):
                name = re.sub(r"[^\w.]+", "-", f"{plot.name} {suffix}")[:120].strip("-")
                names.append(f"{name}-{len(names)}" if name in names else name)
                for kind in ("png", "svg", "pdf"):
                    figure.savefig(out / f"{names[-1]}.{kind}")
    if names:
        log.info("Wrote to %s, as PNG, SVG and PDF: %s.", out, ", ".join(names))
    else:
        log.info("No figure can be drawn from the scores in this store yet.")
