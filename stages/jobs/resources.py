"""Refusing at once what will not fit."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

import psutil

from tempbench.errors import require


def size_text(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"


def disk_use(folder: Path) -> int:
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):  # a running process has just renamed it
                total += Path(parent, name).stat().st_size
    return total


def check_disk(root: Path, needed: float, what: str, fix: str) -> None:
    existing = next(folder for folder in (root, *root.absolute().parents) if folder.exists())
    free = shutil.disk_usage(existing).free
    require(
        needed <= free,
        f"{what} needs {size_text(needed)} of disk, but {root} has {size_text(free)} free. "
        f"{fix}, free some with `tempbench rm`, or put --store on a larger disk.",
    )


def check_memory(needed: float, gpu_memory: int | None, what: str, fix: str) -> None:
    total = gpu_memory or psutil.virtual_memory().total
    require(
        needed <= total,
        f"{what} needs about {size_text(needed)} of memory, but this "
        f"{'GPU' if gpu_memory else 'machine'} has {size_text(total)}. {fix}.",
    )
