"""Temporal crosscoders and their baselines. `docs/library.md` lists the public API."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from tempbench.errors import InputError

if TYPE_CHECKING:
    from tempbench.dictionaries import Dictionary

__all__ = ["InputError", "load_dictionary"]


def load_dictionary(folder: str | Path, device: str = "cpu") -> Dictionary:
    """Load a run's folder, ready to `encode`. It needs no store."""
    # Imported here so that commands which only read the store start without torch.
    from tempbench.dictionaries.folder import load

    return load(Path(folder)).to(device)
