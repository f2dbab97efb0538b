"""CSV and TSV tables. One that can be read in two ways is refused, with the line and the cause."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import chain, islice
from typing import NamedTuple

from stages.data.table import MissingColumn, Record, match, plain
from tempbench.errors import InputError
from tempbench.progress import log

TITLE_LINES = 20
SEPARATORS = ",;\t|"
QUOTING = (
    'Put double quotes around a text that starts with one, and write each " within it as "". '
    "Or save the file as JSON Lines."
)
_NEEDLESS_QUOTES = re.compile(r'(?<![^\t])"[^"\t]+"(?![^\t\n])')


class _Row(NamedTuple):
    where: str
    cells: list[str]
    lines: list[str]
    """The row as the file has it."""


def _cells(line: str, separator: str) -> list[str]:
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])


def _width(cells: list[str]) -> int:
    """The number of cells up to the last one that is filled."""
    return max((i for i, cell in enumerate(cells, 1) if cell.strip()), default=0)


def _header(name: str, top: list[str], usual: str, wanted: Sequence[str]) -> tuple[int, str]:
    """The first line that names the most wanted columns, and the separator that makes it do so."""

    def fit(candidate: tuple[int, str]) -> tuple[int, bool, int, int, bool]:
        number, separator = candidate
        cells = _cells(top[number], separator)
        named = len({plain(cell) for cell in cells} & {plain(column) for column in wanted})
        filled = sum(bool(cell.strip()) for cell in cells)
        return named, named > 0 or filled > 1, -number, filled, separator == usual

    number, separator = best = max(((n, s) for n in range(len(top)) for s in SEPARATORS), key=fit)
    # One name can be a row's value by chance, so then only narrower lines pass for a title.
    if fit(best)[0] == 1:
        width = _width(_cells(top[number], separator))
        for above, line in enumerate(top[:number], 1):
            cells = max(_cells(line, separator), _cells(line, usual), key=_width)
            if _width(cells) >= width:
                try:
                    match(wanted, cells, name)
                except MissingColumn as error:
                    raise MissingColumn(
                        f"{error} If line {number + 1} is the header, and not line {above}, "
                        "delete the lines above it."
                    ) from None
    return best


def _rows(name: str, lines: Iterable[str], skipped: int, sep: str, spaced: bool) -> Iterator[_Row]:
    """The rows that are not empty, from the lines that follow the first `skipped`."""
    taken: list[str] = []

    def take() -> Iterator[str]:
        for line in lines:
            taken.append(line)
            yield line

    reader = csv.reader(take(), delimiter=sep, skipinitialspace=spaced, strict=True)
    where = f"{name}, line {skipped + 1}"
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield _Row(where, cells, taken.copy())
            taken.clear()
            where = f"{name}, line {skipped + reader.line_num + 1}"
    except csv.Error as error:
        raise InputError(f"{where} is broken ({error}). {QUOTING}") from error


def _may_be_several(row: _Row, columns: int) -> bool:
    """Whether the lines of one quoted row would also be the rows of a TSV that has no quoting."""
    if len(row.lines) == 1:
        return False
    holds_rows = any("\t" in cell and "\n" in cell for cell in row.cells)
    return columns == 1 or (holds_rows and all("\t" in line for line in row.lines if line.strip()))


def _may_be_shifted(row: _Row, columns: int, padded: int | None, separator: str) -> bool:
    """Whether a row's extra cells may come from a bare separator within a text.

    Empty ones do not if the row quotes its separators, or all rows are padded to `padded` cells,
    unless a cell starts with a space, as the second half of a sentence would.
    """
    if len(row.cells) <= columns:
        return False
    if _width(row.cells) > columns or any(c.startswith(" ") and c.strip() for c in row.cells[1:]):
        return True
    is_quoted = any(separator in cell for cell in row.cells)
    return not (is_quoted or len(row.cells) == padded)


@cache  # a command reads its file several times
def _warn_of_dropped_quotes(name: str) -> None:
    log.warning(
        "Warning: %s has cells that are wholly in double quotes, and they are read without them. "
        "If the quotes belong to the text, save the file as CSV or JSON Lines.",
        name,
    )


def read_table(
    name: str, lines: Iterator[str], usual: str, wanted: Sequence[str]
) -> Iterator[Record]:
    """The wanted columns of each row. `usual` is the separator that the file's ending suggests."""
    if not (top := list(islice(lines, TITLE_LINES))):
        return
    skipped, separator = _header(name, top, usual, wanted)
    spaced = f"{separator} " in top[skipped]
    rows = _rows(name, chain(top[skipped:], lines), skipped, separator, spaced)
    if not (first := next(rows, None)):
        return
    header = first.cells
    places = {column: header.index(own) for column, own in match(wanted, header, name).items()}
    rows = (row for row in rows if row.cells != header)
    opening = list(islice(rows, TITLE_LINES))
    lengths = {len(row.cells) for row in opening}
    padded = min(lengths) if len(opening) > len(lengths) == 1 else None
    last, columns = max(places.values()), len(header)
    may_lack_quoting = separator == "\t" and '"' not in top[skipped]
    for row in chain(opening, rows):
        if may_lack_quoting and _NEEDLESS_QUOTES.search(row.lines[0]):
            _warn_of_dropped_quotes(name)
        if separator == "\t" and _may_be_several(row, columns):
            raise InputError(
                f"{row.where} opens a double quote that closes {len(row.lines) - 1} line(s) later, "
                "so these lines are either one row or, if the file has no quoting, several. Save "
                "it as CSV or JSON Lines."
            )
        if len(row.cells) <= last or _may_be_shifted(row, columns, padded, separator):
            raise InputError(
                f"{row.where} has {len(row.cells)} cells, but the header has {columns}. Put double "
                f"quotes around text that holds {separator!r} or a line break, and give each row "
                "as many cells as the header."
            )
        yield Record(row.where, {column: row.cells[i] or None for column, i in places.items()})
