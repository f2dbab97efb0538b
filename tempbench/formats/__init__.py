"""Other tools' dictionaries. A conversion gives the same codes and reconstructions, or refuses."""

from collections.abc import Callable
from pathlib import Path

from tempbench.dictionaries import Dictionary
from tempbench.errors import InputError, require
from tempbench.files import write_json, write_tensors
from tempbench.formats import dictionary_learning, gemma_scope, saelens, sparsify
from tempbench.formats.common import Foreign, Origin

__all__ = ["READERS", "WRITERS", "Foreign", "Origin", "read", "write"]

READERS: dict[str, Callable[[Path], Foreign]] = {
    saelens.WEIGHTS: saelens.read,
    sparsify.WEIGHTS: sparsify.read,
    "params.npz": gemma_scope.read,
    "params.safetensors": gemma_scope.read,
    "ae.pt": dictionary_learning.read,
}
"""A format is known by the name of its weights file."""
WRITERS = {"saelens": saelens, "sparsify": sparsify}
SEARCH_DEPTH = 3


def _weights_file(path: Path) -> Path:
    if path.name in READERS and path.is_file():
        return path
    folder = path.parent if path.is_file() else path
    for depth in range(SEARCH_DEPTH + 1):
        found = sorted(file for name in READERS for file in folder.glob("*/" * depth + name))
        if len(found) == 1 and not path.is_file():
            return found[0]
        listed = ", ".join(str(file.relative_to(folder)) for file in found[:5])
        require(not found, f"Give one of the {len(found)} dictionaries in {folder}: {listed}.")
    raise InputError(
        f"{path} holds no dictionary of SAELens, sparsify, Gemma Scope or dictionary_learning. "
        f"Give a folder with one of {', '.join(READERS)}."
    )


def read(path: str | Path) -> Foreign:
    """The dictionary in a folder, or the only one below it."""
    file = _weights_file(Path(path).absolute())
    return READERS[file.name](file)


def write(
    dictionary: Dictionary, to: str, folder: str | Path, origin: Origin | None = None
) -> None:
    """Save a dictionary in a new or empty folder, for `saelens` or `sparsify` to load."""
    require(to in WRITERS, f"There is no format {to}. Choose from {', '.join(WRITERS)}.")
    config, tensors = WRITERS[to].convert(dictionary, origin or Origin())
    folder = Path(folder)
    require(not folder.is_file(), f"{folder} is a file. Choose a new or empty folder.")
    require(not any(folder.glob("*")), f"{folder} is not empty. Choose a new or empty folder.")
    write_tensors(folder / WRITERS[to].WEIGHTS, tensors)
    write_json(folder / "cfg.json", config)
