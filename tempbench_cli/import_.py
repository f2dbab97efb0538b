"""`tempbench import`."""

from typing import Annotated

import typer
from typer import Argument, Option

from tempbench_cli import options
from tempbench_cli.options import open_bench, settings
from tempbench_cli.render import conclude


def import_(
    context: typer.Context,
    source: Annotated[str, Argument(help="A folder, or OWNER/REPO/FOLDER on the Hub.")],
    cache: Annotated[
        str | None, Option(metavar="NAME", help="By default the latest of its model and layer.")
    ] = None,
    layer: Annotated[
        int | None, Option(metavar="L", help="The layer it reads, if its files do not say.")
    ] = None,
    name: options.Name = None,
    assignments: options.Set = None,
    store: options.StoreOption = None,
) -> None:
    """Make a run of a SAELens, sparsify, Gemma Scope or dictionary_learning dictionary."""
    values = settings(
        assignments,
        source=source,
        cache=cache,
        layer=layer,
        name=name,
    )
    conclude(lambda: open_bench(context, store).import_(**values))
