"""The options that several commands share, and how flags become a stage's settings."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tempbench.errors import require

if TYPE_CHECKING:
    from store import Store

StoreOption = Annotated[
    Path | None,
    typer.Option(
        "--store",
        metavar="DIR",
        help="The store's folder; else $TEMPBENCH_STORE, else ./tempbench-store.",
    ),
]
Set = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Any other setting.")
]
DryRun = Annotated[bool, typer.Option("--dry-run", help="List the work without doing it.")]
Name = Annotated[str | None, typer.Option(help="A name to refer to it by.")]
Data = Annotated[
    str | None,
    typer.Option(
        metavar="SRC", help="A file (JSON Lines, CSV, Parquet, text), a Hub dataset or a source."
    ),
]
TextColumn = Annotated[str | None, typer.Option(metavar="C", help="The column of texts.")]
Adapter = Annotated[
    str | None, typer.Option(metavar="ID", help="A PEFT adapter: Hub id or folder.")
]


def open_store(context: typer.Context, folder: Path | None) -> Store:
    """`--store` may stand before or after the command."""
    from store import Store

    return Store((folder or context.obj).expanduser())


def settings(assignments: list[str] | None, **flags: Any) -> dict[str, Any]:
    """The flags that were given, with every `--set`."""
    values = {name: value for name, value in flags.items() if value is not None}
    for assignment in assignments or ():
        name, equals, value = assignment.partition("=")
        name = name.strip().replace("-", "_")
        require(name and equals, f"--set takes KEY=VALUE, not {assignment}.")
        require(name not in values, f"{name} is given twice. Keep one.")
        values[name] = value.strip()
    return values
