"""Which work a store holds, which process is doing it, and how it ended."""

import difflib
import json
import logging
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import fields, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeVar
from uuid import uuid4

from filelock import FileLock, Timeout

from store import database
from store.database import Connection, StoreError
from store.metadata import KINDS, Metadata, ModelMetadata
from store.records import Outcome, Request, Tables, Work

log = logging.getLogger("tempbench")
M = TypeVar("M", bound=Metadata)

_NEXT_ASKED = "(SELECT coalesce(max(asked), 0) + 1 FROM work)"
_COLUMNS = ", ".join(field.name for field in fields(Work) if field.name != "metadata")


def _from_row(row: dict[str, Any]) -> Work[Any]:
    metadata = KINDS.get(row.pop("kind"), Metadata).from_json(row.pop("facts"))
    decoded = {name: json.loads(row[name]) for name in ("config", "inputs")}
    return Work(**row | decoded, metadata=metadata)


class Store:
    """A store's folder. Nothing is written until some work starts."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._in_use: dict[str, FileLock] = {}

    def exists(self) -> bool:
        return (self.root / database.FILE).exists()

    def transaction(self) -> AbstractContextManager[Connection]:
        return database.connect(self.root, write=True)

    def select(self, sql: str, *parameters: object) -> list[dict[str, Any]]:
        with database.connect(self.root) as db:
            return database.select(db, sql, parameters)

    def all(self, condition: str = "true", *parameters: object) -> list[Work[Any]]:
        """The work that meets an SQL condition, in the order in which it was last asked for."""
        if not self.exists():
            return []
        sql = f"SELECT {_COLUMNS}, kind, facts FROM work WHERE {condition} ORDER BY asked"
        return [_from_row(row) for row in self.select(sql, *parameters)]

    def work(self, kind: type[M], condition: str = "true", *parameters: object) -> list[Work[M]]:
        """The same, of one kind."""
        return self.all(f"kind = '{kind.kind}' AND ({condition})", *parameters)

    def get(self, key: str) -> Work[Any] | None:
        return next(iter(self.all("key = ?", key)), None)

    def done(self, keys: Iterable[str]) -> list[Work[Any]]:
        return self.all("status = 'done' AND key IN (SELECT unnest(?::VARCHAR[]))", list(keys))

    def named(self, kind: type[M], name: str) -> Work[M] | None:
        """The work that has or had this name, or has it as its key."""
        given = "SELECT key FROM names WHERE kind = $1 AND name = $2"
        found = self.work(kind, f"$2 IN (key, default_name) OR key IN ({given})", kind.kind, name)
        return next(iter(found), None)

    def find(self, kind: type[M], name: str) -> Work[M]:
        """As `named`, but an unknown name is an error."""
        if found := self.named(kind, name):
            return found
        near = difflib.get_close_matches(name, [work.name for work in self.work(kind)], 1)
        fix = f"Did you mean {near[0]}?" if near else "`tempbench status` lists what there is."
        raise StoreError(f"There is no {kind.kind} named {name} in {self.root}. {fix}")

    def folder(self, work: Work[Metadata]) -> Path:
        if work.status == "planned":
            work = self.find(type(work.metadata), work.key)
        assert work.path is not None
        return self.root / work.path

    def lock(self, key: str, part: int | str | None = None) -> FileLock:
        """The lock of whoever makes a piece of work, or one of its batches or shards."""
        return FileLock(self.root / "locks" / (key if part is None else f"{key}-{part}"))

    def is_locked(self, key: str) -> bool:
        if not (self.root / "locks" / key).exists():
            return False
        with suppress(Timeout), self.lock(key).acquire(blocking=False):
            return False
        return True

    def use(self, key: str) -> None:
        """Tell other processes that this one reads the work's folder, until `release`."""
        if key not in self._in_use:
            self._in_use[key] = self.lock(key, f"use-{uuid4().hex}")
            self._in_use[key].acquire()

    def release(self) -> None:
        while self._in_use:
            _, lock = self._in_use.popitem()
            lock.release()
            Path(lock.lock_file).unlink(missing_ok=True)

    def is_in_use(self, key: str) -> bool:
        return any(self.is_locked(path.name) for path in self.root.glob(f"locks/{key}-use-*"))

    def observed(self, work: Work[M]) -> Work[M]:
        """The work with its true status, since neither a kill nor `rm` records one."""
        if work.status == "done" and work.path and not self.folder(work).exists():
            return replace(work, status="removed")
        if work.status == "running":
            with suppress(Timeout), self.lock(work.key).acquire(blocking=False):
                now = self.get(work.key) or work
                return replace(now, status="interrupted") if now.status == "running" else now
        return work

    @contextmanager
    def holding(self, work: Work[Metadata]) -> Iterator[None]:
        """Keep any other process from making this work meanwhile."""
        try:
            held = self.lock(work.key).acquire(blocking=False)
        except Timeout:
            raise StoreError(
                f"Another process is making {work.name}. Wait for it, or stop it first."
            ) from None
        with held:
            yield

    def forget_unfinished(self, work: Work[Metadata]) -> None:
        """Erase a cache or run that did not finish. Nothing may have been made from it."""
        if self.all("key = ? AND status != 'done'", work.key):
            with self.transaction() as db:
                for table in ("curve_points", "names", "work"):
                    db.execute(f"DELETE FROM {table} WHERE key = ?", [work.key])

    def check_name(self, request: Request[Metadata]) -> None:
        """Refuse a name that other work holds. Work that failed or stopped gives its name up."""
        if request.name is None:
            return
        if not request.name.strip() or not request.name.isprintable():
            raise StoreError(f"{request.name!r} cannot be a name. Use visible characters.")
        holder = self.named(type(request.metadata), request.name)
        if holder and holder.key != request.key:
            keeps = self.observed(holder).status in ("done", "running")
            if keeps or request.name in (holder.key, holder.default_name):
                raise StoreError(
                    f"The name {request.name} belongs to a {holder.kind} with other settings, "
                    "data or code. Choose another --name."
                )

    def perform(
        self,
        request: Request[M],
        action: Callable[["Running"], Outcome],
        device: str | None = None,
        wait: bool = True,
        whole: Callable[[Path], bool] = Path.exists,
    ) -> Work[M] | None:
        """Do the work unless it is done and its folder is `whole`, and record how it ended.

        If another process holds its lock, wait for that one; without `wait`, return None.
        """
        self.check_name(request)
        lock = self.lock(request.key)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            if not wait:
                return None
            log.info("Waiting for another process that is making %s.", request.default_name)
            lock.acquire()
        try:
            work = self.get(request.key)
            if work and work.status == "done" and (not work.path or whole(self.folder(work))):
                return self.reuse([(request, work)])[0]
            Running(self, request, device).run(action)
            return self.get(request.key)
        finally:
            lock.release()

    def reuse(self, found: Sequence[tuple[Request[M], Work[M]]]) -> list[Work[M]]:
        """Record that finished work has been asked for again, and where its model lies now."""
        renewed = []
        with self.transaction() as db:
            for request, work in found:
                _record_request(db, request)
                old: Any = work.metadata
                new = request.metadata
                if isinstance(new, ModelMetadata) and new.source and old.with_model(new) != old:
                    work = replace(work, metadata=old.with_model(new))
                    sql = "UPDATE work SET facts = ? WHERE key = ?"
                    db.execute(sql, [work.metadata.to_json(), work.key])
                renewed.append(replace(work, name=request.name or work.name))
        for work in renewed:
            log.info("%s is already done.", work.name)
        return renewed


