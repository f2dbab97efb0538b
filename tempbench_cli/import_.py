"""`tempbench import`."""

from typing import Annotated

from typer import Argument, Context, Option

from tempbench_cli import options
from tempbench_cli.render import conclude


def import_(
    ctx: Context,
    source: Annotated[
        str,
        Argument(help="A folder, a weights file, OWNER/REPO/FOLDER on the Hub, or another store."),
    ],
    cache: Annotated[
        str | None, Option(metavar="NAME", help="By default the latest of its model and layer.")
    ] = None,
    layer: Annotated[
        int | None, Option(metavar="L", help="The layer it reads, if its files do not say.")
    ] = None,
    activation: Annotated[
        str | None, Option(metavar="KIND", help="For a weights file: relu, topk or jumprelu.")
    ] = None,
    k_pos: Annotated[
        int | None, Option(metavar="K", help="For topk: the latents kept for each position.")
    ] = None,
    window: Annotated[
        int | None, Option(metavar="T", help="For a weights file: the positions that it reads.")
    ] = None,
    subtract_bias: Annotated[
        bool | None, Option(help="For a weights file: whether b_dec is taken off the input.")
    ] = None,
    name: options.Name = None,
    assignments: options.Set = None,
    store: options.StoreOption = None,
) -> None:
    """Import a saved dictionary, or merge in another store.

    It reads TempBench, SAELens, sparsify, Gemma Scope, dictionary_learning and bare weights.
    """
    conclude(lambda: options.open_bench(ctx, store).import_(**options.settings(ctx)))
