"""`tempbench judge`."""

from typing import Annotated

from typer import Argument, Context, Option

from tempbench_cli import options
from tempbench_cli.render import conclude


def judge(
    ctx: Context,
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
        str | None, Option(metavar="C", help="A column of your labels, to measure agreement with.")
    ] = None,
    all: Annotated[
        bool | None, Option("--all", help="Every generation, not just those that studies need.")
    ] = None,
    batch: options.Batch = None,
    max_cost: options.MaxCost = None,
    yes: options.Yes = None,
    assignments: options.Set = None,
    dry_run: options.DryRun = False,
    store: options.StoreOption = None,
) -> None:
    """Grade generations with a judge, or explain features.

    It grades the store's generations, or the columns `prompt` and `generation` of --data.
    """
    conclude(lambda: options.open_bench(ctx, store).judge(**options.settings(ctx)))
