"""Users' own SQL, which can read the store and nothing else."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import duckdb

from store.database import Connection, StoreError, read_apart

# A read-only connection can still read and write other files. The order matters: while there is
# a temporary directory, COPY may write into it.
_SEAL = """
SET temp_directory = '';
SET autoinstall_known_extensions = false;
SET enable_external_access = false;
SET lock_configuration = true;
"""
_VIEWS = "SELECT view_name FROM duckdb_views() WHERE NOT internal ORDER BY 1"


class Result(NamedTuple):
    columns: list[str]
    rows: list[tuple[Any, ...]]


@contextmanager
def _executed(root: Path, sql: str) -> Iterator[Connection]:
    with read_apart(root) as db:
        views = ", ".join(name for (name,) in db.execute(_VIEWS).fetchall())
        db.execute(_SEAL)
        try:
            if not db.extract_statements(sql):
                raise StoreError(f"The query is empty. The views are {views}.")
            yield db.execute(sql)
        except duckdb.Error as error:
            raise StoreError(
                f"{error}\nQueries can only read the store. Its views are {views}; "
                "DESCRIBE lists the columns of one."
            ) from error


def query(root: Path, sql: str) -> Result:
    """The result of the last statement in `sql`."""
    with _executed(root, sql) as cursor:
        return Result([column[0] for column in cursor.description], cursor.fetchall())


def data_frame(root: Path, sql: str) -> Any:
    """The same, as a pandas DataFrame."""
    with _executed(root, sql) as cursor:
        return cursor.df()
