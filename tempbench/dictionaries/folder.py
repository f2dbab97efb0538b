"""A dictionary on disk: `config.json` beside `weights.safetensors`.

Each class names its own tensors; `LinearDictionary` gives the shapes of the usual ones.
While a run trains, `checkpoint.safetensors` also holds the optimiser's state.
"""

import json
import warnings
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

import torch

from tempbench.dictionaries import (
    FAMILIES,
    Dictionary,
    DictionaryConfig,
    build,
    family_of,
    is_custom,
)
from tempbench.errors import InputError, require
from tempbench.files import read_json, read_tensors, write_json

FORMAT = 1
CONFIG, WEIGHTS, CHECKPOINT = "config.json", "weights.safetensors", "checkpoint.safetensors"
CUSTOM = "custom"
"""The family of a user's own dictionary, whose code is not stored."""


@dataclass(frozen=True, kw_only=True)
class CustomConfig(DictionaryConfig):
    """What is known of a user's config without its class: the base fields and three sizes."""

    stored_latents: int
    stored_budget: int
    stored_length: int | None

    @property
    def n_latents(self) -> int:
        return self.stored_latents

    @property
    def budget(self) -> int:
        return self.stored_budget

    @property
    def sample_length(self) -> int | None:
        return self.stored_length


def config_as_json(source: Dictionary | DictionaryConfig) -> dict[str, Any]:
    """The family and fields of a config, for `config_from`.

    Give a user's dictionary itself: its config alone may be that of a built-in family.
    """
    config = source.config if isinstance(source, Dictionary) else source
    if not is_custom(source):
        return {"family": family_of(config), "dictionary": asdict(config)}
    sizes = {
        "stored_latents": config.n_latents,
        "stored_budget": config.budget,
        "stored_length": config.sample_length,
    }
    try:
        values = json.loads(json.dumps(asdict(config)))
    except TypeError as error:
        raise InputError(
            f"{type(config).__name__} cannot be saved ({error}). Keep its fields to numbers, "
            "text, and tuples of those."
        ) from error
    return {"family": CUSTOM, "dictionary": values, "sizes": sizes}


def config_from(content: Mapping[str, Any]) -> DictionaryConfig:
    """The config that `config_as_json` described. A user's class comes back as a CustomConfig."""
    values: dict[str, Any] = {
        k: tuple(v) if isinstance(v, list) else v for k, v in content["dictionary"].items()
    }
    family = content["family"]
    if family == CUSTOM:
        base = {f.name: values[f.name] for f in fields(DictionaryConfig) if f.name in values}
        return CustomConfig(**base, **content["sizes"])
    require(family in FAMILIES, f"This TempBench has no family {family}. Upgrade to read it.")
    return FAMILIES[family].config(**values)


def write_config(
    folder: Path, source: Dictionary | DictionaryConfig, about: Mapping[str, Any]
) -> None:
    """Write `config.json`. `about` says where the dictionary came from."""
    write_json(folder / CONFIG, {"format": FORMAT, **config_as_json(source), **about})


def _empty(folder: Path, content: Mapping[str, Any], into: Dictionary | None) -> Dictionary:
    """The module that will take the folder's weights."""
    if into is not None:
        config = config_from(content) if content["family"] != CUSTOM else None
        saved = content["dictionary"] if config is None else asdict(config)
        given = json.loads(json.dumps(config_as_json(into)["dictionary"]))
        for name, value in json.loads(json.dumps(saved)).items():
            require(
                given.get(name) == value,
                f"{folder} has {name}={value}, but the dictionary to load it into has "
                f"{given.get(name)}. Build that one with the same config.",
            )
        return deepcopy(into)
    require(
        content["family"] != CUSTOM,
        f"{folder} is a user's own dictionary, and the store holds no code. Build an instance of "
        "its class and pass it as into=; for a wrapped function, wrap it again.",
    )
    with torch.device("meta"):
        return build(config_from(content))


def load(folder: Path, into: Dictionary | None = None) -> Dictionary:
    """The folder's dictionary, frozen and in evaluation mode.

    A user's own class needs an instance as `into`. A copy of it gets the weights.
    """
    require(
        (folder / CONFIG).is_file(),
        f"{folder} holds no {CONFIG}. Give a run's folder: the `path` in the view `runs`.",
    )
    content = read_json(folder / CONFIG)
    require("family" in content, f"{folder} is not the folder of a TempBench run.")
    require(content["format"] <= FORMAT, f"{folder} is from a newer TempBench. Upgrade to load it.")
    dictionary = _empty(folder, content, into)
    path = folder / WEIGHTS
    if not path.exists() and (folder / CHECKPOINT).exists():
        warnings.warn(f"{folder} is unfinished; loading its last checkpoint.", stacklevel=3)
        path = folder / CHECKPOINT
    state = {
        name: tensor.clone()
        for name, tensor in read_tensors(path).items()
        if name not in ("progress", "checksum") and not name.startswith("optimiser.")
    }
    try:
        dictionary.load_state_dict(state, assign=into is None)
    except RuntimeError as error:
        raise InputError(
            f"The weights in {path} do not fit a {type(dictionary).__name__}. Use the class that "
            f"was trained. {' '.join(str(error).split())}"
        ) from error
    dictionary.model = content.get("cache", {}).get("model")
    return dictionary.requires_grad_(False).eval()
