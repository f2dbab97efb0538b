"""Who is doing which piece of work, and how it ended."""

import difflib
import json
import logging
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import fields, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from store import database
from store.database import Connection, StoreError
from store.records import Outcome, Request, Tables, Work

log = logging.getLogger("tempbench")

_NEXT_ASKED = "(SELECT coalesce(max(asked), 0) + 1 FROM work)"


class Store:
    """A store's folder. Nothing is written until some work starts."""

    def __init__(self, root: Path) -> None:
        self.root = root

    def exists(self) -> bool:
        return (self.root / database.FILE).exists()

    def transaction(self) -> AbstractContextManager[Connection]:
        return database.connect(self.root, write=True)

    def select(self, sql: str, *parameters: object) -> list[dict[str, Any]]:
        with database.connect(self.root) as db:
            return database.select(db, sql, parameters)

    def work(self, condition: str = "true", *parameters: object) -> list[Work]:
        """The rows of `work` that meet an SQL condition, the last asked for last."""
        if not self.exists():
            return []
        columns = ", ".join(field.name for field in fields(Work))
        rows = self.select(
            f"SELECT {columns} FROM work WHERE {condition} ORDER BY asked", *parameters
        )
        decoded = ("config", "facts", "inputs")
        return [Work(**row | {name: json.loads(row[name]) for name in decoded}) for row in rows]

    def get(self, key: str) -> Work | None:
        return next(iter(self.work("key = ?", key)), None)

    def named(self, kind: str, name: str) -> Work | None:
        given = "SELECT key FROM names WHERE kind = $1 AND name = $2"
        found = self.work(
            f"kind = $1 AND ($2 IN (key, default_name) OR key IN ({given}))", kind, name
        )
        return next(iter(found), None)

    def find(self, kind: str, name: str) -> Work:
        """Work by any name that it has had, or by its key."""
        if found := self.named(kind, name):
            return found
        near = difflib.get_close_matches(name, [w.name for w in self.work("kind = ?", kind)], 1)
        fix = f"Did you mean {near[0]}?" if near else "`tempbench status` lists what there is."
        raise StoreError(f"There is no {kind} named {name} in {self.root}. {fix}")

    def folder(self, work: Work) -> Path:
        assert work.path is not None
        return self.root / work.path

    def lock(self, key: str, part: int | None = None) -> FileLock:
        """The claim on a piece of work, or on one of its batches or shards."""
        return FileLock(self.root / "locks" / (key if part is None else f"{key}-{part}"))

    def is_locked(self, key: str) -> bool:
        if not (self.root / "locks" / key).exists():
            return False
        with suppress(Timeout), self.lock(key).acquire(blocking=False):
            return False
        return True

    def observed(self, work: Work) -> Work:
        """With the status that its lock and folder show, which a kill or `rm` does not record."""
        if work.status == "done" and work.path and not self.folder(work).exists():
            return replace(work, status="removed")
        if work.status == "running":
            with suppress(Timeout), self.lock(work.key).acquire(blocking=False):
                now = self.get(work.key) or work
                return replace(now, status="interrupted") if now.status == "running" else now
        return work

    @contextmanager
    def holding(self, work: Work) -> Iterator[None]:
        """Keeps any other process from making this work meanwhile."""
        try:
            held = self.lock(work.key).acquire(blocking=False)
        except Timeout:
            raise StoreError(
                f"Another process is making {work.name}. Wait for it, or stop it first."
            ) from None
        with held:
            yield

    def forget_unfinished(self, work: Work) -> None:
        """Erase a cache or run that did not finish. Nothing may have been made from it."""
        if self.work("key = ? AND status != 'done'", work.key):
            with self.transaction() as db:
                for table in ("curve_points", "names", "work"):
                    db.execute(f"DELETE FROM {table} WHERE key = ?", [work.key])

    def check_name(self, request: Request) -> None:
        """Refuse a name that other work holds. Work that failed or stopped gives its name up."""
        if request.name is None:
            return
        if not request.name.strip() or not request.name.isprintable():
            raise StoreError(f"{request.name!r} cannot be a name. Use visible characters.")
        holder = self.named(request.kind, request.name)
        if holder and holder.key != request.key:
            keeps = self.observed(holder).status in ("done", "running")
            if keeps or request.name in (holder.key, holder.default_name):
                raise StoreError(
                    f"The name {request.name} belongs to a {request.kind} with other settings. "
                    "Choose another --name."
                )

    def perform(
        self,
        request: Request,
        action: Callable[["Running"], Outcome],
        device: str | None = None,
        wait: bool = True,
        whole: Callable[[Path], bool] = Path.exists,
    ) -> Work | None:
        """Do the work unless it is done and its folder is `whole`, and record how it ended.

        If another process has claimed it, wait for that one; without `wait`, return None.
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

    def done(self, keys: Iterable[str]) -> list[Work]:
        return self.work("status = 'done' AND key IN (SELECT unnest(?::VARCHAR[]))", list(keys))

    def reuse(self, found: Sequence[tuple[Request, Work]]) -> list[Work]:
        """Record that finished work has been asked for again."""
        renewed = []
        with self.transaction() as db:
            for request, work in found:
                _asked(db, request)
                if (facts := {**work.facts, **request.whereabouts}) != work.facts:
                    sql = "UPDATE work SET facts = ? WHERE key = ?"
                    db.execute(sql, [json.dumps(facts), work.key])
                renewed.append(replace(work, facts=facts, name=request.name or work.name))
        for work in renewed:
            log.info("%s is already done.", work.name)
        return renewed


def _asked(db: Connection, request: Request) -> None:
    db.execute(f"UPDATE work SET asked = {_NEXT_ASKED} WHERE key = ?", [request.key])
    if request.name is not None:
        named = [request.kind, request.name]
        db.execute("UPDATE work SET name = default_name WHERE kind = ? AND name = ?", named)
        db.execute("DELETE FROM names WHERE kind = ? AND name = ?", named)
        db.execute("INSERT INTO names VALUES (?, ?, ?)", [*named, request.key])
        db.execute("UPDATE work SET name = ? WHERE key = ?", [request.name, request.key])


class Running:
    """Work that this process has claimed."""

    def __init__(self, store: Store, request: Request, device: str | None) -> None:
        self.store, self.request, self._device = store, request, device
        self._path = f"{request.kind}s/{request.default_name}" if request.has_folder else None
        self._timed_to = time.monotonic()

    @property
    def folder(self) -> Path:
        assert self._path is not None
        return self.store.root / self._path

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
        with self.store.transaction() as db:
            self._compare(db, outcome)
            for table in outcome.tables:
                db.execute(f"DELETE FROM {table} WHERE key = ?", [self.request.key])
            self._add(db, outcome.tables)
            facts = json.dumps({**self.request.facts, **outcome.facts})
            self._set(db, status="done", facts=facts)
            db.execute("UPDATE work SET progress = total WHERE key = ?", [self.request.key])

    def _compare(self, db: Connection, outcome: Outcome) -> None:
        """Another device or thread count can make a removed folder again with other numbers."""
        sql, key = "SELECT facts FROM work WHERE key = ?", self.request.key
        before = json.loads(db.execute(sql, [key]).fetchall()[0][0])
        now = json.loads(json.dumps(outcome.facts))
        if self._path and any(before.get(k, v) != v for k, v in now.items()):
            log.warning(
                "Warning: %s came out other than it did the first time. The scores and features "
                "in the store still describe the first.",
                self.request.name or self.request.default_name,
            )

    def advance(self, progress: int, total: int, tables: Tables | None = None) -> None:
        """Record progress, with any rows made on the way."""
        with self.store.transaction() as db:
            self._add(db, tables or {})
            self._set(db, progress=progress, total=total)

    def _start(self) -> None:
        r = self.request
        row = [r.key, r.kind, r.default_name, self._path, r.total, version("tempbench")]
        with self.store.transaction() as db:
            db.execute(
                "INSERT OR IGNORE INTO work (key, kind, name, default_name, path, total, version,"
                " config, facts, inputs, status, created_at, asked)"
                " VALUES ($1, $2, $3, $3, $4, $5, $6, $7, $8, $9, 'running', now() AT TIME ZONE"
                " 'UTC', 0)",
                [*row, json.dumps(r.config), json.dumps(r.facts), json.dumps(r.inputs)],
            )
            _asked(db, r)
            self._set(db, status="running", error=None, device=self._device)
            # The same work may have been asked for before under another default name.
            [(self._path,)] = db.execute("SELECT path FROM work WHERE key = ?", [r.key]).fetchall()

    def _add(self, db: Connection, tables: Tables) -> None:
        for table, rows in tables.items():
            keyed: Sequence[Mapping[str, Any]] = [{"key": self.request.key, **row} for row in rows]
            database.insert(db, table, keyed)

    def _set(self, db: Connection, **columns: object) -> None:
        now = time.monotonic()
        assignments = "".join(f", {name} = ?" for name in columns)
        db.execute(
            f"UPDATE work SET seconds = seconds + ?{assignments} WHERE key = ?",
            [now - self._timed_to, *columns.values(), self.request.key],
        )
        self._timed_to = now
