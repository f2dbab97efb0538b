"""`tempbench feature`."""

from typing import Annotated

import typer
from typer import Argument

from tempbench_cli import options
from tempbench_cli.options import open_bench
from tempbench_cli.render import show


def feature(
    context: typer.Context,
    run: Annotated[str, Argument(help="A run, as `status` names it.")],
    number: Annotated[int, Argument(metavar="N", help="The feature, counted from 0.")],
    store: options.StoreOption = None,
) -> None:
    """Print a feature's top windows, its profile, and the labels that it predicts."""
    show(open_bench(context, store).feature(run, number))
