"""Encoding many sequences at once, and collecting one sparse row of features for each."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from scipy.sparse import csr_array, vstack
from torch import Tensor

from tempbench.dictionaries import Dictionary
from tempbench.metrics.probes import Places
from tempbench.metrics.splits import SEED
from tempbench.progress import log
from tempbench.sparse import Codes

BATCH_POSITIONS = 1024
POOLED_POSITIONS = 8192
"""Rivals are pooled over larger batches, since each sparse operation has a fixed cost."""
K = TypeVar("K")


def filled(x: Tensor, window: int) -> Tensor:
    """x (positions, width), with its first activation repeated until it holds one window."""
    return torch.cat([x[:1].expand(max(0, window - len(x)), -1), x])


def batches(sequences: Iterable[Tensor], positions: int) -> Iterator[list[Tensor]]:
    """The sequences in lists that hold about that many positions."""
    batch: list[Tensor] = []
    for x in sequences:
        batch.append(x)
        if sum(map(len, batch)) >= positions:
            yield batch
            batch = []
    if batch:
        yield batch


def encode_each(dictionary: Dictionary, sequences: Iterable[Tensor]) -> Iterator[Codes]:
    """Each sequence's codes (windows, latents). Every sequence must hold a window.

    Short sequences are laid end to end for one large product, and the windows that span two are
    dropped. A dictionary that reads all of a token's past gets them one at a time.
    """
    c = dictionary.config
    for batch in batches(sequences, BATCH_POSITIONS if c.sample_length else 1):
        codes, start = dictionary.encode(torch.cat(batch)), 0
        for x in batch:
            yield codes.row_range(start, start + len(x) - c.window + 1)
            start += len(x)


def shuffled(windows: Tensor, generator: torch.Generator) -> Tensor:
    """Windows (n, positions, width), each with its positions in a random order of its own."""
    order = torch.rand(windows.shape[:2], generator=generator).argsort(1)
    return windows[torch.arange(len(windows))[:, None], order]


def encode_shuffled(dictionary: Dictionary, sequences: Iterable[Tensor]) -> Iterator[Codes]:
    """Like `encode_each`, but with the positions of every window in a random order."""
    generator = torch.Generator().manual_seed(SEED)
    for batch in batches(sequences, BATCH_POSITIONS):
        windows = [x.unfold(0, dictionary.config.window, 1).transpose(1, 2) for x in batch]
        codes, start = dictionary.encode(shuffled(torch.cat(windows), generator))[:, 0], 0
        for own in windows:
            yield codes.row_range(start, start + len(own))
            start += len(own)


def encode_tokens(dictionary: Dictionary, batch: Sequence[Tensor]) -> tuple[Any, Places, Places]:
    """A per-token dictionary's codes of some sequences laid end to end, as a CSR array.

    With the array (tokens, latents) come each sequence's first row, and the row after its last.
    """
    codes = dictionary.encode(torch.cat(list(batch))).to("cpu")
    places = codes.rows.int().numpy(), codes.indices.int().numpy()
    bounds = np.cumsum([0, *map(len, batch)])
    return csr_array((codes.values.float().numpy(), places), codes.shape), bounds[:-1], bounds[1:]


def stacked(blocks: Iterable[Mapping[K, Any]]) -> dict[K, Any]:
    """Join blocks of rows that each hold one sparse array under every name."""
    every = list(blocks)
    return {name: vstack([block[name] for block in every], format="csr") for name in every[0]}


def sparse_rows(blocks: Iterable[Tensor]) -> Any:
    """A CSR array of dense rows (latents,) or blocks (rows, latents), taken one at a time."""
    parts = [csr_array(np.atleast_2d(block.cpu().numpy())) for block in blocks]
    return vstack(parts, format="csr")


def count_short(
    lengths: Iterable[int], window: int, what: str, rule: str = "Their first activation is repeated"
) -> int:
    """Say how many of the lengths are under the window, and what becomes of those rows."""
    if short := sum(length < window for length in lengths):
        log.info("%d %s are under the window of %d tokens. %s.", short, what, window, rule)
    return short
