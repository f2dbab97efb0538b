"""The cache format: ragged sequences, in one safetensors file for each layer and shard.

Position 0 of a model's input (BOS, or an attention sink) is never stored, so nothing can
sample it. `cache.json` is written last and marks the folder as complete.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tempbench.errors import InputError, require
from tempbench.files import intact, read_json, read_tensors, write_json, write_tensors

FORMAT = 1
MANIFEST = "cache.json"
OUTLIER_FACTOR = 5
MEDIAN_SAMPLE = 1 << 20
SHARD_VALUES = 1 << 25
"""Activation values in a shard of one layer. It bounds memory and the work lost to a crash."""


class Index(NamedTuple):
    """What a shard says about its sequences and tokens. It is the same in every layer."""

    offsets: Tensor
    """(sequences + 1,): where each sequence starts among the shard's tokens."""
    row_ids: Tensor
    """(sequences,): the document or data row that each sequence came from."""
    held_out: Tensor
    """(sequences,)"""
    first_ids: Tensor
    """(sequences,): the token at position 0."""
    token_ids: Tensor
    """(tokens,)"""
    spans: Tensor
    """(tokens, 2): each token's characters in its text."""


class Row(NamedTuple):
    """One sequence of a cache."""

    row_id: int
    first_id: int
    token_ids: Tensor
    spans: Tensor
    x: Tensor
    """(positions, layers · d) in float32."""
    outliers: Tensor
    """(positions,)"""


@dataclass(frozen=True)
class Manifest:
    format: int
    layers: list[int]
    d: int
    shards: int
    sequences: int
    held_out: int
    tokens: int
    bos_id: int | None
    median_norms: list[float]
    """For each layer, over at most a million evenly spaced tokens."""
    outliers: list[int]
    """For each layer, the tokens whose norm is above five times the median."""
    about: dict[str, Any]

    def counts(self) -> dict[str, Any]:
        names = ("sequences", "held_out", "tokens", "median_norms", "outliers")
        return {name: getattr(self, name) for name in names}


def shard_path(folder: Path, layer: int, shard: int) -> Path:
    return folder / f"layer-{layer}" / f"shard-{shard:05}.safetensors"


def is_complete(folder: Path) -> bool:
    if not intact(folder / MANIFEST):
        return False
    m = Manifest(**read_json(folder / MANIFEST))
    return intact(*(shard_path(folder, n, s) for n in m.layers for s in range(m.shards)))


def write_shard(
    folder: Path, shard: int, index: Index, layers: Mapping[int, Tensor], dtype: str
) -> None:
    """Store activations (tokens, d) for each layer, refusing any that `dtype` cannot hold."""
    for layer, activations in layers.items():
        require(
            activations.isfinite().all(),
            f"The model gave NaN or infinity at layer {layer}. If it ran in half precision, "
            "add --set model_dtype=float32.",
        )
        stored = activations.to(getattr(torch, dtype))
        if not stored.isfinite().all():
            raise InputError(
                f"Layer {layer} reaches {activations.abs().max():.3g}, which overflows {dtype}. "
                "Add --set dtype=bfloat16 (the same size) or --set dtype=float32."
            )
        norms = torch.linalg.vector_norm(stored, dim=1, dtype=torch.float32)
        tensors = {"activations": stored, "norms": norms, **index._asdict()}
        write_tensors(shard_path(folder, layer, shard), tensors, shared=True)


def _is_outlier(norms: Tensor, median: float) -> Tensor:
    # Where most tokens are zero, as in a sparse synthetic process, there is no scale to exceed.
    return norms > (OUTLIER_FACTOR * median or torch.inf)


def write_manifest(
    folder: Path, layers: Sequence[int], shards: int, bos_id: int | None, about: Mapping[str, Any]
) -> Manifest:
    """Count what the shards hold, and mark the cache as complete."""

    def each(layer: int, name: str) -> Iterator[Tensor]:
        return (read_tensors(shard_path(folder, layer, s))[name] for s in range(shards))

    tokens = sum(len(norms) for norms in each(layers[0], "norms"))
    stride = -(-tokens // MEDIAN_SAMPLE)
    medians = [
        torch.cat([norms[::stride].clone() for norms in each(layer, "norms")]).median().item()
        for layer in layers
    ]
    manifest = Manifest(
        format=FORMAT,
        layers=list(layers),
        d=next(each(layers[0], "activations")).shape[1],
        shards=shards,
        sequences=sum(len(flags) for flags in each(layers[0], "held_out")),
        held_out=sum(int(flags.sum()) for flags in each(layers[0], "held_out")),
        tokens=tokens,
        bos_id=bos_id,
        median_norms=medians,
        outliers=[
            sum(int(_is_outlier(norms, median).sum()) for norms in each(layer, "norms"))
            for layer, median in zip(layers, medians, strict=True)
        ],
        about=dict(about),
    )
    write_json(folder / MANIFEST, asdict(manifest))
    return manifest


class Shard:
    """Some layers of one shard, memory-mapped."""

    def __init__(self, files: list[dict[str, Tensor]], medians: list[float]) -> None:
        self._files, self._medians = files, medians
        self.index = Index(*(files[0][name] for name in Index._fields))
        self.dtype = files[0]["activations"].dtype

    def outliers(self) -> Tensor:
        """(tokens,): whether a token is an outlier in any of the layers."""
        pairs = zip(self._files, self._medians, strict=True)
        return torch.stack([_is_outlier(file["norms"], median) for file, median in pairs]).any(0)

    def take(self, tokens: Tensor, out: Tensor | None = None) -> Tensor:
        """(len(tokens), layers · d), in the stored dtype."""
        layers = [file["activations"] for file in self._files]
        if len(layers) == 1:
            return torch.index_select(layers[0], 0, tokens, out=out)
        return torch.cat([layer.index_select(0, tokens) for layer in layers], 1, out=out)


class Cache:
    """Some layers of a complete cache; by default all of them."""

    def __init__(self, folder: Path, layers: Sequence[int] | None = None) -> None:
        require(
            (folder / MANIFEST).is_file(),
            f"{folder} holds no complete cache. Repeat the `tempbench cache` command that made it.",
        )
        content = read_json(folder / MANIFEST)
        require(content["format"] <= FORMAT, f"{folder} is from a newer TempBench. Upgrade.")
        self.folder, self.manifest = folder, Manifest(**content)
        self.layers = list(self.manifest.layers if layers is None else layers)
        require(
            set(self.layers) <= set(self.manifest.layers),
            f"Layers {self.layers} are needed, but the cache holds {self.manifest.layers}.",
        )

    def shard(self, number: int) -> Shard:
        medians = dict(zip(self.manifest.layers, self.manifest.median_norms, strict=True))
        files = [read_tensors(shard_path(self.folder, layer, number)) for layer in self.layers]
        return Shard(files, [medians[layer] for layer in self.layers])

    @cached_property
    def shards(self) -> list[Shard]:
        return [self.shard(number) for number in range(self.manifest.shards)]

    def rows(self, held_out: bool | None = None) -> Iterator[Row]:
        """The sequences of one split, or of both, in order. One shard is mapped at a time."""
        for number in range(self.manifest.shards):
            shard = self.shard(number)
            index, outliers = shard.index, shard.outliers()
            for i, (a, b) in enumerate(pairwise(index.offsets.tolist())):
                if held_out is None or held_out == bool(index.held_out[i]):
                    ids = int(index.row_ids[i]), int(index.first_ids[i])
                    x = shard.take(torch.arange(a, b)).float()
                    yield Row(*ids, index.token_ids[a:b], index.spans[a:b], x, outliers[a:b])
