"""Doing many pieces of work, of which some may be done, claimed or doomed."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from pathlib import Path

from stages.jobs.progress import log
from store import Outcome, Request, Running, Store, StoreError, Work
from tempbench.errors import InputError

USER_ERRORS = (InputError, StoreError, OSError)
"""The errors that get a message and no traceback."""
POLL_SECONDS = 0.2


@dataclass(frozen=True)
class Job:
    """A piece of work whose settings have been checked."""

    request: Request
    action: Callable[[Running], Outcome]
    device: str | None = None
    prepare: Callable[[], object] = lambda: None
    """The slower checks. They run only if the work is needed, before the store hears of it."""
    whole: Callable[[Path], bool] = Path.exists
    """Whether a finished folder still holds what it should."""
    tidy: Callable[[Path], object] = lambda folder: None
    """Clears from the folder what was only needed to resume."""
    cost: float = 0
    """Roughly its multiplications. The costliest go first, so that processes end together."""
    assist: Callable[[Work], object] | None = None
    """Does parts of the work while another process holds the claim, until none are left."""
    then: Callable[[Work], Iterable["Job"]] = lambda work: ()
    """The cells that are ready once this one is done."""


@dataclass
class Results:
    """What became of the cells."""

    done: list[Work] = field(default_factory=list)
    skipped: list[tuple[str, str]] = field(default_factory=list)
    """Each cell that cannot be done, with the reason."""
    failed: list[tuple[str, str]] = field(default_factory=list)
    listed: list[tuple[str, str]] = field(default_factory=list)
    """In a dry run, each cell with its state."""

    def extend(self, other: "Results") -> None:
        self.done += other.done
        self.skipped += other.skipped
        self.failed += other.failed
        self.listed += other.listed


def _is_whole(store: Store, cell: Job, work: Work) -> bool:
    return not work.path or cell.whole(store.folder(work))


def finished(store: Store, cell: Job) -> bool:
    return any(_is_whole(store, cell, work) for work in store.done([cell.request.key]))


def _tidied(store: Store, cell: Job, work: Work) -> Work:
    if work.path:
        cell.tidy(store.folder(work))
    return work


def perform(store: Store, cell: Job, wait: bool = True) -> Work | None:
    """Without `wait`, None if another process has claimed the cell and needs no help."""
    store.check_name(cell.request)
    if needed := not finished(store, cell):
        cell.prepare()
    attempt = partial(store.perform, cell.request, cell.action, cell.device, whole=cell.whole)
    assist = cell.assist if needed else None
    work = attempt(wait=wait and not assist)
    while assist and not work:
        # The other process records the work a moment after it has claimed it.
        if begun := store.get(cell.request.key):
            assist(begun)
        work = attempt(wait=bool(begun))
    return work and _tidied(store, cell, work)


def _reuse(store: Store, waiting: Mapping[str, Job]) -> list[Work]:
    """The cells that are done, in one transaction. A name needs the checks of `perform`."""
    done = [(waiting[work.key], work) for work in store.done(waiting)]
    found = {
        w.key: w for cell, w in done if cell.request.name is None and _is_whole(store, cell, w)
    }
    pairs = [(cell.request, found[key]) for key, cell in waiting.items() if key in found]
    return [_tidied(store, waiting[w.key], w) for w in store.reuse(pairs)] if pairs else []


def _choose(store: Store, cells: Iterable[Job]) -> Job | None:
    """The longest free cell, else one to help with."""
    ordered = sorted(cells, key=lambda cell: -cell.cost)
    free = (cell for cell in ordered if not store.is_locked(cell.request.key))
    return next(chain(free, (cell for cell in ordered if cell.assist)), None)


def _wait_for_any(store: Store, waiting: Mapping[str, Job]) -> None:
    names = ", ".join(cell.request.default_name for cell in waiting.values())
    log.info("Waiting for another process that is making %s.", names)
    while all(map(store.is_locked, waiting)):
        time.sleep(POLL_SECONDS)


def perform_all(
    store: Store, cells: Sequence[Job], dry_run: bool = False, alone: bool = True
) -> Results:
    """One cell's failure does not stop the others, unless it is the only cell and `alone`.

    Processes that are given the same cells share them, and each returns when all are settled.
    """
    results, asked = Results(), {cell.request.key: cell for cell in cells}
    if dry_run:
        states = {work.key: work.status for work in store.work()}
        for r in (cell.request for cell in asked.values()):
            results.listed.append((r.name or r.default_name, states.get(r.key, "to do")))
        return results
    waiting, done = dict(asked), {}
    while waiting:
        made = _reuse(store, waiting)
        if not made and (cell := _choose(store, waiting.values())):
            try:
                made = list(filter(None, [perform(store, cell, wait=False)]))
            except Exception as error:
                if alone and len(asked) == 1:
                    raise
                name, known = cell.request.default_name, isinstance(error, USER_ERRORS)
                log.warning("%s failed: %s", name, error, exc_info=not known)
                results.failed.append((name, str(error)))
                del waiting[cell.request.key]
        elif not made:
            _wait_for_any(store, waiting)
        for work in made:
            done[work.key] = work
            for cell in waiting.pop(work.key).then(work):
                if cell.request.key not in asked:
                    asked[cell.request.key] = waiting[cell.request.key] = cell
    results.done = [done[key] for key in asked if key in done]
    return results
