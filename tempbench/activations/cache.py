"""The cache format: ragged sequences, in one safetensors file for each layer and shard.

Position 0 of a model's input (BOS, or an attention sink) is never stored, so nothing can
sample it. `cache.json` is written last and marks the folder as complete.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import asdict, dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

import torch
from torch import Tensor

from tempbench.errors import InputError, require
from tempbench.files import intact, read_json, read_tensors, write_checkpoint, write_json

FORMAT = 1
MANIFEST = "cache.json"
OUTLIER_FACTOR = 5
MEDIAN_SAMPLE = 1 << 20
SHARD_VALUES = 1 << 25
"""Activation values in a shard of one layer. It bounds memory and the work lost to a crash."""
T = TypeVar("T")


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

    @staticmethod
    def without_text(lengths: Sequence[int], first_row: int, held_out: Sequence[bool]) -> "Index":
        """The index of consecutive sequences that came from no text. Their token ids are 0."""
        return Index(
            offsets=torch.tensor([0, *accumulate(lengths)]),
            row_ids=torch.arange(first_row, first_row + len(lengths)),
            held_out=torch.tensor(held_out),
            first_ids=torch.zeros(len(lengths), dtype=torch.int32),
            token_ids=torch.zeros(sum(lengths), dtype=torch.int32),
            spans=torch.zeros(sum(lengths), 2, dtype=torch.int32),
        )


class Row(NamedTuple):
    """One sequence of a cache."""

    row_id: int
    first_id: int
    token_ids: Tensor
    spans: Tensor
    x: Tensor
    """(positions, layers · d) in float32."""
    outliers: Tensor
    """(positions,): whether a token's norm is above five times its layer's median."""
    is_bos: Tensor
    """(positions,): whether a token is BOS, with which some chat templates open every turn."""


class Streamed(NamedTuple):
    """The training split of a streamed cache, of which only the tokens are stored."""

    sequences: int
    tokens: int
    files: int
    per_file: int
    """Sequences in each file."""
    buffers: int
    """Shuffling buffers in an epoch."""


@dataclass(frozen=True)
class Manifest:
    """What a whole cache holds: the content of `cache.json`."""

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

    @property
    def streamed(self) -> Streamed | None:
        """If this is set, the other fields describe the held-out split alone."""
        return Streamed(**self.about["streamed"]) if "streamed" in self.about else None

    def counts(self) -> dict[str, Any]:
        """What the store records about the cache."""
        names = ("sequences", "held_out", "tokens", "median_norms", "outliers")
        counts = {name: getattr(self, name) for name in names}
        if self.streamed:
            counts["sequences"] += self.streamed.sequences
            counts["tokens"] += self.streamed.tokens
            counts["stored_tokens"] = self.tokens
        return counts


def shard_path(folder: Path, layer: int, shard: int) -> Path:
    return folder / f"layer-{layer}" / f"shard-{shard:05}.safetensors"


def tokens_path(folder: Path, number: int) -> Path:
    return folder / "tokens" / f"shard-{number:05}.safetensors"


def in_shards(sequences: Iterable[T], length: Callable[[T], int], size: int) -> Iterator[list[T]]:
    """Group consecutive sequences into shards, each closed once it has `size` tokens."""
    shard: list[T] = []
    tokens = 0
    for sequence in sequences:
        shard.append(sequence)
        tokens += length(sequence)
        if tokens >= size:
            yield shard
            shard, tokens = [], 0
    if shard:
        yield shard


def shard_file(index: Index, activations: Tensor) -> dict[str, Tensor]:
    """The tensors of one layer of one shard, from its activations (tokens, d).

    The file also gets a `checksum`, the CRC-32 of the rest. Those from release 0.1.0 lack it.
    """
    norms = torch.linalg.vector_norm(activations, dim=1, dtype=torch.float32)
    return {"activations": activations, "norms": norms, **index._asdict()}


def is_complete(folder: Path) -> bool:
    """Whether the folder holds a manifest, and every shard that it lists at full length."""
    if not intact(folder / MANIFEST):
        return False
    m = Manifest(**read_json(folder / MANIFEST))
    tokens = (tokens_path(folder, n) for n in range(m.streamed.files if m.streamed else 0))
    return intact(*(shard_path(folder, n, s) for n in m.layers for s in range(m.shards)), *tokens)


def storable(activations: Tensor, layer: int, dtype: str) -> Tensor:
    """A layer's activations in `dtype`. Any value that it cannot hold is refused."""
    stored = activations.to(getattr(torch, dtype))
    if stored.isfinite().all():
        return stored
    require(
        activations.isfinite().all(),
        f"The model gave NaN or infinity at layer {layer}. If it ran in half precision, "
        "cache with --set model_dtype=float32.",
    )
    raise InputError(
        f"Layer {layer} reaches {activations.abs().max():.3g}, which overflows {dtype}. "
        "Cache with --set dtype=bfloat16 (the same size) or --set dtype=float32."
    )


def write_shard(
    folder: Path, shard: int, index: Index, layers: Mapping[int, Tensor], dtype: str
) -> None:
    """Store activations (tokens, d) for each layer, refusing any that `dtype` cannot hold."""
    for layer, activations in layers.items():
        stored = storable(activations, layer, dtype)
        write_checkpoint(shard_path(folder, layer, shard), shard_file(index, stored), shared=True)


def _is_outlier(norms: Tensor, median: float) -> Tensor:
    # Where most tokens are zero, as in a sparse synthetic process, there is no scale to exceed.
    return norms > (OUTLIER_FACTOR * median or torch.inf)


