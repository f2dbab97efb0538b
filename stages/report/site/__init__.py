"""`report --out`: a static site that opens from disk, with the query behind all that it shows."""

import re
import shutil
import tempfile
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
from jinja2 import Environment, PackageLoader, StrictUndefined

from stages.jobs.progress import log
from stages.report import readouts
from stages.report.export import Listing, cell_text, table_of, to_latex, to_markdown
from stages.report.feature_figures import FEATURES, TABLE_1
from stages.report.figure_2 import FIGURE_2
from stages.report.figure_13 import FIGURE_13
from stages.report.figures import STYLE, Plot
from stages.report.leaderboards import leaderboards
from stages.report.site import browsers, overview, runs
from stages.report.site.publish import publish
from stages.report.steering import STEERING
from stages.table import Table
from store import Store
from tempbench.errors import require
from tempbench.shipped import shipped

PLOTS = [FIGURE_2, *readouts.PLOTS, *STEERING, *FEATURES]
"""Each goes on the pages of the suites that its query names."""

_PROTOCOLS = """
SELECT DISTINCT suite, model, data, settings, judge, protocol FROM summary ORDER BY ALL NULLS FIRST
"""


class Exhibit(NamedTuple):
    """Tables or figures, with the query that they come from, in `name`.sql and `name`.csv."""

    name: str
    sql: str
    tables: Sequence[Table] = ()
    figures: Sequence[str] = ()

    @property
    def caption(self) -> str:
        number = self.name.replace("-", " ").capitalize() * any(map(str.isdigit, self.name))
        return ": ".join(filter(None, [number, shipped("report")["captions"].get(self.name)]))


class _Draft:
    def __init__(self, store: Store, folder: Path) -> None:
        self.store, self.folder = store, folder

    def write(self, name: str, text: str) -> None:
        (self.folder / name).parent.mkdir(exist_ok=True)
        (self.folder / name).write_text(text, "utf-8")

    def exhibit(
        self, name: str, sql: str, tables: Sequence[Table], figures: Sequence[str] = ()
    ) -> list[Exhibit]:
        """Nothing, if there is nothing to show."""
        if not (tables := [table for table in tables if table.rows]) and not figures:
            return []
        self.write(f"{name}.sql", sql)
        self.write(f"{name}.csv", table_of(self.store.select(sql)).to_csv())
        if tables:
            self.write(f"{name}.tex", "\n".join(map(to_latex, tables)))
            self.write(f"{name}.md", "\n".join(map(to_markdown, tables)))
        return [Exhibit(name, sql, tables, figures)]

    def listing(self, listing: Listing) -> list[Exhibit]:
        table = table_of(self.store.select(listing.sql), listing.title)
        return self.exhibit(listing.name, listing.sql, [table])

    def plot(self, plot: Plot) -> list[Exhibit]:
        rows, tables, names = self.store.select(plot.sql), [], list[str]()
        for suffix, drawn in plot.draw(rows) if rows else ():
            if isinstance(drawn, Table):
                tables.append(drawn)
                continue
            name = re.sub(r"[^\w.]+", "-", f"{plot.name} {suffix}", flags=re.ASCII)[:120].strip("-")
            names.append(f"{name}-{len(names)}" if name in names else name)
            for kind in ("png", "svg", "pdf"):
                drawn.savefig(self.folder / f"{names[-1]}.{kind}")
                drawn.set_layout_engine("none")  # the first layout serves for all
        return self.exhibit(plot.name, plot.sql, tables, names)

    def suites(self) -> dict[str, list[Exhibit]]:
        found: dict[str, list[Exhibit]] = {suite: [] for suite in shipped("report")["pages"]}
        for row in self.store.select(_PROTOCOLS):
            suite, protocol = row["suite"], row["protocol"]
            sql = f"SELECT * FROM summary\nWHERE protocol = '{protocol}'\nORDER BY ALL\n"
            boards = leaderboards(self.store, [protocol])
            found[suite] += self.exhibit(f"{suite}-{protocol[:8]}", sql, boards)
        found["preference"] += self.listing(TABLE_1)
        scored = {suite: exhibits for suite, exhibits in found.items() if exhibits}
        for plot in PLOTS:
            suites = [suite for suite in scored if f"'{suite}'" in plot.sql]
            drawn = self.plot(plot) if suites else []
            for suite in suites:
                scored[suite] += drawn
        return scored

    def menu(self, name: str, choices: Iterable[browsers.Choice]) -> dict[str, str]:
        """Each data file, with its label."""
        labels = {}
        for number, choice in enumerate(choices, 1):
            self.write(path := f"data/{name}-{number}.js", choice.script)
            labels[path] = choice.label
        return labels

    def pages(self) -> None:
        words, (scores, gaps) = shipped("report")["pages"], overview.overview(self.store)
        summary = [
            *self.exhibit("overview", overview.SQL, [scores]),
            *self.plot(overview.FIGURE_1C),
        ]
        pages: dict[str, dict[str, Any]] = {
            "index": {"title": "Overview", "exhibits": summary, "gaps": gaps},
            **{f"suite-{s}": words[s] | {"exhibits": own} for s, own in self.suites().items()},
            "features": {
                "title": "Feature browser",
                "menu": self.menu("features", browsers.features(self.store)),
            },
            "generations": {
                "title": "Generations",
                "menu": self.menu("generations", browsers.generations(self.store)),
            },
            "runs": {
                "title": "Runs",
                "exhibits": [*self.plot(FIGURE_13), *self.listing(runs.RUNS)],
                "runs": runs.provenance(self.store),
            },
        }
        loader = PackageLoader(__package__)
        jinja = Environment(loader=loader, autoescape=True, undefined=StrictUndefined)
        jinja.filters["cell"] = cell_text
        shared = {
            "titles": {name: values["title"] for name, values in pages.items()},
            "made": f"TempBench {version('tempbench')} on {datetime.now(UTC):%Y-%m-%d %H:%M} UTC",
        }
        for name, values in pages.items():
            template = jinja.get_template("page.html" if "about" in values else f"{name}.html")
            self.write(f"{name}.html", template.render(shared | values, page=name))
        shutil.copytree(Path(__file__).parent / "assets", self.folder / "assets")


def write_report(store: Store, out: Path) -> None:
    """The site is made apart and then copied, so a failure leaves an earlier one as it was."""
    require(out.is_dir() or not out.exists(), f"{out} is a file. Give --out a folder.")
    with tempfile.TemporaryDirectory() as scratch, matplotlib.rc_context(STYLE):
        if not store.exists():
            with (store := Store(Path(scratch) / "store")).transaction():
                pass
        (draft := Path(scratch) / "site").mkdir()
        _Draft(store, draft).pages()
        publish(draft, out)
    log.info("Wrote the report. Open %s", (out / "index.html").absolute())
