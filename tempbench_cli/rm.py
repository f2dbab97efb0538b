"""`tempbench rm`."""

import sys
from typing import Annotated

import typer
from typer import Argument, Option

from tempbench_cli import options
from tempbench_cli.options import open_bench


def rm(
    context: typer.Context,
    names: Annotated[
        list[str], Argument(help="Caches, runs or evaluation caches, as `status` names them.")
    ],
    yes: Annotated[bool, Option("--yes", help="On a terminal, do not ask first.")] = False,
    store: options.StoreOption = None,
) -> None:
    """Free a cache's or run's disk. Its scores stay."""
    from stages.jobs.resources import size_text

    def agree(question: str) -> bool:
        return yes or not sys.stdin.isatty() or options.ask(question)

    freed = open_bench(context, store, agree).rm(*names)
    print(f"Freed {size_text(freed)}. Scores stay, and the same command makes the work again.")
