"""From what users type, in flags or recipes, to typed configs and the keys that identify work."""

import dataclasses
import difflib
import hashlib
import itertools
import json
import math
import re
from collections.abc import Callable, Collection, Mapping
from functools import cache
from typing import Any, Literal, TypeVar, get_args, get_origin, get_type_hints

from pydantic import TypeAdapter, ValidationError

from tempbench.errors import InputError, require

Settings = Mapping[str, Any]
C = TypeVar("C")

MAX_CELLS = 10_000

_hints: Callable[[Any], dict[str, Any]] = cache(get_type_hints)
_adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)


def nearest(word: str, known: Collection[str]) -> str:
    """The end of a message about an unknown word."""
    close = difflib.get_close_matches(word.lower(), known, 1)
    return f"Did you mean {close[0]}?" if close else f"Choose from {', '.join(sorted(known))}."


def choose(table: Mapping[str, C], name: object, what: str) -> C:
    if str(name) not in table:
        raise InputError(f"There is no {what} {name}. {nearest(str(name), table)}")
    return table[str(name)]


def field_types(*configs: type) -> dict[str, Any]:
    return {name: kind for config in configs for name, kind in _hints(config).items()}


def parse(name: str, value: Any, kind: Any) -> Any:
    """One value in a field's type, whether it came typed from YAML or as text from a flag."""
    if get_origin(kind) is tuple and not isinstance(value, list | tuple):
        value = [part for part in re.split(r"[\s,\[\]]+", str(value)) if part]
    elif str in (kind, *get_args(kind)):
        value = str(value) if type(value) in (int, float) else value
    elif isinstance(value, str) and re.fullmatch(r"\d+(\.\d+)?e\d\d?", value):
        value = float(value)
    elif isinstance(value, bool) and bool not in (kind, *get_args(kind)):
        value = str(value)
    try:
        return _adapter(kind).validate_python(value)
    except ValidationError as error:
        raise InputError(f"{name} cannot be {value!r}. {error.errors()[0]['msg']}.") from error


def make(config: type[C], settings: Settings) -> C:
    """A config dataclass from settings, all of which it must know."""
    types = field_types(config)
    values = {k: parse(k, v, choose(types, k, "setting")) for k, v in settings.items()}
    for field in dataclasses.fields(config):  # type: ignore[arg-type]
        given = field.name in values or field.default is not dataclasses.MISSING
        require(given, f"The setting {field.name} is needed.")
    return config(**values)


def _check_unambiguous(name: str, text: str) -> None:
    """`--steps 1,500` is likelier one number than two, and `--d-sae 64,128` is not."""
    if name not in ("k_pos", "window", "seed") and re.fullmatch(r"[1-9]\d?(,\d{3})+", text):
        require(
            all(part[0] != "0" and int(part).bit_count() == 1 for part in text.split(",")),
            f"{name} {text} could be one number or a list. Write {text.replace(',', '')}, or "
            f'"{text.replace(",", ", ")}" for a sweep.',
        )


def _options(name: str, value: Any, kind: Any) -> list[Any]:
    if get_origin(kind) is tuple:
        nested = isinstance(value, list) and value and isinstance(value[0], list)
        return list(value) if nested else [value]
    if isinstance(value, str) and (
        get_origin(kind) is Literal or str not in (kind, *get_args(kind))
    ):
        _check_unambiguous(name, value)
        return [part.strip() for part in value.split(",")]
    return value if isinstance(value, list) else [value]


def grid(settings: Settings, types: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Every combination of the settings that are lists, or comma lists of anything but text."""
    options = {}
    for name, value in settings.items():
        kind = choose(types, name, "setting")
        options[name] = list(
            dict.fromkeys(parse(name, v, kind) for v in _options(name, value, kind))
        )
        require(options[name], f"The list for {name} is empty.")
    size = math.prod(map(len, options.values()))
    require(size <= MAX_CELLS, f"This sweep has {size:,} cells; the limit is {MAX_CELLS:,}.")
    return [dict(zip(options, cell, strict=True)) for cell in itertools.product(*options.values())]


def changed(config: Any) -> dict[str, Any]:
    """The fields that affect the result and are not at their default.

    Keys are made from these, so a field added later leaves old keys as they were. In return, a
    dataclass default may only change together with its stage's method version.
    """
    fields = (field for field in dataclasses.fields(config) if field.compare)
    return {f.name: getattr(config, f.name) for f in fields if getattr(config, f.name) != f.default}


def as_text(values: Settings) -> str:
    """Settings as `--set` would take them."""

    def text(value: Any) -> str:
        if isinstance(value, tuple | list):
            return ",".join(map(text, value))
        return str(value).lower() if isinstance(value, bool) else str(value)

    return " ".join(f"{name}={text(value)}" for name, value in values.items())


def make_key(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


def make_name(key: str, *parts: object) -> str:
    """A default name, which is also safe as a folder's name and in a shell."""
    words = (re.sub(r"[^A-Za-z0-9.]+", "-", str(part))[:40].strip("-.") for part in parts)
    return "-".join([*filter(None, words), key[:6]])
