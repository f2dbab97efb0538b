"""Tables for a paper or a README. Whatever a cell holds stays text."""

import re
from typing import Any

from stages.table import Table, cell_text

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


def to_latex(table: Table) -> str:
    """Write a LaTeX table, which needs the package booktabs."""

    def text(value: Any) -> str:
        return cell_text(value).translate(str.maketrans(_LATEX)).replace("--", "-{}-{}")

    head, *body = (" & ".join(map(text, row)) + r" \\" for row in (table.columns, *table.rows))
    lines = [r"\begin{table}", r"\centering"]
    if caption := [f"{table.title}.", *table.notes] if table.title else table.notes:
        lines.append(rf"\caption{{{' '.join(map(text, caption))}}}")
    lines += [rf"\begin{{tabular}}{{{'l' * len(table.columns)}}}", r"\toprule", head, r"\midrule"]
    return "\n".join([*lines, *body, r"\bottomrule", r"\end{tabular}", r"\end{table}", ""])


def to_markdown(table: Table) -> str:
    def text(value: Any) -> str:
        return re.sub(r"[\\`*_\[\]<>|$&~#]", r"\\\g<0>", cell_text(value).strip())

    rows = [map(text, table.columns), ["---"] * len(table.columns)]
    rows += [map(text, row) for row in table.rows]
    grid = "\n".join(f"| {' | '.join(row)} |" for row in rows)
    title = [f"**{text(table.title)}**"] if table.title else []
    return "\n\n".join([*title, grid, *map(text, table.notes)]) + "\n"
