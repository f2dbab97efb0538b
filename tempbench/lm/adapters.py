"""PEFT adapters, each of whose tensors must fit the model."""

import warnings
from copy import deepcopy
from typing import Any

import torch
import transformers

from tempbench.errors import InputError, require
from tempbench.lm.source import Source


def _attached(model: Any, source: Source, adapter: Source) -> Any:
    from peft import PeftModel

    try:
        return PeftModel.from_pretrained(
            model, adapter.name, revision=adapter.hub_revision, strict_adapter_check="error"
        )
    except (RuntimeError, ValueError) as error:
        cause = " ".join(str(error).split())[:200]
        raise InputError(
            f"The adapter {adapter.name} does not fit {source.name} ({cause}). Give the model "
            "that it was trained on, or rename its tensors after this one's modules."
        ) from error


def adapted(model: Any, source: Source, adapter: Source) -> Any:
    """The Hugging Face model that was loaded from `source`, with the adapter applied."""
    tuned = _attached(model, source, adapter)
    require(
        not tuned.active_peft_config.is_prompt_learning,
        f"{adapter.name} adds virtual tokens. Give an adapter that changes weights.",
    )
    # Merging into half-precision weights would round a small update away.
    return tuned.merge_and_unload() if model.dtype == torch.float32 else tuned.get_base_model()


def fits(config: Any, source: Source, adapter: Source) -> bool:
    """Whether the adapter fits a model of this config, whose weights are not loaded for that."""
    with torch.device("meta"):
        empty = transformers.AutoModelForCausalLM.from_config(deepcopy(config))
    try:
        with warnings.catch_warnings(action="ignore"):  # that nothing is copied into `empty`
            _attached(empty, source, adapter)
    except InputError:
        return False
    return True
