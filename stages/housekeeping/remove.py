"""The `rm` stage: free the disk that work takes, and keep its records."""

import shutil
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack

from stages.jobs.progress import log
from stages.jobs.resources import disk_use, size_text
from store import Store, Work
from tempbench.errors import require

LISTED = 5


def _find(store: Store, name: str) -> Work:
    kinds = {work.kind for work in store.work("path IS NOT NULL")}
    found = [work for kind in sorted(kinds) if (work := store.named(kind, name))]
    require(
        found,
        f"There is no cache or run named {name} in {store.root}. `tempbench status` lists them.",
    )
    options = " or ".join(f"{work.default_name} for the {work.kind}" for work in found)
    require(len(found) == 1, f"{name} names more than one thing. Give {options}.")
    folder = store.folder(found[0])
    require(
        folder.resolve().parent == (store.root / f"{found[0].kind}s").resolve(),
        f"{folder} leads out of the store, to {folder.resolve()}. Delete that yourself.",
    )
    return found[0]


def _dependents(store: Store, work: Work) -> list[Work]:
    found = store.work("key != $1 AND contains(inputs || facts, $1)", work.key)
    return [store.observed(other) for other in found]


def _describe(work: Work, size: int, dependents: Sequence[Work]) -> str:
    parts = []
    for kind, count in Counter(other.kind for other in dependents).items():
        names = [other.name for other in dependents if other.kind == kind]
        more = f" and {count - LISTED:,} more" * (count > LISTED)
        parts.append(f"\n  {count:,} {kind}{'s' * (count > 1)}: {', '.join(names[:LISTED])}{more}")
    made = f"Made from it, and kept:{''.join(parts)}" if parts else "Nothing was made from it."
    return f"The {work.kind} {work.name} takes {size_text(size)}. {made}"


def remove(store: Store, names: Sequence[str], agree: Callable[[str], bool]) -> int:
    """Delete the folders, after saying what was made from them. Returns the bytes freed."""
    works = {work.key: work for work in (_find(store, name) for name in names)}.values()
    with ExitStack() as claims:
        total, unused = 0, []
        for work in works:
            claims.enter_context(store.holding(work))
            dependents = _dependents(store, work)
            for other in dependents:
                require(
                    other.status != "running" or other.key in {w.key for w in works},
                    f"{work.name} is in use for {other.name}. Wait for that, or stop it first.",
                )
            size = disk_use(store.folder(work))
            log.info("%s", _describe(work, size, dependents))
            total += size
            unused += [work] * (not dependents)
        require(agree(f"Free {size_text(total)}?"), "Nothing was removed.")
        for folder in map(store.folder, works):
            # Renamed first, so that a kill leaves no half of a folder that could pass as whole.
            doomed = folder.with_name(f"{folder.name}.removed")
            if doomed.exists():
                shutil.rmtree(doomed)
            if folder.exists():
                shutil.rmtree(folder.rename(doomed))
        # Last, because a full disk has no room for a transaction until now.
        for work in unused:
            store.forget_unfinished(work)
    return total
