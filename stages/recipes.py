"""`run`: a recipe's steps, skipping finished work.

A `train` step uses the caches of the `cache` step before it. An `eval` or `steer` step takes the
runs trained since that step. Each can name its own instead, with `cache` or `runs`.
A `run` step includes another recipe, by name or by a path from this file. Paths to data start from
the working directory. A `steer` step takes a `study`, and a `judge` step a `rubric`.
"""

from collections.abc import Callable
from functools import partial

from stages.cache import CacheStep
from stages.eval import EvalStep
from stages.grading.judges import Judges
from stages.grading.prices import dollars
from stages.jobs.dry_run import OK
from stages.jobs.recipe_file import read_recipe
from stages.jobs.steps import Context, Step, naming, run_steps
from stages.judge import JudgeStep
from stages.report.step import ReportStep
from stages.settings import Settings
from stages.steer import SteerStep
from stages.train import TrainStep
from store.metadata import RunMetadata
from tempbench.errors import choose


def run_recipe(context: Context, recipe: str, parameters: Settings, judges: Judges) -> bool:
    """Fill in the context's results, and return whether the recipe got to a `report` step.

    Every step's settings are checked, and any question is asked, before the first step starts.
    """
    stages: dict[str, Callable[[Settings], Step]] = {
        "cache": CacheStep,
        "train": TrainStep,
        "eval": EvalStep,
        "steer": partial(SteerStep, judges=judges),
        "judge": partial(JudgeStep, judges=judges),
        "report": ReportStep,
    }
    steps, preview, results = [], context.preview, context.results
    preview.stored_runs = len(context.store.work(RunMetadata))
    for stage, settings, where in read_recipe(recipe, parameters):
        with naming(where):
            steps.append(step := choose(stages, stage, "stage")(settings))
            step.where = where
            step.preview(preview)
    if not context.dry_run:
        judges.announce(judges.expected)
        run_steps(context, steps)
        return not results.waiting and any(isinstance(step, ReportStep) for step in steps)
    for need in () if judges.later else judges.expected:
        preview.inputs["judge", judges.name(need.rubric)] = partial(judges.check, need.rubric)
    preview.check_inputs()
    run_steps(context, steps)
    calls, cost = judges.estimate(judges.expected)
    results.tables += preview.tables(context.store, calls, dollars(cost))
    if faults := sum(state != OK for state in preview.access.values()):
        results.failed.append((recipe, f"{faults} of its inputs are not ready; see above."))
    return False
