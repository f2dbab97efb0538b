"""Files that are either whole or absent, whenever the process dies."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from tempbench.errors import InputError


@contextmanager
def _replacing(path: Path) -> Iterator[Path]:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(path.name + ".partial")
    try:
        yield partial
        # safetensors writes mode 0600, which would lock colleagues out of a shared store.
        partial.chmod(path.parent.stat().st_mode & 0o666)
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    with _replacing(path) as partial:
        partial.write_text(json.dumps(content, indent=2) + "\n")


def write_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    with _replacing(path) as partial:
        try:
            save_file({name: t.detach().cpu().contiguous() for name, t in tensors.items()}, partial)
        except SafetensorError as error:
            raise OSError(f"Cannot write {path}: {error}") from error


def read_tensors(path: Path) -> dict[str, Tensor]:
    """The file's tensors, memory-mapped."""
    try:
        return load_file(path)
    except (SafetensorError, FileNotFoundError) as error:
        raise InputError(
            f"{path} is missing or damaged ({error}). Delete it and repeat the command that "
            "made it."
        ) from error
