"""The command that scores runs."""

from typing import Annotated

import typer
from typer import Argument, Option

from tempbench_cli import options
from tempbench_cli.options import open_store, settings
from tempbench_cli.render import conclude


def eval(
    context: typer.Context,
    suite: Annotated[
        str,
        Argument(
            help="core, denoising, coupling, probing, preference, backtracking, misalignment or "
            "features."
        ),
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
    from stages.eval import evaluate
    from stages.report.features import best_feature, found_features, steer_command
    from stages.report.leaderboards import leaderboards

    values = settings(
        assignments,
        data=data,
        text_column=text_column,
        label_column=label_column,
        group_column=group_column,
        model=model,
        adapter=adapter,
    )
    opened = open_store(context, store)
    sweep = evaluate(opened, suite, runs or [], values)
    keys = [work.key for work in sweep.done]
    protocols = {work.facts["protocol"] for work in sweep.done}
    tables = [*leaderboards(opened, protocols), *found_features(opened, suite, keys)]
    best = best_feature(opened, keys)
    after = steer_command(*best) if best else "tempbench report --out tempbench-report"
    conclude(opened, sweep, after, tables)