def measure(
    file: Callable[[int, int], dict[str, Tensor]],
    layers: Sequence[int],
    shards: int,
    bos_id: int | None,
    about: Mapping[str, Any],
) -> Manifest:
    """Count what a cache holds. `file(layer, shard)` gives the tensors of one of its files."""

    def each(layer: int, name: str) -> Iterator[Tensor]:
        return (file(layer, shard)[name] for shard in range(shards))

    tokens = sum(len(norms) for norms in each(layers[0], "norms"))
    stride = -(-tokens // MEDIAN_SAMPLE)
    medians = [
        torch.cat([norms[::stride].clone() for norms in each(layer, "norms")]).median().item()
        for layer in layers
    ]
    return Manifest(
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


def write_manifest(
    folder: Path, layers: Sequence[int], shards: int, bos_id: int | None, about: Mapping[str, Any]
) -> Manifest:
    """Count what the folder's shards hold, and mark the cache as complete."""

    def file(layer: int, shard: int) -> dict[str, Tensor]:
        return read_tensors(shard_path(folder, layer, shard))

    manifest = measure(file, layers, shards, bos_id, about)
    write_json(folder / MANIFEST, asdict(manifest))
    return manifest


class Shard:
    """Some layers of one shard. Those from a folder are memory-mapped."""

    def __init__(
        self, files: list[dict[str, Tensor]], medians: list[float], bos_id: int | None
    ) -> None:
        self._files, self._medians, self._bos_id = files, medians, bos_id
        self.index = Index(*(files[0][name] for name in Index._fields))
        self.activations = [file["activations"] for file in files]
        """(tokens, d) for each layer."""
        self.dtype = self.activations[0].dtype

    def outliers(self) -> Tensor:
        """(tokens,): whether a token is an outlier in any of the layers."""
        pairs = zip(self._files, self._medians, strict=True)
        return torch.stack([_is_outlier(file["norms"], median) for file, median in pairs]).any(0)

    def is_bos(self) -> Tensor:
        """(tokens,): whether a token is BOS."""
        if self._bos_id is None:
            return torch.zeros_like(self.index.token_ids, dtype=torch.bool)
        return self.index.token_ids == self._bos_id

    def positions(self) -> Tensor:
        """(tokens,): each token's place in its sequence, from 1, as position 0 is not stored."""
        offsets = self.index.offsets
        return torch.arange(int(offsets[-1])) - offsets[:-1].repeat_interleave(offsets.diff()) + 1

    def take(self, tokens: Tensor, out: Tensor | None = None) -> Tensor:
        """The activations of these tokens, as (len(tokens), layers · d) in the stored dtype."""
        if len(self.activations) == 1:
            return torch.index_select(self.activations[0], 0, tokens, out=out)
        return torch.cat([layer.index_select(0, tokens) for layer in self.activations], 1, out=out)


class Cache:
    """A complete cache in a folder, opened at some of its layers; by default all of them."""

    def __init__(self, folder: Path, layers: Sequence[int] | None = None) -> None:
        require(
            (folder / MANIFEST).is_file(),
            f"{folder} holds no complete cache. Repeat the `tempbench cache` command that made it.",
        )
        content = read_json(folder / MANIFEST)
        require(content["format"] <= FORMAT, f"{folder} is from a newer TempBench. Upgrade.")
        self.folder = folder
        self.manifest = Manifest(**content)
        self._open(self.manifest.layers if layers is None else layers)

    def _open(self, layers: Sequence[int]) -> None:
        self.layers = list(layers)
        require(
            self.layers and set(self.layers) <= set(self.manifest.layers),
            f"Layers {self.layers} are needed, but the cache holds {self.manifest.layers}.",
        )

    def at(self, layers: Sequence[int]) -> Self:
        """The same cache, opened at other layers."""
        other = copy(self)
        vars(other).pop("shards", None)
        other._open(layers)
        return other

    def file(self, layer: int, shard: int) -> dict[str, Tensor]:
        """The tensors of one layer of one shard."""
        return read_tensors(shard_path(self.folder, layer, shard))

    def each_shard(self) -> Iterator[Shard]:
        """Open the shards one at a time, at the open layers."""
        medians = dict(zip(self.manifest.layers, self.manifest.median_norms, strict=True))
        for number in range(self.manifest.shards):
            files = [self.file(layer, number) for layer in self.layers]
            yield Shard(files, [medians[layer] for layer in self.layers], self.manifest.bos_id)

    @cached_property
    def shards(self) -> list[Shard]:
        return list(self.each_shard())

    def lengths(self) -> list[int]:
        """The positions in each sequence."""
        return [n for shard in self.each_shard() for n in shard.index.offsets.diff().tolist()]

    def rows(self, held_out: bool | None = None) -> Iterator[Row]:
        """The sequences of one split, or of both, in order. One shard is mapped at a time."""
        require(
            held_out is not False or not self.manifest.streamed,
            "A streamed cache stores no training activations. Cache again without --stream.",
        )
        for shard in self.each_shard():
            index, outliers, is_bos = shard.index, shard.outliers(), shard.is_bos()
            for i, (a, b) in enumerate(pairwise(index.offsets.tolist())):
                if held_out is None or held_out == bool(index.held_out[i]):
                    yield Row(
                        row_id=int(index.row_ids[i]),
                        first_id=int(index.first_ids[i]),
                        token_ids=index.token_ids[a:b],
                        spans=index.spans[a:b],
                        x=shard.take(torch.arange(a, b)).float(),
                        outliers=outliers[a:b],
                        is_bos=is_bos[a:b],
                    )
