"""`report --out`: a static site that opens from disk, with the query behind all that it shows."""

import shutil
import tempfile
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined

from stages.progress import log
from stages.report.export import Listing, cell_text, table_of, to_latex, to_markdown
from stages.report.feature_figures import TABLE_1
from stages.report.figures import Plot
from stages.report.folder import PLOTS, write_figures
from stages.report.leaderboards import BOARDS, leaderboards
from stages.report.site import browsers, overview, training
from stages.report.site.publish import publish
from stages.report.table import Table
from store import Store
from tempbench.errors import require

LISTINGS = {"preference": [TABLE_1]}

_PROTOCOLS = (
    "SELECT DISTINCT suite, model, data, settings, judge, protocol FROM summary ORDER BY ALL"
)


class Exhibit(NamedTuple):
    """Tables or figures, with the query that they come from, in `name`.sql and `name`.csv."""

    name: str
    sql: str
    tables: Sequence[Table] = ()
    figures: Sequence[str] = ()


class _Draft:
    def __init__(self, store: Store, folder: Path) -> None:
        self.store, self.folder = store, folder

    def write(self, name: str, text: str) -> None:
        (self.folder / name).parent.mkdir(exist_ok=True)
        (self.folder / name).write_text(text, "utf-8")

    def tables(self, name: str, sql: str, tables: Sequence[Table]) -> Exhibit:
        self.write(f"{name}.sql", sql)
        self.write(f"{name}.csv", table_of(self.store.select(sql)).to_csv())
        self.write(f"{name}.tex", "\n".join(map(to_latex, tables)))
        self.write(f"{name}.md", "\n".join(map(to_markdown, tables)))
        return Exhibit(name, sql, tables)

    def listing(self, listing: Listing) -> list[Exhibit]:
        table = table_of(self.store.select(listing.sql), listing.title)
        return [self.tables(listing.name, listing.sql, [table])] if table.rows else []

    def figures(self, plot: Plot) -> list[Exhibit]:
        names = write_figures(self.store, plot, self.folder)
        return [Exhibit(plot.name, plot.sql, figures=names)] if names else []

    def suites(self) -> dict[str, list[Exhibit]]:
        """A figure goes with the suites that its query names; if it names none, with `other`."""
        found: dict[str, list[Exhibit]] = {suite: [] for suite in [*BOARDS, "other"]}
        for row in self.store.select(_PROTOCOLS):
            suite, protocol = row["suite"], row["protocol"]
            sql = f"SELECT * FROM summary\nWHERE protocol = '{protocol}'\nORDER BY ALL\n"
            boards = leaderboards(self.store, [protocol])
            found[suite].append(self.tables(f"{suite}-{protocol[:8]}", sql, boards))
        for suite, listings in LISTINGS.items():
            found[suite] += [exhibit for own in listings for exhibit in self.listing(own)]
        for plot in PLOTS:
            drawn = self.figures(plot)
            for suite in [suite for suite in BOARDS if f"'{suite}'" in plot.sql] or ["other"]:
                found[suite] += drawn
        return {suite: exhibits for suite, exhibits in found.items() if exhibits}

    def menu(self, name: str, choices: Iterable[browsers.Choice]) -> dict[str, str]:
        """Each data file, with its label."""
        labels = {}
        for number, choice in enumerate(choices, 1):
            self.write(path := f"data/{name}-{number}.js", choice.script)
            labels[path] = choice.label
        return labels

    def pages(self) -> None:
        suites, (scores, gaps) = self.suites(), overview.overview(self.store)
        summary = [self.tables("overview", overview.SQL, [scores])] if scores.rows else []
        curves = [*self.figures(training.CURVES), *self.listing(training.RUNS)]
        pages: dict[str, tuple[str, str, dict[str, Any]]] = {
            "index": (
                "Overview",
                "index",
                {"exhibits": [*summary, *self.figures(overview.FIGURE_1C)], "gaps": gaps},
            ),
            **{f"suite-{s}": (s.title(), "page", {"exhibits": own}) for s, own in suites.items()},
            "runs": ("Runs", "runs", {"exhibits": curves, "runs": training.provenance(self.store)}),
            "features": (
                "Feature browser",
                "features",
                {"menu": self.menu("features", browsers.features(self.store))},
            ),
            "generations": (
                "Generations",
                "generations",
                {"menu": self.menu("generations", browsers.generations(self.store))},
            ),
        }
        loader = PackageLoader(__package__)
        jinja = Environment(loader=loader, autoescape=True, undefined=StrictUndefined)
        jinja.filters["cell"] = cell_text
        shared = {
            "titles": {name: title for name, (title, *_) in pages.items()},
            "made": f"TempBench {version('tempbench')} on {datetime.now(UTC):%Y-%m-%d %H:%M} UTC",
        }
        for name, (_, template, values) in pages.items():
            page = jinja.get_template(f"{template}.html").render(shared | values, page=name)
            self.write(f"{name}.html", page)
        shutil.copytree(Path(__file__).parent / "assets", self.folder / "assets")


def write_report(store: Store, out: Path) -> None:
    """The site is made apart and then copied, so a failure leaves an earlier one as it was."""
    require(out.is_dir() or not out.exists(), f"{out} is a file. Give --out a folder.")
    with tempfile.TemporaryDirectory() as scratch:
        if not store.exists():
            with (store := Store(Path(scratch) / "store")).transaction():
                pass
        (draft := Path(scratch) / "site").mkdir()
        _Draft(store, draft).pages()
        publish(draft, out)
    log.info("Wrote the report. Open %s", (out / "index.html").absolute())
