"""Local files, as scripts, spreadsheets and people save them."""

import csv
import json
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path

from stages.data.table import Record, match, pick, plain
from tempbench.errors import InputError, require

MAX_LINE = 16_000_000
"""Characters in a line, or in a cell of a table."""
TITLE_LINES = 20
SEPARATORS = ",;\t|"
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")


def lines(path: Path) -> Iterator[str]:
    """The file's lines, with any kind of line end as a newline."""
    with path.open(encoding="utf-8", errors="surrogateescape") as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE + 1), ""), 1):
            if _NOT_TEXT.search(line):
                raise InputError(
                    f"{path}, line {number} is not UTF-8 text, or holds a NUL. Save the file as "
                    'UTF-8 (in a spreadsheet, "CSV UTF-8").'
                )
            if len(line) > MAX_LINE:
                raise InputError(
                    f"{path}, line {number} is longer than the limit of {MAX_LINE:,} characters. "
                    "Put each row on a line of its own."
                )
            yield line.removeprefix("\ufeff")  # joined files have a byte-order mark each


def _json_lines(path: Path, wanted: Sequence[str]) -> Iterator[Record]:
    for number, line in enumerate(lines(path), 1):
        if not line.strip():
            continue
        where, fix = f"{path}, line {number}", "Each line must hold one whole object, as {...}."
        try:
            row = json.loads(line, strict=False)
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", error)
            raise InputError(f"{where} is not valid JSON ({cause}). {fix}") from error
        require(isinstance(row, dict), f"{where} is not a JSON object. {fix}")
        yield pick(row, wanted, where)


def _header(path: Path, top: list[str], wanted: Sequence[str]) -> tuple[int, str]:
    """The first line that names the most wanted columns, and the separator that makes it do so."""
    usual = "\t" if path.suffix.lower() == ".tsv" else ","

    def fit(candidate: tuple[int, str]) -> tuple[int, bool, int, int, bool]:
        number, separator = candidate
        cells = next(csv.reader([top[number]], delimiter=separator, skipinitialspace=True), [])
        named = len({plain(cell) for cell in cells} & {plain(column) for column in wanted})
        filled = sum(bool(cell.strip()) for cell in cells)
        return named, named > 0 or filled > 1, -number, filled, separator == usual

    return max(((n, s) for n in range(len(top)) for s in SEPARATORS), key=fit)


def _table(path: Path, wanted: Sequence[str]) -> Iterator[Record]:
    csv.field_size_limit(MAX_LINE)
    rest = lines(path)
    if not (top := list(islice(rest, TITLE_LINES))):
        return
    skipped, separator = _header(path, top, wanted)
    spaced = f"{separator} " in top[skipped]
    reader = csv.reader(
        chain(top[skipped:], rest), delimiter=separator, skipinitialspace=spaced, strict=True
    )
    where = f"{path}, line {skipped + 1}"
    try:
        header = next(reader)
        places = {c: header.index(name) for c, name in match(wanted, header, str(path)).items()}
        while True:
            where = f"{path}, line {skipped + reader.line_num + 1}"
            if (cells := next(reader, None)) is None:
                return
            if not any(cell.strip() for cell in cells) or cells == header:
                continue
            if len(cells) <= max(places.values()) or any(c.strip() for c in cells[len(header) :]):
                raise InputError(
                    f"{where} has {len(cells)} cells, but the header has {len(header)}. Put "
                    f"double quotes around text that holds {separator!r} or a line break."
                )
            yield Record(where, {column: cells[i] or None for column, i in places.items()})
    except csv.Error as error:
        raise InputError(f"{where} is broken ({error}). Check its double quotes.") from error


def _parquet(path: Path, wanted: Sequence[str]) -> Iterator[Record]:
    import pyarrow
    from pyarrow.parquet import ParquetFile

    try:
        with ParquetFile(path) as file:
            columns = list(set(match(wanted, file.schema_arrow.names, str(path)).values()))
            batches = file.iter_batches(256, columns=columns)
            for number, row in enumerate(chain.from_iterable(b.to_pylist() for b in batches), 1):
                yield pick(row, wanted, f"{path}, row {number}")
    except pyarrow.ArrowException as error:
        raise InputError(f"{path} is not a readable Parquet file: {error}") from error


def _text(path: Path, wanted: Sequence[str]) -> Iterator[Record]:
    for number, line in enumerate(lines(path), 1):
        if line.strip():
            yield pick({"text": line.rstrip()}, wanted, f"{path}, line {number}")


READERS: dict[str, Callable[[Path, Sequence[str]], Iterator[Record]]] = {
    ".jsonl": _json_lines,
    ".ndjson": _json_lines,
    ".json": _json_lines,
    ".csv": _table,
    ".tsv": _table,
    ".parquet": _parquet,
    ".txt": _text,
}
