"""The `run` stage: a recipe's stages in order, skipping finished work.

A `train` step uses the caches of the `cache` step before it. An `eval` or `steer` step takes the
runs trained since that step. Each can name its own instead, with `cache` or `runs`. A value
`shipped:NAME` stands for a file in `configs/samples`.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from stages import cache, judge, steer, train
from stages.ahead import stretch, work_ahead
from stages.cache.text import CacheConfig
from stages.data.source import PYTHON_DOCS
from stages.eval import evaluate_runs, make_suite, named_runs
from stages.forecast import Forecast
from stages.grading.judges import JudgeConfig, Judges, Need
from stages.grading.rubric import load_rubric
from stages.jobs.graph import Job, Results, perform_all
from stages.jobs.progress import log
from stages.jobs.recipe_file import Step, read_recipe
from stages.jobs.workers import leads
from stages.judge.explain import ExplainConfig, explain, explain_calls, explains
from stages.report.leaderboards import leaderboards
from stages.report.site import write_report
from stages.settings import Settings, as_text, choose, make
from stages.table import Table
from store import Request, Store, StoreError, Work
from tempbench.errors import InputError, require
from tempbench.shipped import FOLDER
from tempbench.training.trainer import TrainConfig

WIDEST = 32_768
"""The paper's largest d_sae, for a bill where a recipe names none."""


@dataclass
class Course:
    """How far a recipe has come."""

    store: Store
    dry_run: bool
    judges: Judges
    forecast: Forecast
    """Filled in by a dry run."""
    results: Results = field(default_factory=Results)
    tables: list[Table] = field(default_factory=list)
    """What its `steer` and `judge` steps, or a dry run, have to show."""
    boards: list[Table] = field(default_factory=list)
    """What its last `report` step has to show."""
    caches: list[Work | Request] | None = None
    runs: list[Work] | None = None
    promised: set[str] = field(default_factory=set)
    """In a dry run, the files that earlier steps would have written."""


@dataclass(frozen=True)
class _ReportConfig:
    out: str | None = None


def _foresee_caches(course: Course, settings: Settings) -> list[Job]:
    """An input that is out of reach is noted, so that one dry run finds them all."""
    forecast, plans = course.forecast, settings
    if promised := str(settings.get("data")) in course.promised:
        plans = {**settings, "data": PYTHON_DOCS, "text_column": "text"}  # only its size matters
    for config in cache.configs(plans):
        if isinstance(config, CacheConfig):
            forecast.model(config.model)
            forecast.model(config.adapter, adapter=True)
            forecast.data(None if promised else config.data)
    try:
        cells = cache.plan(course.store, plans)
    except InputError as error:
        if str(error) not in forecast.access.values():
            raise
        forecast.partial = True
        return []
    forecast.count([cell.request for cell in cells])
    name = f"cache of {settings.get('data')}"
    return [replace(c, request=replace(c.request, name=name)) if promised else c for c in cells]


def _cache(course: Course, settings: Settings) -> None:
    cells = (
        _foresee_caches(course, settings) if course.dry_run else cache.plan(course.store, settings)
    )
    results = perform_all(course.store, cells, course.dry_run)
    course.caches = [cell.request for cell in cells] if course.dry_run else [*results.done]
    course.runs = None
    course.results.extend(results)


def _train(course: Course, settings: Settings) -> None:
    if course.caches == [] and "cache" not in settings:
        require(course.dry_run, "None of the caches to train on could be made.")
        for _, values in train.combinations(settings):
            course.forecast.runs += 1
            course.forecast.steps += values.get("steps", TrainConfig.steps)
        return
    cells, skipped = train.plan(course.store, settings, course.caches or ())
    results = perform_all(course.store, cells, course.dry_run, alone=False)
    results.skipped += skipped
    if course.dry_run:
        course.forecast.count([cell.request for cell in cells])
    course.runs = [*(course.runs or ()), *results.done]
    course.results.extend(results)


def _parts(settings: Settings, kind: str) -> tuple[str, list[str], dict[str, Any]]:
    """The suite or study that a step names, its runs, and its other settings."""
    rest, names = dict(settings), settings.get("runs", [])
    rest.pop("runs", None)
    return str(rest.pop(kind, None)), names if isinstance(names, list) else [names], rest


def _eval(course: Course, settings: Settings) -> None:
    name, names, rest = _parts(settings, "suite")
    if course.dry_run:
        course.results.listed.append((f"eval {name} {as_text(rest)}".strip(), "for each run"))
        course.forecast.suite(name, rest)
        return
    runs = named_runs(course.store, names) if names or course.runs is None else course.runs
    course.results.extend(evaluate_runs(course.store, name, runs, rest, strict=bool(names)))


def _check_eval(store: Store, settings: Settings) -> None:
    name, _, rest = _parts(settings, "suite")
    make_suite(store, name, rest)


