"""`tempbench eval`."""

from typing import Annotated

import typer
from typer import Argument, Option

from tempbench_cli import options
from tempbench_cli.options import open_bench, settings
from tempbench_cli.render import conclude


def eval(
    context: typer.Context,
    suite: Annotated[
        str,
        Argument(help="Such as core, probing or denoising. An unknown name lists them all."),
    ],
    runs: Annotated[
        list[str] | None, Argument(help="By default every finished run that suits the suite.")
    ] = None,
    data: options.Data = None,
    text_column: options.TextColumn = None,
    label_column: Annotated[str | None, Option(metavar="C", help="The column of labels.")] = None,
    group_column: Annotated[
        str | None, Option(metavar="C", help="Rows that share it stay on one side of a split.")
    ] = None,
    model: Annotated[
        str | None, Option(help="Read another model of the same shape: alias, Hub id or folder.")
    ] = None,
    adapter: options.Adapter = None,
    assignments: options.Set = None,
    store: options.StoreOption = None,
) -> None:
    """Score runs on a suite."""
    values = settings(
        assignments,
        suite=suite,
        runs=runs or [],
        data=data,
        text_column=text_column,
        label_column=label_column,
        group_column=group_column,
        model=model,
        adapter=adapter,
    )
    conclude(lambda: open_bench(context, store).eval(**values))
