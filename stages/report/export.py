"""Tables for a paper or a README. Whatever a cell holds stays text."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from stages.table import Table

_LATEX = {
    **{c: f"\\{c}" for c in "#$%&_{}"},
    **{c: f"{{{c}}}" for c in "[*`"},  # they would join the \\ or ! before them
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "−": "$-$",
    "≥": r"$\geq$",
    "≤": r"$\leq$",
    "↑": r"$\uparrow$",
    "Δ": r"$\Delta$",
    "α": r"$\alpha$",
    "μ": r"$\mu$",
}


class Listing(NamedTuple):
    """A table that is one query's result."""

    name: str
    title: str
    sql: str


def table_of(rows: Sequence[dict[str, Any]], title: str = "") -> Table:
    return Table(list(rows[0]) if rows else [], [list(row.values()) for row in rows], title)


def visible(text: str) -> str:
    """On one line, with what cannot be printed written as an escape."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def cell_text(value: Any) -> str:
    text = "" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)
    return visible(text)


def to_latex(table: Table) -> str:
    """It needs the package booktabs."""

    def text(value: Any) -> str:
        return cell_text(value).translate(str.maketrans(_LATEX)).replace("--", "-{}-{}")

    head, *body = (" & ".join(map(text, row)) + r" \\" for row in (table.columns, *table.rows))
    caption = " ".join(map(text, [f"{table.title}."] * bool(table.title) + [*table.notes]))
    lines = [r"\begin{table}", r"\centering", *[rf"\caption{{{caption}}}"] * bool(caption)]
    lines += [rf"\begin{{tabular}}{{{'l' * len(table.columns)}}}", r"\toprule", head, r"\midrule"]
    return "\n".join([*lines, *body, r"\bottomrule", r"\end{tabular}", r"\end{table}", ""])


def to_markdown(table: Table) -> str:
    def text(value: Any) -> str:
        return re.sub(r"[\\`*_\[\]<>|$&~#]", r"\\\g<0>", cell_text(value).strip())

    rows = [map(text, table.columns), ["---"] * len(table.columns)]
    rows += [map(text, row) for row in table.rows]
    grid = "\n".join(f"| {' | '.join(row)} |" for row in rows)
    title = [f"**{text(table.title)}**"] * bool(table.title)
    return "\n\n".join([*title, grid, *map(text, table.notes)]) + "\n"
