"""`tempbench judge`."""

from typing import Annotated

import typer
from typer import Argument, Option

from tempbench_cli import options
from tempbench_cli.options import open_bench, settings
from tempbench_cli.render import conclude


def judge(
    context: typer.Context,
    rubric: Annotated[
        str,
        Argument(help="backtracking, coherence, sentences, alignment, explain, or a YAML file."),
    ],
    data: options.Data = None,
    judge: options.Judge = None,
    against: Annotated[
        str | None, Option(metavar="MODEL", help="A second judge, to measure agreement with.")
    ] = None,
    label_column: Annotated[
        str | None, Option(metavar="C", help="Your own labels in --data, likewise.")
    ] = None,
    everything: Annotated[
        bool, Option("--all", help="Every generation, not just those that studies need.")
    ] = False,
    batch: options.Batch = False,
    max_cost: options.MaxCost = None,
    yes: options.Yes = False,
    assignments: options.Set = None,
    store: options.StoreOption = None,
) -> None:
    """Grade the store's generations, or a file's `prompt` and `generation` columns."""
    values = settings(
        assignments,
        rubric=rubric,
        data=data,
        against=against,
        label_column=label_column,
        all=everything or None,
        judge=judge,
        batch=batch or None,
        max_cost=max_cost,
        yes=yes or None,
    )
    conclude(lambda: open_bench(context, store).judge(**values))
