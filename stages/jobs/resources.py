"""Refusing at once what will not fit."""

import os
import shutil
from bisect import bisect_left
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from tempbench.errors import InputError


def size_text(size: float) -> str:
    if 0 < size < 1e5:
        return f"{size / 1e3:.1f} kB"
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"


def disk_use(folder: Path) -> int:
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):  # a running process has just renamed it
                total += Path(parent, name).stat().st_size
    return total


def free_disk(root: Path) -> int:
    existing = next(folder for folder in (root, *root.absolute().parents) if folder.exists())
    return shutil.disk_usage(existing).free


def disk_fault(root: Path, needed: float, what: str, fix: str) -> str | None:
    """Why this many bytes do not fit in the store, with the fix; None if they do."""
    if needed <= (free := free_disk(root)):
        return None
    return (
        f"{what} needs {size_text(needed)} of disk, but {root} has {size_text(free)} free. "
        f"{fix}, free some with `tempbench rm`, or put --store on a larger disk."
    )


def refuse(fault: str | None) -> None:
    if fault:
        raise InputError(fault)


def check_disk(root: Path, needed: float, what: str, fix: str) -> None:
    refuse(disk_fault(root, needed, what, fix))


def lowered(flag: str, value: int, fits: Callable[[int], bool], least: int = 1) -> list[str]:
    """The flag with the largest power of two below `value` that fits, or nothing if none does."""
    powers = [1 << n for n in reversed(range((value - 1).bit_length())) if 1 << n >= least]
    place = bisect_left(powers, True, key=fits)
    return [f"{flag}{size}" for size in powers[place : place + 1]]
