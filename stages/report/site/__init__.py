"""`report --out`: a static site that opens from disk, with the query behind all that it shows."""

import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
from jinja2 import Environment, PackageLoader, StrictUndefined

from stages import descriptions
from stages.report import feature_figures, readouts
from stages.report.export import to_latex, to_markdown
from stages.report.features import TABLE_1
from stages.report.figure_2 import FIGURE_2
from stages.report.figure_13 import FIGURE_13
from stages.report.figures import STYLE, Plot
from stages.report.leaderboards import Leaderboard, each_leaderboard
from stages.report.poor_runs import POOR_RUNS_SQL, poor_runs_table
from stages.report.site import browsers, runs
from stages.report.site.generations import generations
from stages.report.site.overview import literal, overview
from stages.report.site.publish import publish
from stages.report.steering import backtracking, misalignment
from stages.report.variants import Variants
from stages.table import Listing, Table, cell_text, table_of
from store import Store
from tempbench.errors import require
from tempbench.evals.description import Metric
from tempbench.progress import log
from tempbench.shipped import shipped


def _listed(listing: Listing, *suites: str) -> Plot:
    return Plot(listing.name, suites, listing.sql, lambda rows: table_of(rows, listing.title))


PLOTS = [
    _listed(TABLE_1, "preference"),
    FIGURE_2,
    *readouts.PLOTS,
    *backtracking.PLOTS,
    *misalignment.PLOTS,
    *feature_figures.PLOTS,
]
"""The figures and tables of the suites' pages, which follow the leaderboards in this order."""
FORMATS = ("png", "svg", "pdf")


def _file_name(text: str) -> str:
    return re.sub(r"[^\w.]+", "-", text, flags=re.ASCII)[:120].strip("-")


def _meanings(leaderboards: Sequence[Leaderboard]) -> Table:
    """Tabulate what the suite declares of each metric and control that has a score."""
    metrics: dict[str, Metric] = {}
    controls: dict[str, str] = {}
    for description, rows, _ in leaderboards:
        scored = {row[column] for row in rows for column in ("metric", "control")}
        metrics |= {name: own for name, own in description.metrics.items() if name in scored}
        controls |= {name: own for name, own in description.controls.items() if name in scored}
    lines = [[name, metric.better, metric.meaning] for name, metric in metrics.items()]
    lines += [[f"control: {name}", "", meaning] for name, meaning in controls.items()]
    return Table(["name", "better", "meaning"], lines, "What the scores and controls mean")


class Exhibit(NamedTuple):
    """Tables or figures, with the query that they come from, in `name`.sql and `name`.csv."""

    name: str
    sql: str
    tables: Sequence[Table] = ()
    figures: Sequence[str] = ()

    @property
    def caption(self) -> str:
        number = self.name.replace("-", " ").capitalize() if re.search(r"\d", self.name) else ""
        return ": ".join(filter(None, [number, shipped("report")["captions"].get(self.name)]))


class _Draft:
    """Writes a store's site into an empty folder."""

    def __init__(self, store: Store, folder: Path) -> None:
        self.store, self.folder = store, folder
        self.variants, self.described = Variants(store), descriptions.load(store)

    def write(self, name: str, text: str) -> None:
        (self.folder / name).parent.mkdir(exist_ok=True)
        (self.folder / name).write_text(text, "utf-8")

    def exhibit(
        self, name: str, sql: str, tables: Sequence[Table], figures: Sequence[str] = ()
    ) -> list[Exhibit]:
        """Write an exhibit's files and return it, or return no exhibit if it would be empty."""
        if not (tables := [table for table in tables if table.rows]) and not figures:
            return []
        self.write(f"{name}.sql", sql)
        self.write(f"{name}.csv", table_of(self.store.select(sql)).to_csv())
        if tables:
            self.write(f"{name}.tex", "\n".join(map(to_latex, tables)))
            self.write(f"{name}.md", "\n".join(map(to_markdown, tables)))
        return [Exhibit(name, sql, tables, figures)]

    def plot(self, plot: Plot) -> list[Exhibit]:
        tables, names = [], list[str]()
        for suffix, drawn in plot.render(self.variants.select(plot.sql)):
            if isinstance(drawn, Table):
                tables.append(drawn)
                continue
            name = _file_name(f"{plot.name} {suffix}")
            names.append(f"{name}-{len(names)}" if name in names else name)
            for kind in FORMATS:
                drawn.savefig(self.folder / f"{names[-1]}.{kind}")
                drawn.set_layout_engine("none")  # the first layout serves for all
        return self.exhibit(plot.name, plot.sql, tables, names)

    def suite_pages(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """Yield the name and the template's values of a page for each suite that has scores."""
        found = list(each_leaderboard(self.variants, self.described))
        scored = {own.description.name for own in found}
        drawn = [(plot, self.plot(plot)) for plot in PLOTS if scored.intersection(plot.suites)]
        for suite in dict.fromkeys(d.name for d in self.described if d.name in scored):
            described = [d for d in self.described if d.name == suite]
            leaderboards = [own for own in found if own.description.name == suite]
            by_protocol: dict[str, list[Table]] = {}
            for own in leaderboards:
                by_protocol.setdefault(own.rows[0]["protocol"], []).extend(own.tables)
            rankings = []
            for protocol, tables in by_protocol.items():
                sql = f"SELECT * FROM summary\nWHERE protocol = {literal(protocol)}\nORDER BY ALL\n"
                rankings += self.exhibit(_file_name(f"{suite}-{protocol[:8]}"), sql, tables)
            values = {
                "title": described[0].title,
                "about": " ".join(d.about for d in described),
                "leaderboards": rankings,
                "meanings": _meanings(leaderboards),
                "exhibits": [e for plot, own in drawn if suite in plot.suites for e in own],
            }
            yield _file_name(f"suite-{suite}"), values

    def menu(self, name: str, choices: Iterable[browsers.Choice]) -> list[browsers.Entry]:
        return browsers.write_menu(name, choices, self.write)

    def pages(self) -> None:
        scores, figure, gaps = overview(self.store, self.variants, self.described)
        summary = [*self.exhibit("overview", figure.sql, [scores]), *self.plot(figure)]
        summary += self.exhibit("poor-runs", POOR_RUNS_SQL, poor_runs_table(self.store))
        pages: dict[str, dict[str, Any]] = {
            "index": {"title": "Overview", "exhibits": summary, "gaps": gaps},
            **dict(self.suite_pages()),
            "features": {
                "title": "Feature browser",
                "menu": self.menu("features", browsers.features(self.store, self.variants)),
            },
            "generations": {
                "title": "Generations",
                "menu": self.menu("generations", generations(self.store)),
            },
            "runs": {
                "title": "Runs",
                "exhibits": [*self.plot(FIGURE_13), *self.plot(_listed(runs.RUNS))],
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
            template = jinja.get_template("suite.html" if "about" in values else f"{name}.html")
            self.write(f"{name}.html", template.render(shared | values, page=name))
        shutil.copytree(Path(__file__).parent / "assets", self.folder / "assets")


def write_report(store: Store, out: Path) -> None:
    """Write the site into `out`. It is made apart first, so a failure spoils no earlier one."""
    require(out.is_dir() or not out.exists(), f"{out} is a file. Give --out a folder.")
    with tempfile.TemporaryDirectory() as scratch, matplotlib.rc_context(STYLE):
        if not store.exists():
            with (store := Store(Path(scratch) / "store")).transaction():
                pass
        (draft := Path(scratch) / "site").mkdir()
        _Draft(store, draft).pages()
        publish(draft, out)
    log.info("Wrote the report. Open %s", (out / "index.html").absolute())
