"""The commands that steer a model and judge what it writes."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from tempbench_cli import features, options
from tempbench_cli.options import ask, open_store, settings
from tempbench_cli.render import conclude, say, show

if TYPE_CHECKING:
    from stages.grading.judges import Judges
    from stages.jobs.graph import Results
    from stages.table import Table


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
    import stages.judge
    from stages.grading.judges import Judges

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
    if rubric == "explain" and "data" not in values:
        features.explain(context, store, values)
        return
    judging, rest = stages.judge.split_settings(values, stages.judge.GradeConfig)
    show(stages.judge.judge(Judges(open_store(context, store), judging, ask), rest))
    say('Next: tempbench report --sql "FROM judge_calls"')


def steer(
    context: typer.Context,
    study: Annotated[str, Argument(help="backtracking, misalignment, prompt or traces.")],
    runs: Annotated[
        list[str] | None, Argument(help="By default every finished run that fits the model.")
    ] = None,
    model: Annotated[
        str | None, Option(help="The model to steer; by default the one the run was trained on.")
    ] = None,
    adapter: options.Adapter = None,
    data: Annotated[
        str | None,
        Option(metavar="SRC", help="What to mine on: labelled traces, or users' messages."),
    ] = None,
    feature: Annotated[int | None, Option(metavar="N", help="The feature to steer.")] = None,
    prompt: Annotated[str | None, Option(metavar="TEXT", help="For `steer prompt`.")] = None,
    magnitudes: Annotated[
        str | None, Option(metavar="LIST", help="Such as -1,0.5,1; a study has the paper's.")
    ] = None,
    judge: options.Judge = None,
    batch: options.Batch = False,
    max_cost: options.MaxCost = None,
    yes: options.Yes = False,
    assignments: options.Set = None,
    store: options.StoreOption = None,
) -> None:
    """Run a steering study, or see what one feature does to a prompt."""
    import stages.steer
    from stages.grading.judges import Judges
    from stages.judge import split_settings
    from stages.report.leaderboards import leaderboards
    from stages.settings import choose

    values = settings(
        assignments,
        model=model,
        adapter=adapter,
        data=data,
        feature=feature,
        prompt=prompt,
        magnitudes=magnitudes,
        judge=judge,
        batch=batch or None,
        max_cost=max_cost,
        yes=yes or None,
    )
    judging, rest = split_settings(values, choose(stages.steer.CONFIGS, study, "study"))
    judges = Judges(open_store(context, store), judging, ask)
    sweep, tables = stages.steer.steer(judges, study, runs or [], rest)
    if protocols := {work.facts["protocol"] for work in sweep.done if "protocol" in work.facts}:
        tables = leaderboards(judges.store, protocols)
    after = "tempbench cache MODEL --data FILE --text-column trace" if study == "traces" else None
    conclude_judged(judges, sweep, after or f"tempbench eval {study}", tables)


def conclude_judged(judges: Judges, sweep: Results, next_command: str, tables: list[Table]) -> None:
    """With `--judge later`, what comes next is the grading."""
    grading = "; ".join(judges.waiting.values())
    conclude(judges.store, replace(sweep, done=[]) if grading else sweep, next_command, tables)
    if grading:
        say(f"Next, where there is a network: {grading}. Then repeat this command.")
