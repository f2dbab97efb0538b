"""What all figures share: one colour for each architecture, and text that stays text."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from textwrap import fill
from typing import Any, NamedTuple

from matplotlib.figure import Figure
from matplotlib.font_manager import findfont, get_font

from stages.report.export import visible
from stages.table import Table
from tempbench.shipped import shipped

Row = dict[str, Any]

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
IMPORTED = "imported"
"""The `arch` of every run that another tool trained."""
SMOKE = "Smoke runs of under 1,000 steps: not for publication"


class Plot(NamedTuple):
    """Figures, or tables, drawn from one query."""

    name: str
    sql: str
    draw: Callable[[list[Row]], Iterator[tuple[str, Figure | Table]]]
    """Given at least one row, yields each figure with a suffix for its name, which may be empty."""


class Look(NamedTuple):
    label: str
    colour: str
    marker: str
    order: int


def look(arch: str) -> Look:
    table = shipped("locked_archs")
    if arch == IMPORTED:
        return Look("Imported", "#000000", "*", len(table))
    entry = table[arch]
    return Look(entry["label"], entry["colour"], entry["marker"], list(table).index(arch))


def drawable(text: str, longest: int = 400) -> str:
    """A user's text as a label. What the font would draw as an empty box becomes an escape."""
    font = get_font(findfont("DejaVu Sans"))
    text = "".join(c if font.get_char_index(ord(c)) else ascii(c)[1:-1] for c in visible(text))
    return text if len(text) <= longest else text[: longest - 1] + "…"


def without_smoke(rows: Sequence[Row]) -> list[Row]:
    """Smoke runs are drawn only if there is nothing else. `mark_smoke` then says so."""
    real = any(row["smoke"] is False for row in rows)
    return [row for row in rows if not (real and row["smoke"])]


def mark_smoke(figure: Figure, rows: Sequence[Row]) -> None:
    if any(row["smoke"] for row in rows):
        figure.suptitle(SMOKE, color="#D55E00")


def captioned(made: Figure | Table, about: str, rows: Sequence[Row]) -> Figure | Table:
    """With what its rows were measured on, and any warning of smoke runs."""
    if isinstance(made, Table):
        return replace(made, notes=[*made.notes, about, *[SMOKE] * any(r["smoke"] for r in rows)])
    text = fill(drawable(about, 800), int(17 * made.get_figwidth()))
    made.supxlabel(text, size=6.5, color=CONTROL_COLOUR)
    mark_smoke(made, rows)
    return made
