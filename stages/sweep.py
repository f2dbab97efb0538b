"""Doing many pieces of work, of which some may be done, claimed or doomed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from stages.progress import log
from store import Job, Outcome, Request, Store, StoreError, Work
from tempbench.errors import InputError

MENDABLE = (InputError, StoreError, OSError)
"""The errors that get a message and no traceback."""


@dataclass(frozen=True)
class Cell:
    """A piece of work whose settings have been checked."""

    request: Request
    action: Callable[[Job], Outcome]
    device: str | None = None
    prepare: Callable[[], object] = lambda: None
    """The slower checks. They run only if the work is needed, before the store hears of it."""
    whole: Callable[[Path], bool] = Path.exists
    """Whether a finished folder still holds what it should."""
    tidy: Callable[[Path], object] = lambda folder: None
    """Clears from the folder what was only needed to resume."""


@dataclass
class Sweep:
    """What became of the cells."""

    done: list[Work] = field(default_factory=list)
    skipped: list[tuple[str, str]] = field(default_factory=list)
    """Each cell that cannot be done, with the reason."""
    failed: list[tuple[str, str]] = field(default_factory=list)
    listed: list[tuple[str, str]] = field(default_factory=list)
    """In a dry run, each cell with its state."""

    def extend(self, other: "Sweep") -> None:
        self.done += other.done
        self.skipped += other.skipped
        self.failed += other.failed
        self.listed += other.listed


def finished(store: Store, cell: Cell) -> bool:
    work = store.get(cell.request.key)
    return bool(
        work and work.status == "done" and (not work.path or cell.whole(store.folder(work)))
    )


def perform(store: Store, cell: Cell, wait: bool = True) -> Work | None:
    store.check_name(cell.request)
    if not finished(store, cell):
        cell.prepare()
    work = store.perform(cell.request, cell.action, cell.device, wait, cell.whole)
    if work and work.path:
        cell.tidy(store.folder(work))
    return work


def perform_all(
    store: Store, cells: Sequence[Cell], dry_run: bool = False, alone: bool = True
) -> Sweep:
    """One cell's failure does not stop the others, unless it is the only cell and `alone`.

    Cells that another process has claimed are left for last, so processes share a sweep.
    """
    sweep = Sweep()
    unique = list({cell.request.key: cell for cell in cells}.values())
    if dry_run:
        states = {work.key: work.status for work in store.work()}
        for r in (cell.request for cell in unique):
            sweep.listed.append((r.name or r.default_name, states.get(r.key, "to do")))
        return sweep
    queue = [(cell, False) for cell in unique]
    for cell, wait in queue:
        try:
            if work := perform(store, cell, wait):
                sweep.done.append(work)
            else:
                queue.append((cell, True))
        except Exception as error:
            if alone and len(unique) == 1:
                raise
            name = cell.request.default_name
            log.warning("%s failed: %s", name, error, exc_info=not isinstance(error, MENDABLE))
            sweep.failed.append((name, str(error)))
    return sweep