def _steer(course: Course, settings: Settings) -> None:
    name, names, rest = _parts(settings, "study")
    if not course.dry_run:
        require(course.runs != [] or names or name == "traces", "No run to steer could be trained.")
        results, tables = steer.steer(course.judges, name, names, rest, course.runs)
        course.results.extend(results)
        course.tables += tables
        return
    config = steer.make_config(name, rest)
    course.forecast.model(config.model)
    course.forecast.model(config.adapter, adapter=True)
    for source in set(config.sources()) - course.promised:
        course.forecast.data(source)
    if isinstance(config, steer.ExportConfig) and not Path(config.out).expanduser().exists():
        course.promised.add(config.out)
    course.results.listed.append((f"steer {name}", "once" if name == "traces" else "for each run"))


def _check_steer(store: Store, settings: Settings) -> None:
    name, _, rest = _parts(settings, "study")
    steer.make_config(name, rest)


def _judge(course: Course, settings: Settings) -> None:
    if course.dry_run:
        state = "for each run" if explains(settings) else "not in the totals"
        course.results.listed.append((f"judge {settings['rubric']}", state))
    elif explains(settings):
        results, tables = explain(course.judges, settings, course.runs)
        course.results.extend(results)
        course.tables += tables
    else:
        course.tables += judge.judge(course.judges, settings)


def _check_judge(store: Store, settings: Settings) -> None:
    if explains(settings):
        make(ExplainConfig, settings)
    else:
        load_rubric(make(judge.GradeConfig, settings).rubric)


def _report(course: Course, settings: Settings) -> None:
    if not course.dry_run and leads():
        protocols = {work.facts.get("protocol", "") for work in course.results.done}
        course.boards = leaderboards(course.store, protocols if any(protocols) else None)
        if out := make(_ReportConfig, settings).out:
            write_report(course.store, Path(out).expanduser())


class _Stage(NamedTuple):
    check: Callable[[Store, Settings], object]
    """Quick, and needs nothing that an earlier step makes."""
    do: Callable[[Course, Settings], None]


_STAGES = {
    "cache": _Stage(lambda _, settings: cache.configs(settings), _cache),
    "train": _Stage(lambda _, settings: train.combinations(settings), _train),
    "eval": _Stage(_check_eval, _eval),
    "steer": _Stage(_check_steer, _steer),
    "judge": _Stage(_check_judge, _judge),
    "report": _Stage(lambda _, settings: make(_ReportConfig, settings), _report),
}


@contextmanager
def _naming(step: Step) -> Iterator[None]:
    try:
        yield
    except (InputError, StoreError) as error:
        raise InputError(f"{step.where}: {error}") from error


def _with_samples(step: Step) -> Step:
    samples = {
        name: str(FOLDER / "samples" / value.removeprefix("shipped:"))
        for name, value in step.settings.items()
        if isinstance(value, str) and value.startswith("shipped:")
    }
    return step._replace(settings=step.settings | samples)


def _judge_calls(judges: Judges, steps: Sequence[Step]) -> list[Need]:
    needs, caches, runs, latents = [], 1, 0, WIDEST
    for step in steps:
        with _naming(step):
            if step.stage == "cache":
                caches, runs = len(cache.configs(step.settings)), 0
            elif step.stage == "train":
                runs += caches * len(cells := train.combinations(step.settings))
                latents = max(values.get("d_sae") or WIDEST for _, values in cells)
            elif step.stage == "judge" and explains(step.settings):
                count = runs or len(judges.store.work("kind = 'run'"))
                needs.append(explain_calls(step.settings, count, latents))
            elif step.stage == "steer":
                name, names, rest = _parts(step.settings, "study")
                count = len(names) or runs or len(judges.store.work("kind = 'run'"))
                needs += steer.planned_calls(judges, name, steer.make_config(name, rest), count)
    return needs


def run(
    store: Store,
    recipe: str,
    parameters: Settings,
    dry_run: bool = False,
    judges: Judges | None = None,
) -> Course:
    """It stops at a step whose rows wait for a judge. Any question comes before the first step."""
    steps = [*map(_with_samples, read_recipe(recipe, parameters))]
    judges = judges or Judges(store, JudgeConfig())
    for step in steps:
        with _naming(step):
            choose(_STAGES, step.stage, "stage").check(store, step.settings)
    course, needs = Course(store, dry_run, judges, Forecast(judges)), _judge_calls(judges, steps)
    if not dry_run:
        judges.announce(needs)
    ahead = 0
    for number, step in enumerate(steps, 1):
        if not dry_run:
            if number > ahead and (free := stretch(steps[number - 1 :])):
                work_ahead(store, free, course.caches or ())
                ahead = number - 1 + len(free)
            log.info("Step %d of %d: %s", number, len(steps), step.stage)
        with _naming(step):
            _STAGES[step.stage].do(course, step.settings)
        if judges.waiting:
            break
    if dry_run:
        course.tables = course.forecast.conclude(needs)
        if faults := course.forecast.faults:
            course.results.failed.append(
                (recipe, f"{faults} of its inputs are not ready; see above.")
            )
    course.tables += course.boards
    return course
