"""What all figures share: how rows become labelled series, and text that stays text."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from operator import itemgetter
from textwrap import fill
from typing import Any, NamedTuple

from matplotlib.figure import Figure
from matplotlib.font_manager import findfont, get_font

from stages.report.leaderboards import COMPARABLE, measured_on
from stages.report.variants import Row, Style, poor_run_notes, variant_names
from stages.table import Table, visible

STYLE: dict[Any, Any] = {
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlesize": 10,
    "figure.constrained_layout.use": True,
    "font.size": 9,
    "legend.fontsize": 8,
    "legend.frameon": False,
    "pdf.fonttype": 42,
    "savefig.dpi": 200,
    "text.parse_math": False,
}
CONTROL_COLOUR = "#555555"
CONTROL_STYLE = Style(10**6, "", CONTROL_COLOUR, "x")
DASHES = ("-", "-.", (0, (5, 1)), (0, (3, 1, 1, 1, 1, 1)))
SMOKE = "Smoke runs of under 1,000 steps: not for publication"

Parts = Iterable[tuple[str, list[Row]]]
"""The rows of each figure, with a suffix for its file's name, which may be empty."""


class Plot(NamedTuple):
    """Figures, or tables, drawn from one query."""

    name: str
    suites: Sequence[str]
    """The suites on whose pages it stands."""
    sql: str
    draw: Callable[[list[Row]], Figure | Table]
    split: Callable[[list[Row]], Parts] = lambda rows: [("", rows)]

    def render(self, rows: list[Row]) -> Iterator[tuple[str, Figure | Table]]:
        """Yield each figure or table with its suffix, and a warning of smoke or poor runs."""
        for suffix, own in self.split(rows) if rows else ():
            made, warnings = self.draw(own), poor_run_notes(own)
            if any(row.get("smoke") for row in own):
                warnings.insert(0, SMOKE)
            if isinstance(made, Table):
                made = replace(made, notes=[*made.notes, *warnings])
            elif warnings:
                width = max(len(SMOKE), int(10 * made.get_figwidth()))
                lines = (fill(drawable(warning, 200), width) for warning in warnings)
                made.suptitle("\n".join(lines), color="#D55E00")
            yield suffix, made


class Series(NamedTuple):
    """The rows of a variant, of a variant's control, or of a control that needs no dictionary."""

    label: str
    style: Style
    variant: str | None
    control: str | None
    rows: list[Row]

    def where(self, metric: str) -> list[Row]:
        return [row for row in self.rows if row["metric"] == metric]


def drawable(text: str, longest: int = 400) -> str:
    """Make a user's text a label. What the font would draw as an empty box becomes an escape."""
    font = get_font(findfont("DejaVu Sans"))
    text = "".join(c if font.get_char_index(ord(c)) else ascii(c)[1:-1] for c in visible(text))
    if text.startswith("_"):  # a legend would leave it out
        text = f" {text}"
    return text if len(text) <= longest else text[: longest - 1] + "…"


def series(rows: Sequence[Row], by_seed: bool = False) -> list[Series]:
    """Group rows by variant and control, and perhaps by seed, in the order of architectures."""
    names = variant_names(rows, brief=True)
    by_seed = by_seed and len({row["seed"] for row in rows} - {None}) > 1
    found: dict[object, Series] = {}
    for row in rows:
        variant, control = row["variant"], row.get("control")
        seed = row["seed"] if by_seed else None
        if (key := (variant, control, seed)) not in found:
            name = names.get(variant) if seed is None else f"{names[variant]} seed {seed}"
            words = filter(None, [name, "random direction" if control == "random" else control])
            style = row["dictionary"].style if variant else CONTROL_STYLE
            found[key] = Series(drawable(", ".join(words)), style, variant, control, [])
        found[key].rows.append(row)
    return sorted(found.values(), key=lambda s: s.style.order)


def whisker(row: Row) -> list[list[float]]:
    """Return the range over seeds of a row of `summary`, as matplotlib takes an error bar."""
    return [[max(0, row["mean"] - row["low"])], [max(0, row["high"] - row["mean"])]]


def best_variants(rows: Iterable[Row], lower: bool = False) -> dict[Style, Row]:
    """Pick each architecture's best mean. An imported or wrapped dictionary stands by itself."""
    own = sorted((r for r in rows if not r["control"]), key=itemgetter("mean"), reverse=lower)
    return dict(sorted({row["dictionary"].style: row for row in own}.items()))


def grouped(rows: Iterable[Row], *columns: str) -> list[list[Row]]:
    """Split sorted rows by some columns. A group keeps smoke runs only if it has no other runs."""
    groups = []
    for _, group in groupby(rows, itemgetter(*columns)):
        own = list(group)
        real = any(row["smoke"] is False for row in own)
        groups.append([row for row in own if not (real and row["smoke"])])
    return [own for own in groups if any(r["variant"] and not r.get("control") for r in own)]


def leaderboard_plot(
    name: str, suite: str, sql: str, draw: Callable[[list[Row]], Figure | Table], suffix: str
) -> Plot:
    """Draw once for each set of comparable scores, and say below what they were measured on.

    `suffix` is a format string over a row. It tells the files apart if there are several.
    """

    def split(rows: list[Row]) -> Parts:
        groups = grouped(rows, *COMPARABLE)
        for own in groups:
            named = len(groups) > 1 or own[0]["data"].startswith("PARTIAL")
            yield suffix.format(**own[0]) if named else "", own

    def captioned(rows: list[Row]) -> Figure | Table:
        made, about = draw(rows), f"{suite}: {measured_on(rows[0])}."
        if seeds := sorted({row["seeds"] for row in rows if row["variant"] and "seeds" in row}):
            several = f" Means over {' or '.join(map(str, seeds))} seeds, with their range."
            about += " One seed." if seeds == [1] else several
        if isinstance(made, Table):
            return replace(made, notes=[*made.notes, about])
        text = fill(drawable(about, 800), int(17 * made.get_figwidth()))
        made.supxlabel(text, size=6.5, color=CONTROL_COLOUR)
        return made

    return Plot(name, [suite], sql, captioned, split)