def _record_request(db: Connection, request: Request[Metadata]) -> None:
    db.execute(f"UPDATE work SET asked = {_NEXT_ASKED} WHERE key = ?", [request.key])
    if request.name is not None:
        named = [request.metadata.kind, request.name]
        db.execute("UPDATE work SET name = default_name WHERE kind = ? AND name = ?", named)
        db.execute("DELETE FROM names WHERE kind = ? AND name = ?", named)
        db.execute("INSERT INTO names VALUES (?, ?, ?)", [*named, request.key])
        db.execute("UPDATE work SET name = ? WHERE key = ?", [request.name, request.key])


class Running:
    """Work that this process is doing. It holds the work's lock."""

    def __init__(self, store: Store, request: Request[Metadata], device: str | None) -> None:
        self.store, self.request, self._device = store, request, device
        self.name = request.name or request.default_name
        self._timed_to = time.monotonic()

    @property
    def folder(self) -> Path:
        assert self._path is not None
        return self.store.root / str(self._path)

    def run(self, action: Callable[["Running"], Outcome]) -> None:
        self._start()
        try:
            outcome = action(self)
        except BaseException as error:
            cause = (str(error) or type(error).__name__) if isinstance(error, Exception) else None
            # On a full disk this fails too, and the first error is the one to show.
            with suppress(StoreError, OSError), self.store.transaction() as db:
                self._set(db, status="failed" if cause else "interrupted", error=cause)
            raise
        metadata = outcome.metadata or self.request.metadata
        if self._path:
            self._warn_if_changed(metadata)
        with self.store.transaction() as db:
            for table in outcome.tables:
                db.execute(f"DELETE FROM {table} WHERE key = ?", [self.request.key])
            self._add(db, outcome.tables)
            self._set(db, status="done", facts=metadata.to_json())
            db.execute("UPDATE work SET progress = total WHERE key = ?", [self.request.key])

    def _warn_if_changed(self, metadata: Metadata) -> None:
        """Another device or thread count can make a removed folder again with other numbers."""
        before, asked = self._recorded.as_dict(), self.request.metadata.as_dict()
        for name, value in metadata.as_dict().items():
            if value != asked.get(name) and before.get(name) not in (value, asked.get(name)):
                log.warning(
                    "Warning: %s came out other than it did the first time. The scores and "
                    "features in the store still describe the first.",
                    self.name,
                )
                return

    def advance(self, progress: int, total: int, tables: Tables | None = None) -> None:
        """Record progress, with any rows made on the way."""
        with self.store.transaction() as db:
            self._add(db, tables or {})
            self._set(db, progress=progress, total=total)

    def _start(self) -> None:
        r = self.request
        row = [r.key, r.metadata.kind, r.default_name, r.path, r.total, version("tempbench")]
        with self.store.transaction() as db:
            db.execute(
                "INSERT OR IGNORE INTO work (key, kind, name, default_name, path, total, version,"
                " config, facts, inputs, status, created_at, asked)"
                " VALUES ($1, $2, $3, $3, $4, $5, $6, $7, $8, $9, 'running', now() AT TIME ZONE"
                " 'UTC', 0)",
                [*row, json.dumps(r.config), r.metadata.to_json(), json.dumps(r.inputs)],
            )
            _record_request(db, r)
            self._set(db, status="running", error=None, device=self._device)
            # The same work may have been asked for before under another default name.
            sql = "SELECT path, facts FROM work WHERE key = ?"
            [(self._path, recorded)] = db.execute(sql, [r.key]).fetchall()
        self._recorded = r.metadata.from_json(recorded)

    def _add(self, db: Connection, tables: Tables) -> None:
        for table, rows in tables.items():
            database.insert(db, table, [{"key": self.request.key, **row} for row in rows])

    def _set(self, db: Connection, **columns: object) -> None:
        now = time.monotonic()
        assignments = "".join(f", {name} = ?" for name in columns)
        db.execute(
            f"UPDATE work SET seconds = seconds + ?{assignments} WHERE key = ?",
            [now - self._timed_to, *columns.values(), self.request.key],
        )
        self._timed_to = now
