"""The model that a command names, or that a cache was made from."""

from collections.abc import Mapping
from dataclasses import asdict
from functools import lru_cache
from typing import Any

import transformers

from tempbench.lm.model import LanguageModel
from tempbench.lm.source import Source, locate
from tempbench.shipped import shipped

transformers.logging.disable_progress_bar()


@lru_cache(maxsize=1)
def _lm(source: Source, adapter: Source | None, dtype: str) -> LanguageModel:
    """Consecutive cells mostly want the same model."""
    return LanguageModel(source, adapter, dtype)


def named_model(model: str, adapter: str | None = None, dtype: str = "auto") -> LanguageModel:
    """`model` is an alias from `models.yaml`, a Hub id or a folder."""
    source = locate(shipped("models").get(model.lower(), model))
    return _lm(source, locate(adapter, adapter=True) if adapter else None, dtype)


def model_facts(lm: LanguageModel) -> dict[str, Any]:
    """What the store keeps about a model, and `recorded_subject` reads."""
    adapter = lm.adapter
    return {
        "model": lm.source.name + (f" + {adapter.name}" if adapter else ""),
        "source": asdict(lm.source),
        "adapter": asdict(adapter) if adapter else None,
        "model_dtype": lm.dtype,
    }


def model_identity(lm: LanguageModel) -> list[str]:
    """What goes into a key: the contents, wherever they lie."""
    return [source.revision for source in (lm.source, lm.adapter) if source]


def recorded_model(facts: Mapping[str, Any]) -> LanguageModel:
    source = Source(**facts["source"])
    adapter = Source(**facts["adapter"]) if facts["adapter"] else None
    for part in filter(None, (source, adapter)):
        part.check_unchanged()
    return _lm(source, adapter, facts["model_dtype"])
