"""Connections to the DuckDB file, and its migrations."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.resources import files
from pathlib import Path
from typing import Any

import duckdb
from filelock import FileLock

FILE = "tempbench.duckdb"
Connection = duckdb.DuckDBPyConnection

# Without this pin, a file made by a new DuckDB could not be opened by an older one.
_WRITING: dict[str, Any] = {"storage_compatibility_version": "v1.0.0", "threads": 1}


class StoreError(Exception):
    """Something about the store that the user can mend. The message says how."""


def _migrations() -> list[str]:
    folder = files("store") / "migrations"
    return [file.read_text() for file in sorted(folder.iterdir(), key=lambda file: file.name)]


def _version(db: Connection) -> int:
    [(version,)] = db.execute("SELECT count(*) FROM migrations").fetchall()
    return int(version)


def _migrate(path: Path) -> None:
    with duckdb.connect(path, config=_WRITING) as db:
        db.begin()
        db.execute("CREATE TABLE IF NOT EXISTS migrations (number INTEGER NOT NULL)")
        done = _version(db)
        for number, script in enumerate(_migrations()[done:], done + 1):
            db.execute(f"{script}; INSERT INTO migrations VALUES ({number})")
        db.commit()


def _create(path: Path) -> None:
    partial = path.with_suffix(".partial")
    for leftover in path.parent.glob(partial.name + "*"):
        leftover.unlink()
    _migrate(partial)
    partial.replace(path)


def _open(path: Path, write: bool) -> Connection:
    db = duckdb.connect(path, read_only=not write, config=_WRITING if write else {})
    version, known = _version(db), len(_migrations())
    if version == known:
        return db
    db.close()
    if version > known:
        raise StoreError(
            f"The store in {path.parent} is from a newer TempBench (schema {version}; this one "
            f"knows {known}). Upgrade TempBench to open it."
        )
    _migrate(path)
    return _open(path, write)


@contextmanager
def connect(root: Path, write: bool = False) -> Iterator[Connection]:
    """One transaction. DuckDB admits one process at a time, so keep it short."""
    path = root / FILE
    if not write and not path.exists():
        raise StoreError(
            f"There is no store in {root}. Name one with --store, or start one with "
            "`tempbench cache` or `tempbench run demo`."
        )
    root.mkdir(parents=True, exist_ok=True)
    with FileLock(root / "store.lock"):
        try:
            if not path.exists():
                _create(path)
            with _open(path, write) as db:
                db.begin()
                yield db
                db.commit()
        except (duckdb.IOException, duckdb.TransactionException, duckdb.FatalException) as error:
            raise StoreError(
                f"Cannot use {path}: {error}\nClose any other program that has it open, and "
                "check that the disk has room."
            ) from error


def select(db: Connection, sql: str, parameters: Sequence[object] = ()) -> list[dict[str, Any]]:
    cursor = db.execute(sql, parameters or None)
    columns = [column[0] for column in cursor.description]
    return [dict(zip(columns, row, strict=True)) for row in cursor.fetchall()]


def insert(db: Connection, table: str, rows: Sequence[Mapping[str, Any]]) -> None:
    """Add rows that all have the same columns. NaN is stored as no value."""
    if not rows:
        return
    columns = {
        name: [
            None if isinstance(r[name], float) and math.isnan(r[name]) else r[name] for r in rows
        ]
        for name in rows[0]
    }
    selected = ", ".join(f'unnest(?) AS "{name}"' for name in columns)
    db.execute(f"INSERT INTO {table} BY NAME SELECT {selected}", list(columns.values()))
