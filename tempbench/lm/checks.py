"""Cheap checks that a model computes what this package takes it to compute."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from tempbench.errors import InputError

TESTED = {"gemma2", "gpt2", "gpt_neox", "llama", "qwen2"}
"""The model types whose KV cache the tests cover, so that it needs no trial."""
WRONG_CACHE = {
    *("falcon_mamba", "git", "mamba", "moshi", "roformer", "trocr"),
    *("bart", "bigbird_pegasus", "blenderbot", "blenderbot-small", "marian", "mbart", "mvp"),
    *("pegasus", "plbart"),
    *("camembert", "data2vec-text", "roberta", "roberta-prelayernorm", "xlm-roberta"),
    *("xlm-roberta-xl", "xmod"),
}
"""The model types that give other logits in a cached, padded batch, and raise no error.

In half precision, a trial could take the difference for rounding.
"""


def trial_ids(model: Any, count: int) -> list[int]:
    """Token ids from the middle of the vocabulary, where special tokens are rare."""
    middle = model.config.get_text_config().vocab_size // 2
    return list(range(middle, middle + count))


def differs(found: Tensor, expected: Tensor, dtype: torch.dtype) -> bool:
    """Whether any vector (..., n) is further from its match than rounding in `dtype` explains.

    That is 0.1% in float32, 1.6% in float16 and 12.5% in bfloat16.
    """
    error = (found.float() - expected.float()).norm(dim=-1)
    tolerance = max(1e-3, 16 * torch.finfo(dtype).eps)
    return bool((error > tolerance * expected.float().norm(dim=-1)).any())


def hidden_of(output: Any) -> Any:
    """The residual stream among what a block returns."""
    return output[0] if isinstance(output, tuple | list) else output


def find_blocks(model: Any, count: int) -> nn.ModuleList:
    """The decoder's first list of `count` modules, or an empty list."""
    lists = (m for m in model.get_decoder().modules() if isinstance(m, nn.ModuleList))
    return next((blocks for blocks in lists if len(blocks) == count), nn.ModuleList())


def _centred(logits: Tensor) -> Tensor:
    """A shift of all logits changes no probability, and would hide the differences that do."""
    return logits.float() - logits.float().mean(-1, keepdim=True)


def refusal(model: Any, name: str, fault: str) -> InputError:
    return InputError(
        f"Cannot use {name} ({type(model).__name__}): {fault}. Choose another model; "
        "docs/model-classes.csv lists the classes that work."
    )


@torch.no_grad()
def check_model(model: Any, name: str, n_layers: int, d: int) -> str | None:
    """Refuse a model that is not causal, and return any reason why its layers cannot be read.

    A model with such a reason can still judge and generate. The check is one pass of 12 tokens.
    """
    *start, a, b, c, e = trial_ids(model, 8)
    ids = torch.tensor([[*start, a, b], [*start, c, e]], device=model.device)
    outputs: list[Tensor] = []

    def keep(_block: nn.Module, _inputs: object, output: Any) -> None:
        outputs.append(hidden_of(output).clone())

    with ExitStack() as hooks:
        for block in find_blocks(model, n_layers):
            hooks.enter_context(block.register_forward_hook(keep))
        mask = torch.ones_like(ids)
        try:
            plain = model(ids, attention_mask=mask, use_cache=False, output_hidden_states=True)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # the model's own code can raise anything
            raise refusal(model, name, f"a forward pass fails with {error!r:.200}") from error
    first, second = _centred(plain.logits[:, : len(start)])
    if differs(first, second, model.dtype):
        raise refusal(model, name, "its predictions depend on later tokens")
    if len(outputs) != n_layers:
        return f"it does not run a list of {n_layers} blocks, once each"
    if any(x.shape != (*ids.shape, d) for x in outputs):
        return f"its blocks do not give one vector of width {d} for each token"
    # Hidden states may or may not open with the embeddings, and the last has the final norm.
    # Some models rescale the stream between blocks, so only directions are compared.
    for layer, x in enumerate(outputs[:-1]):
        states = (plain.hidden_states or ())[layer : layer + 2]
        own, *others = (normalize(state.float(), dim=-1) for state in (x, *states))
        if others and all(differs(own, other, model.dtype) for other in others):
            return "its blocks' outputs are not its hidden states"
    return None


@torch.no_grad()
def cache_works(model: Any, trial: Callable[[bool], Tensor]) -> bool:
    """Whether `trial(cached)` gives the same logits (..., vocabulary) with the cache as without."""
    kind = model.config.model_type
    if kind in TESTED | WRONG_CACHE:
        return kind in TESTED
    expected = _centred(trial(False))
    try:
        found = _centred(trial(True))
    except torch.OutOfMemoryError:
        raise
    except Exception:  # the model's own code can raise anything
        return False
    return not (found.isnan().any() or differs(found, expected, model.dtype))
