"""Gemma Scope's `params.npz`, whose path says what it reads, and Gemma Scope 2's safetensors."""

import re
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from tempbench.errors import require
from tempbench.formats.common import Fields, Foreign, Weights, assemble, layer_of, load_file

_RELEASE = re.compile(r"gemma-scope-(\d+b)-(pt|it)-([a-z]+)")
_OTHER_SITE = re.compile(r"embedding|(attn_out|mlp_out|transcoder)(_all)?|clt|crosscoder")


def _load(path: Path) -> dict[str, Tensor]:
    if path.suffix == ".safetensors":
        return safetensors.torch.load_file(path)
    with np.load(path, allow_pickle=False) as arrays:
        return {name: torch.from_numpy(arrays[name]) for name in arrays}


def _place(path: Path) -> tuple[str | None, int | None]:
    cfg, folders = Fields.load(path.with_name("config.json"), needed=False), path.parts[-4:-1]
    model, hook = cfg.maybe("model_name", str), cfg.maybe("hf_hook_point_in", str)
    sites = list(filter(_OTHER_SITE.fullmatch, folders))
    if release := _RELEASE.search(str(path)):
        model = f"google/gemma-2-{release[1]}" + "-it" * (release[2] == "it")
        sites += [release[3]] * (release[3] != "res")
    require(
        not sites,
        f"{path.parent} is of the kind {''.join(sites[:1])}. TempBench reads only the residual "
        "stream after a block. Choose a dictionary under res or resid_post.",
    )
    if hook:
        return model, layer_of(hook, path)
    layers = re.findall(r"(?:^|/)layer_(\d+)", "/".join(folders))
    return model, int(layers[-1]) if layers else None


def read(path: Path) -> Foreign:
    model, layer = _place(path)
    arrays = load_file(path, _load)
    weights = Weights(path, {re.sub("^w_", "W_", name): t for name, t in arrays.items()})
    shape = weights.left.get("W_dec", torch.empty(0)).shape
    require(len(shape) == 2, f"{path} lacks the matrix W_dec, so it is no SAE of Gemma Scope.")
    d_sae, width = shape
    tensors = weights.usual(width, d_sae) | {"threshold": weights.take("threshold", d_sae)}
    weights.finish()
    return Foreign(assemble(tensors, None, subtract_bias=False), "Gemma Scope", path, model, layer)
