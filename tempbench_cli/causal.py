"""The commands that steer a model and judge what it writes."""

from typing import Annotated

import typer
from typer import Argument, Option

from tempbench_cli import options
from tempbench_cli.options import ask, open_store, settings
from tempbench_cli.render import say, show


def judge(
    context: typer.Context,
    rubric: Annotated[
        str, Argument(help="backtracking, coherence, sentences, alignment, or a YAML file.")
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
    import stages.judge
    from stages.judge.panel import Panel

    values = settings(
        assignments,
        rubric=rubric,
        data=data,
        judge=judge,
        against=against,
        label_column=label_column,
        all=everything or None,
        batch=batch or None,
        max_cost=max_cost,
        yes=yes or None,
    )
    judging, rest = stages.judge.split_settings(values, stages.judge.GradeConfig)
    show(stages.judge.judge(Panel(open_store(context, store), judging, ask), rest))
    say('Next: tempbench report --sql "FROM judge_calls"')
