"""Files that are either whole or absent, whenever the process dies."""

import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from tempbench.errors import InputError

DRAFTS = ".partial"


@contextmanager
def replacing(path: Path, shared: bool = False) -> Iterator[Path]:
    """A place to write, which then takes the place of `path`.

    A folder has one writer at a time or, if `shared`, each of its files has.
    """
    # safetensors writes under a random name first, which a kill would leave behind for ever.
    # So drafts have a folder of their own, and the next write clears it.
    drafts = path.parent / (DRAFTS + f"-{path.stem}" * shared)
    shutil.rmtree(drafts, ignore_errors=True)
    drafts.mkdir(parents=True)
    try:
        yield (partial := drafts / path.name)
        # safetensors writes mode 0600, which would lock colleagues out of a shared store.
        partial.chmod(path.parent.stat().st_mode & 0o666)
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    except (OSError, SafetensorError) as error:
        raise OSError(
            f"Cannot write {path} ({error}). If the disk is full, free some with `tempbench rm` "
            "and repeat the command."
        ) from error
    finally:
        shutil.rmtree(drafts, ignore_errors=True)


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    with replacing(path) as partial:
        partial.write_text(json.dumps(content, indent=2) + "\n")


def write_tensors(path: Path, tensors: Mapping[str, Tensor], shared: bool = False) -> None:
    with replacing(path, shared) as partial:
        save_file({name: t.detach().cpu().contiguous() for name, t in tensors.items()}, partial)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (SafetensorError, FileNotFoundError, ValueError) as error:
        raise InputError(
            f"{path} is missing or damaged ({error}). Repeat the command that made it."
        ) from error


def read_json(path: Path) -> Any:
    with _reading(path):
        return json.loads(path.read_bytes())


def read_tensors(path: Path) -> dict[str, Tensor]:
    """The file's tensors, memory-mapped."""
    with _reading(path):
        return load_file(path)


def intact(*paths: Path) -> bool:
    """Whether JSON and safetensors files are there at their full length. No tensor is read."""
    try:
        for path in paths:
            with _reading(path):
                read_json(path) if path.suffix == ".json" else safe_open(path, "pt")
    except InputError:
        return False
    return True
