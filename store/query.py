"""Users' own SQL, which can read the store and nothing else."""

from pathlib import Path
from typing import Any, NamedTuple

import duckdb

from store.database import StoreError, read_apart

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


def query(root: Path, sql: str) -> Result:
    """The result of the last statement in `sql`."""
    with read_apart(root) as db:
        views = ", ".join(name for (name,) in db.execute(_VIEWS).fetchall())
        db.execute(_SEAL)
        try:
            if not db.extract_statements(sql):
                raise StoreError(f"The query is empty. The views are {views}.")
            cursor = db.execute(sql)
            return Result([column[0] for column in cursor.description], cursor.fetchall())
        except duckdb.Error as error:
            raise StoreError(
                f"{error}\nQueries can only read the store. Its views are {views}; "
                "DESCRIBE lists the columns of one."
            ) from error
