"""Where the tokens of a forward pass stand in their sequences, whoever makes the call."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from inspect import signature
from typing import Any

import torch
from torch import Tensor, nn


@contextmanager
def tracking_positions(decoder: nn.Module) -> Iterator[Callable[[int], Tensor]]:
    """Watch a model's decoder stack, and give a function for the forward pass under way.

    Given the number of tokens n in the pass, the function returns their positions (batch or 1, n).
    Positions count the tokens in the KV cache, and do not count padding.
    """
    names = list(signature(decoder.forward).parameters)
    inputs: dict[str, Any] = {}
    cached = read = 0

    def note(_decoder: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        nonlocal inputs, cached
        given = dict(zip(names, args, strict=False)) | kwargs
        inputs = {name: given.get(name) for name in ("position_ids", "attention_mask")}
        # The cache's length has to be read now, before the first block adds to it.
        caches = [value for value in given.values() if hasattr(value, "get_seq_length")]
        if caches:
            cached = int(caches[0].get_seq_length())
        else:  # a recurrent state does not tell its length, and goes on from the last pass
            resumes = any(given.get(name) is not None for name in ("state", "cache"))
            cached = read if resumes else 0

    def positions(count: int) -> Tensor:
        nonlocal read
        read = cached + count
        given, mask = inputs["position_ids"], inputs["attention_mask"]
        if isinstance(given, Tensor) and given.ndim == 2:
            return given
        if isinstance(mask, Tensor) and mask.ndim == 2:
            return (mask.long().cumsum(1) - 1).clamp(min=0)[:, cached : cached + count]
        return torch.arange(cached, cached + count)[None]

    with decoder.register_forward_pre_hook(note, with_kwargs=True):
        yield positions
