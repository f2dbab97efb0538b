"""`tempbench run`."""

from typing import Annotated

import typer
from typer import Argument, Option

from tempbench_cli import options
from tempbench_cli.options import open_bench, settings
from tempbench_cli.render import conclude


def run(
    context: typer.Context,
    recipe: Annotated[str, Argument(help="A shipped recipe such as demo, or a YAML file.")],
    assignments: Annotated[
        list[str] | None, Option("--set", metavar="KEY=VALUE", help="A parameter of the recipe.")
    ] = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="List the work, check its inputs and total its cost.")
    ] = False,
    judge: options.Judge = None,
    batch: options.Batch = False,
    max_cost: options.MaxCost = None,
    yes: options.Yes = False,
    store: options.StoreOption = None,
) -> None:
    """Run a recipe of stages, skipping finished work."""
    judging = settings(None, judge=judge, batch=batch, max_cost=max_cost, yes=yes)
    bench, parameters = open_bench(context, store), settings(assignments)
    conclude(lambda: bench.run(recipe, parameters, dry_run=dry_run, **judging))
