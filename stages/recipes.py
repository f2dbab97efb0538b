"""The `run` stage: a recipe's stages in order, skipping finished work.

A `train` step uses the caches of the `cache` step before it. An `eval` step scores the runs
trained since that step. Either can name its own instead, with `cache` or `runs`.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from stages import cache, train
from stages.eval import evaluate_runs, make_suite, named_runs
from stages.progress import log
from stages.recipe_file import Step, read_recipe
from stages.report.folder import write_report
from stages.report.leaderboards import leaderboards
from stages.report.table import Table
from stages.settings import Settings, as_text, choose, make
from stages.sweep import Sweep, perform_all
from store import Request, Store, StoreError, Work
from tempbench.errors import InputError


@dataclass
class Course:
    """How far a recipe has come."""

    store: Store
    dry_run: bool
    sweep: Sweep = field(default_factory=Sweep)
    tables: list[Table] = field(default_factory=list)
    """What its `report` steps have to show."""
    caches: list[Work | Request] | None = None
    runs: list[Work] | None = None


@dataclass(frozen=True)
class _ReportConfig:
    out: str | None = None


def _cache(course: Course, settings: Settings) -> None:
    cells = cache.plan(course.store, settings)
    sweep = perform_all(course.store, cells, course.dry_run)
    course.caches = [cell.request for cell in cells] if course.dry_run else [*sweep.done]
    course.runs = None
    course.sweep.extend(sweep)


def _train(course: Course, settings: Settings) -> None:
    if course.caches == [] and "cache" not in settings:
        raise InputError("None of the caches to train on could be made.")
    cells, skipped = train.plan(course.store, settings, course.caches or ())
    sweep = perform_all(course.store, cells, course.dry_run, alone=False)
    sweep.skipped += skipped
    course.runs = [*(course.runs or ()), *sweep.done]
    course.sweep.extend(sweep)


def _suite(settings: Settings) -> tuple[str, list[str], dict[str, Any]]:
    rest, names = dict(settings), settings.get("runs", [])
    rest.pop("runs", None)
    return str(rest.pop("suite", None)), names if isinstance(names, list) else [names], rest


def _eval(course: Course, settings: Settings) -> None:
    name, names, rest = _suite(settings)
    if course.dry_run:
        course.sweep.listed.append((f"eval {name} {as_text(rest)}".strip(), "for each run"))
        return
    runs = named_runs(course.store, names) if names or course.runs is None else course.runs
    course.sweep.extend(evaluate_runs(course.store, name, runs, rest, strict=bool(names)))


def _check_eval(store: Store, settings: Settings) -> None:
    name, _, rest = _suite(settings)
    make_suite(store, name, rest)


def _report(course: Course, settings: Settings) -> None:
    if not course.dry_run:
        protocols = {work.facts.get("protocol", "") for work in course.sweep.done}
        course.tables = leaderboards(course.store, protocols if any(protocols) else None)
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
    "report": _Stage(lambda _, settings: make(_ReportConfig, settings), _report),
}


@contextmanager
def _naming(step: Step) -> Iterator[None]:
    try:
        yield
    except (InputError, StoreError) as error:
        raise InputError(f"{step.where}: {error}") from error


def run(store: Store, recipe: str, parameters: Settings, dry_run: bool = False) -> Course:
    steps = read_recipe(recipe, parameters)
    for step in steps:
        with _naming(step):
            choose(_STAGES, step.stage, "stage").check(store, step.settings)
    course = Course(store, dry_run)
    for number, step in enumerate(steps, 1):
        if not dry_run:
            log.info("Step %d of %d: %s", number, len(steps), step.stage)
        with _naming(step):
            _STAGES[step.stage].do(course, step.settings)
    return course
