"""What goes into the store and what comes out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

Tables = Mapping[str, Sequence[Mapping[str, Any]]]
"""Rows to add, by table. The store fills in each row's `key`."""


@dataclass(frozen=True, kw_only=True)
class Request:
    """A piece of work that someone asks for."""

    key: str
    """A hash of everything that decides the result."""
    kind: str
    default_name: str
    name: str | None = None
    """The name that the user chose."""
    has_folder: bool = True
    config: Mapping[str, Any]
    """Every setting, resolved."""
    facts: Mapping[str, Any]
    """What later stages and the views need to know about it."""
    whereabouts: Mapping[str, Any] = field(default_factory=dict)
    """Those facts that say where an input lies. Asking for finished work again renews them."""
    inputs: Sequence[str] = ()
    """The keys of the work that it is made from."""
    total: int = 0
    """Units of progress, such as steps."""


@dataclass(frozen=True)
class Outcome:
    """What finished work adds to the store, in the transaction that marks it done."""

    facts: Mapping[str, Any] = field(default_factory=dict)
    tables: Tables = field(default_factory=dict)


@dataclass(frozen=True)
class Work:
    """A row of the table `work`."""

    key: str
    kind: str
    name: str
    default_name: str
    path: str | None
    status: Literal["running", "interrupted", "failed", "done", "removed"]
    """Only `Store.observed` gives `removed`: done, but with its folder gone."""
    error: str | None
    config: dict[str, Any]
    facts: dict[str, Any]
    inputs: list[str]
    progress: int
    total: int
    seconds: float
