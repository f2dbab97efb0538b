"""What a store holds, and how far each piece of work has come."""

from collections.abc import Sequence

from stages.jobs.resources import disk_use, size_text
from stages.table import Table
from store import Store, Work


def _details(work: Work) -> str:
    facts = work.facts
    if work.status == "removed":
        return "its scores stay; repeat its command to make it again"
    if work.status != "done":
        return work.error or ("repeat its command to resume" if work.status != "running" else "")
    if work.kind == "cache":
        outliers = max(facts["outliers"])
        return (
            f"{facts['sequences']:,} sequences ({facts['held_out']:,} held out), "
            f"{facts['tokens']:,} tokens, {outliers:,} outliers ({outliers / facts['tokens']:.1%})"
        )
    if work.kind == "run":
        nmse = "no value" if facts["nmse"] is None else f"{facts['nmse']:.3f}"
        dead = "" if facts["dead"] is None else f", {facts['dead']:,} dead"
        smoke = ", smoke run" if facts["smoke"] else ""
        return f"held-out NMSE {nmse}, L0 {facts['l0']:.1f}{dead}{smoke}"
    return ""


def describe(store: Store, works: Sequence[Work]) -> list[Table]:
    """A table for each kind of work."""
    rows: dict[str, list[list[str]]] = {}
    for work in map(store.observed, works):
        progress = f"{work.progress:,}/{work.total:,}" if work.total else ""
        disk = size_text(disk_use(store.folder(work))) if work.path else ""
        row = [work.name, work.status, progress, f"{work.seconds:,.0f} s", disk, _details(work)]
        rows.setdefault(work.kind, []).append(row)
    return [
        Table([kind, "status", "progress", "time", "disk", "details"], rows[kind])
        for kind in sorted(rows)
    ]


def status(store: Store) -> list[Table]:
    """Everything that takes up disk, and anything else that is unfinished."""
    return describe(store, store.work("path IS NOT NULL OR status != 'done'"))
