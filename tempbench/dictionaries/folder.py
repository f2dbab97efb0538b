"""A dictionary on disk: `config.json` beside `weights.safetensors`."""

import warnings
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from tempbench.dictionaries import FAMILIES, Dictionary, DictionaryConfig, build, family_of
from tempbench.errors import require
from tempbench.files import read_json, read_tensors, write_json

FORMAT = 1
CONFIG, WEIGHTS, CHECKPOINT = "config.json", "weights.safetensors", "checkpoint.safetensors"


def config_as_json(config: DictionaryConfig) -> dict[str, Any]:
    return {"family": family_of(config), "dictionary": asdict(config)}


def config_from(content: Mapping[str, Any]) -> DictionaryConfig:
    fields: dict[str, Any] = {
        k: tuple(v) if isinstance(v, list) else v for k, v in content["dictionary"].items()
    }
    return FAMILIES[content["family"]].config(**fields)


def write_config(folder: Path, config: DictionaryConfig, about: Mapping[str, Any]) -> None:
    """`about` says where the dictionary came from. Loading does not need it."""
    write_json(folder / CONFIG, {"format": FORMAT, **config_as_json(config), **about})


def load(folder: Path) -> Dictionary:
    require(
        (folder / CONFIG).is_file(),
        f"{folder} holds no {CONFIG}. Give a run's folder: the `path` in the view `runs`.",
    )
    content = read_json(folder / CONFIG)
    require("family" in content, f"{folder} is not the folder of a TempBench run.")
    require(content["format"] <= FORMAT, f"{folder} is from a newer TempBench. Upgrade to load it.")
    with torch.device("meta"):
        dictionary = build(config_from(content))
    path = folder / WEIGHTS
    if not path.exists() and (folder / CHECKPOINT).exists():
        warnings.warn(f"{folder} is unfinished; loading its last checkpoint.", stacklevel=3)
        path = folder / CHECKPOINT
    tensors = read_tensors(path)
    state = {name: tensors[name].clone() for name in dictionary.state_dict()}
    dictionary.load_state_dict(state, assign=True)
    return dictionary.requires_grad_(False)
