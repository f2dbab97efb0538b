"""The error that a user can fix, and the checks that raise it."""

import difflib
from collections.abc import Collection, Mapping
from typing import TypeVar

T = TypeVar("T")


class InputError(Exception):
    """A mistake in what was asked for. The message gives the cause and the fix."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise InputError(message)


def require_positive(config: object, *names: str, or_zero: bool = False) -> None:
    """Check the named fields of a config. None, which stands for a default, passes."""
    for name in names:
        value = getattr(config, name)
        require(
            value is None or 0 < value < float("inf") or (or_zero and value == 0),
            f"{name} must be {'0 or more' if or_zero else 'above 0'}, not {value}.",
        )


def nearest(word: str, known: Collection[str]) -> str:
    """The end of a message about an unknown word: the closest known one, or else all of them."""
    close = difflib.get_close_matches(word.lower(), known, 1)
    return f"Did you mean {close[0]}?" if close else f"Choose from {', '.join(sorted(known))}."


def choose(table: Mapping[str, T], name: object, what: str) -> T:
    """Look a name up. `what` says in the error what kind of name it is."""
    if str(name) not in table:
        raise InputError(f"There is no {what} {name}. {nearest(str(name), table)}")
    return table[str(name)]
