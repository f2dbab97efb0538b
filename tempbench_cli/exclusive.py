"""`tempbench exclusive`."""

from typing import Annotated

from typer import Argument, Context

from tempbench_cli import options
from tempbench_cli.render import conclude


def exclusive(
    ctx: Context,
    text: Annotated[str, Argument(help="Up to 128 tokens.")],
    runs: Annotated[list[str] | None, Argument(help="By default every finished run.")] = None,
    store: options.StoreOption = None,
) -> None:
    """Find each token's most exclusive feature in a text.

    That is the feature which the token has most to itself, as in the paper's Figure 17.
    """
    conclude(lambda: options.open_bench(ctx, store).exclusive(text, runs))
