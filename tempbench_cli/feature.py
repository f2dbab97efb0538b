"""`tempbench feature`."""

from typing import Annotated

from typer import Argument, Context

from tempbench_cli import options
from tempbench_cli.render import show


def feature(
    ctx: Context,
    run: Annotated[str, Argument(help="A run, as `status` names it.")],
    number: Annotated[int, Argument(metavar="N", help="The feature, counted from 0.")],
    store: options.StoreOption = None,
) -> None:
    """Print all that the store knows of a feature."""
    show(options.open_bench(ctx, store).feature(run, number))
