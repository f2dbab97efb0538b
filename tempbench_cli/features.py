"""The commands that look at single features."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument

from tempbench.errors import require
from tempbench_cli import options
from tempbench_cli.options import ask, open_store
from tempbench_cli.render import conclude

REPORT = "tempbench report --out tempbench-report"


def explain(context: typer.Context, store: Path | None, values: dict[str, Any]) -> None:
    """`judge explain`."""
    from stages.grading.judges import Judges
    from stages.judge import split_settings
    from stages.judge.explain import ExplainConfig, explain

    judging, rest = split_settings(values, ExplainConfig)
    judges = Judges(open_store(context, store), judging, ask)
    require(not judges.later, "`later` postpones grading in a study. Here, name a judge.")
    sweep, tables = explain(judges, rest)
    conclude(judges.store, sweep, REPORT, tables)


def exclusive(
    context: typer.Context,
    text: Annotated[str, Argument(help="Up to 128 tokens.")],
    runs: Annotated[list[str] | None, Argument(help="By default every finished run.")] = None,
    store: options.StoreOption = None,
) -> None:
    """Find the feature that each token of a text has most to itself (Figure 17)."""
    from stages.eval import named_runs
    from stages.eval.exclusive import exclusive

    opened = open_store(context, store)
    sweep, tables = exclusive(opened, named_runs(opened, runs or []), text)
    conclude(opened, sweep, REPORT, tables)
