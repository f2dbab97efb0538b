"""The model that a command names, or that a cache was made from."""

from collections.abc import Mapping
from dataclasses import asdict
from functools import lru_cache
from typing import Any

import transformers

from stages.configs import shipped
from tempbench.subject.model import Subject
from tempbench.subject.source import Source, locate

transformers.logging.disable_progress_bar()


@lru_cache(maxsize=1)
def _subject(source: Source, adapter: Source | None, dtype: str) -> Subject:
    """Consecutive cells mostly want the same model."""
    return Subject(source, adapter, dtype)


def named_subject(model: str, adapter: str | None = None, dtype: str = "auto") -> Subject:
    """`model` is an alias from `models.yaml`, a Hub id or a folder."""
    source = locate(shipped("models").get(model.lower(), model))
    return _subject(source, locate(adapter, adapter=True) if adapter else None, dtype)


def subject_facts(subject: Subject) -> dict[str, Any]:
    """What the store keeps about a model, and `recorded_subject` reads."""
    adapter = subject.adapter
    return {
        "model": subject.source.name + (f" + {adapter.name}" if adapter else ""),
        "source": asdict(subject.source),
        "adapter": asdict(adapter) if adapter else None,
        "model_dtype": subject.dtype,
    }


def subject_identity(subject: Subject) -> list[str]:
    """What goes into a key: the contents, wherever they lie."""
    return [source.revision for source in (subject.source, subject.adapter) if source]


def recorded_subject(facts: Mapping[str, Any]) -> Subject:
    source = Source(**facts["source"])
    adapter = Source(**facts["adapter"]) if facts["adapter"] else None
    for part in filter(None, (source, adapter)):
        part.check_unchanged()
    return _subject(source, adapter, facts["model_dtype"])
