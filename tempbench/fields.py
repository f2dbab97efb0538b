"""The settings that a config class takes."""

from collections.abc import Callable
from dataclasses import fields
from functools import cache
from typing import Any, get_type_hints

_hints: Callable[[Any], dict[str, Any]] = cache(get_type_hints)


def field_types(*configs: type) -> dict[str, Any]:
    """The type of each field of some dataclasses."""
    return {
        field.name: _hints(config)[field.name] for config in configs for field in fields(config)
    }


def plain(value: Any) -> Any:
    """A NumPy or torch number or array in Python's own types. Any other value stays as it is."""
    return value.tolist() if hasattr(value, "tolist") else value
