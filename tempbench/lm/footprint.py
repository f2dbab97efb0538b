"""The memory and time that a language model will take, from its config and without its weights."""

import time
from functools import cache, lru_cache
from typing import NamedTuple

import torch
import transformers

from tempbench.lm.checks import find_blocks
from tempbench.lm.model import LanguageModel

VECTORS_IN_A_BLOCK = 20
"""About how many vectors of the model's width a block holds at once for each token."""
BEYOND_PRODUCTS = 1.3
"""A block's time over that of its matrix products."""


class ModelSize(NamedTuple):
    parameters: int
    block_parameters: int
    vocabulary: int
    kv_width: int
    """The keys and values that one block keeps for one token."""
    dtype: torch.dtype
    file_bytes: int
    """The checkpoint, if it has to be converted as it loads; else 0."""


@lru_cache(maxsize=4)
def size_of(lm: LanguageModel) -> ModelSize:
    """Count the model's parameters on the meta device."""
    text, saved = lm.config.get_text_config(), lm.config.dtype or torch.float32
    dtype = saved if lm.load_dtype == "auto" else getattr(torch, lm.load_dtype)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(lm.config)
    count = sum(p.numel() for p in model.parameters())
    blocks = sum(p.numel() for p in find_blocks(model, lm.n_layers).parameters()) or count
    heads = getattr(text, "num_attention_heads", None) or 1
    kv_heads = getattr(text, "num_key_value_heads", None) or heads
    kv_width = 2 * kv_heads * (getattr(text, "head_dim", None) or lm.d // heads)
    file_bytes = 0 if dtype == saved else count * saved.itemsize
    return ModelSize(count, blocks // lm.n_layers, text.vocab_size, kv_width, dtype, file_bytes)


def weight_bytes(lm: LanguageModel) -> int:
    return size_of(lm).parameters * size_of(lm).dtype.itemsize


def pass_bytes(lm: LanguageModel, tokens: int, logits: int = 0, kept: int = 0) -> int:
    """What a pass over `tokens` holds, with logits at some and a KV cache of `kept` tokens."""
    size = size_of(lm)
    values = tokens * VECTORS_IN_A_BLOCK * lm.d + kept * lm.n_layers * size.kv_width
    # Logits are normalised in float32, which takes a copy.
    return values * size.dtype.itemsize + logits * size.vocabulary * 4 * 2


@cache
def _product_seconds(rows: int, d: int, dtype: torch.dtype, device: torch.device) -> float:
    """The time that one weight takes to multiply this many rows."""
    x, weight = (torch.ones(count, d, dtype=dtype, device=device) for count in (rows, 4 * d))
    times = []
    for _ in range(3):
        start = time.perf_counter()
        (x @ weight.T)[0, 0].item()
        times.append(time.perf_counter() - start)
    return min(times) / weight.numel()


def pass_seconds(lm: LanguageModel, tokens: float, batch: int, layer: int | None = None) -> float:
    """The time to read `tokens`, `batch` at once, up to a layer or else to the logits."""
    size, rows = size_of(lm), min(batch, 512 if lm.device.type == "cpu" else batch)
    weights = size.block_parameters * (lm.n_layers if layer is None else layer + 1)
    if layer is None:
        weights += size.vocabulary * lm.d
    rate = _product_seconds(rows, lm.d, size.dtype, lm.device)
    return BEYOND_PRODUCTS * weights * rate * tokens / rows
