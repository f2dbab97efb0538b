"""Reading the questions, problems or traces that a study starts from."""

from collections.abc import Sequence
from typing import NamedTuple

from stages.data import Data, open_data
from stages.settings import make_key
from tempbench.errors import InputError, require
from tempbench.progress import log

ID_COLUMNS = ("question_id", "unique_id", "id")


class Questions(NamedTuple):
    data: Data
    rows: list[dict[str, str]]
    """The columns asked for, and `question_id`."""

    @property
    def contents(self) -> str:
        return make_key(self.rows)


def _has(data: Data, columns: Sequence[str]) -> bool:
    try:
        return next(data.records(columns), None) is not None
    except InputError:
        return False


def read_questions(source: str, columns: Sequence[str], distinct: bool = True) -> Questions:
    """A row's id is its `question_id`, `unique_id` or `id`, or else a hash of its first column."""
    data, skipped = open_data(source), 0
    own_id = next(([name] for name in ID_COLUMNS if _has(data, [*columns, name])), [])
    rows, seen = [], dict[str, str]()
    for record in data.records([*columns, *own_id]):
        row = {name: record.text(name).strip() for name in (*columns, *own_id)}
        if not any(row.values()):
            skipped += 1
            continue
        for name, text in row.items():
            require(text, f"{record.where} has no {name}. Fill it in, or remove the row.")
        name = row.pop(own_id[0]) if own_id else make_key(row[columns[0]])[:8]
        require(
            not distinct or name not in seen,
            f"{record.where} repeats the question of {seen.get(name)}. Remove one.",
        )
        seen[name] = record.where
        rows.append(row | {"question_id": name})
    if skipped:
        log.info("Skipped %d empty rows of %s.", skipped, data.label)
    require(rows, f"{data.label} has no row with a {columns[0]}. Choose another file.")
    return Questions(data, rows)
