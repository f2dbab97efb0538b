"""Connections to the DuckDB file, and its migrations."""

import math
import shutil
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

import duckdb
from filelock import FileLock

FILE = "tempbench.duckdb"
PATIENCE_SECONDS = 10
Connection = duckdb.DuckDBPyConnection
_FILE_FAULTS = (
    duckdb.IOException,
    duckdb.TransactionException,
    duckdb.FatalException,
    duckdb.Error,
)
"""A wrong checksum raises the bare base class."""


class StoreError(Exception):
    """Something about the store that the user can fix. The message says how."""


@cache
def _migrations() -> list[str]:
    folder = files("store") / "migrations"
    return [file.read_text() for file in sorted(folder.iterdir(), key=lambda file: file.name)]


@cache
def _engine() -> Connection:
    """Attaching the file to a running DuckDB is several times as quick as starting one on it."""
    return duckdb.connect(config={"threads": 1})


@contextmanager
def _attached(path: Path, write: bool) -> Iterator[Connection]:
    alias, quoted = f"store_{uuid.uuid4().hex}", str(path.absolute()).replace("'", "''")
    # Without the pinned version, a file made by a new DuckDB would not open in an older one.
    mode = "STORAGE_VERSION 'v1.0.0'" if write else "READ_ONLY"
    with _engine().cursor() as outer:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while True:
            try:
                outer.execute(f"ATTACH '{quoted}' AS {alias} ({mode})")
                break
            except duckdb.IOException as error:
                # A program other than TempBench has the file open, perhaps only for a moment.
                if "set lock" not in str(error) or time.monotonic() > deadline:
                    raise
                time.sleep(0.1)
        try:
            with outer.cursor() as db:
                db.execute(f"USE {alias}; BEGIN")
                yield db
                db.commit()
        finally:
            outer.execute(f"DETACH {alias}")


def _version(db: Connection) -> int:
    [(version,)] = db.execute("SELECT count(*) FROM migrations").fetchall()
    return int(version)


def _migrate(path: Path) -> None:
    with _attached(path, write=True) as db:
        db.execute("CREATE TABLE IF NOT EXISTS migrations (number INTEGER NOT NULL)")
        done = _version(db)
        for number, script in enumerate(_migrations()[done:], done + 1):
            db.execute(f"{script}; INSERT INTO migrations VALUES ({number})")


def _create(path: Path) -> None:
    partial = path.with_suffix(".partial")
    for leftover in path.parent.glob(partial.name + "*"):
        leftover.unlink()
    _migrate(partial)
    partial.replace(path)


def _is_current(db: Connection, root: Path) -> bool:
    version, known = _version(db), len(_migrations())
    if version > known:
        raise StoreError(
            f"The store in {root} is from a newer TempBench (schema {version}; this one "
            f"knows {known}). Upgrade TempBench to open it."
        )
    return version == known


@contextmanager
def _locked(root: Path, create: bool) -> Iterator[Path]:
    """The file, to this process alone. DuckDB admits only one, so keep it short."""
    path = root / FILE
    if not create and not path.exists():
        raise StoreError(
            f"There is no store in {root}. Name one with --store, or start one with "
            "`tempbench cache` or `tempbench run demo`."
        )
    root.mkdir(parents=True, exist_ok=True)
    with FileLock(root / "store.lock"):
        try:
            if not path.exists():
                _create(path)
            yield path
        except duckdb.Error as error:
            if type(error) not in _FILE_FAULTS:
                raise
            _engine.cache_clear()
            raise StoreError(
                f"Cannot use {path}: {error}\nClose any other program that has it open, and "
                "check that the disk has room. If the file is damaged, restore it from a copy."
            ) from error


@contextmanager
def connect(root: Path, write: bool = False) -> Iterator[Connection]:
    """One transaction, on the current schema."""
    with _locked(root, create=write) as path:
        with _attached(path, write) as db:
            if _is_current(db, root):
                yield db
                return
        _migrate(path)
        with _attached(path, write) as db:
            yield db


@contextmanager
def read_apart(root: Path) -> Iterator[Connection]:
    """A read-only connection in a DuckDB of its own, whose settings touch no other."""
    with connect(root):  # migrates
        pass
    with _locked(root, create=False) as path, duckdb.connect(path, read_only=True) as db:
        yield db


def copy(path: Path, root: Path) -> None:
    """Copy a store's file into the empty folder `root`, without writing anything beside it."""
    try:
        # While it is attached, no other process can be halfway through a write.
        with _attached(path, write=False) as db:
            _is_current(db, path.parent)
            if (log := Path(f"{path}.wal")).exists():
                shutil.copyfile(log, root / f"{FILE}.wal")
            shutil.copyfile(path, root / FILE)
    except duckdb.Error as error:
        raise StoreError(
            f"Cannot read {path} as a TempBench store: {error}\nClose any program that has it "
            "open, or copy it again."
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
