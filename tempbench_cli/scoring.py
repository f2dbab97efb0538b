"""The command that scores runs."""

from typing import Annotated

import typer
from typer import Argument

from tempbench_cli import options
from tempbench_cli.options import open_store, settings
from tempbench_cli.render import conclude


def eval(
    context: typer.Context,
    suite: Annotated[str, Argument(help="core, denoising or coupling.")],
    runs: Annotated[
        list[str] | None, Argument(help="By default every finished run that suits the suite.")
    ] = None,
    assignments: options.Set = None,
    store: options.StoreOption = None,
) -> None:
    """Score runs on a suite."""
    from stages.eval import evaluate
    from stages.report.leaderboards import leaderboards

    opened = open_store(context, store)
    sweep = evaluate(opened, suite, runs or [], settings(assignments))
    protocols = {work.facts["protocol"] for work in sweep.done}
    conclude(
        opened, sweep, "tempbench report --out tempbench-report", leaderboards(opened, protocols)
    )
