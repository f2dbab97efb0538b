"""The `eval` stage: a suite's scores for some runs, beside its controls."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from stages.eval.core import Core
from stages.eval.detection import Backtracking, Misalignment
from stages.eval.features import Features
from stages.eval.preference import Preference
from stages.eval.probing import Probing
from stages.eval.suite import Run, Suite
from stages.eval.synthetic import Coupling, Denoising
from stages.jobs.graph import Job, Results, perform_all
from stages.jobs.progress import log
from stages.jobs.workers import launched
from stages.settings import Settings, as_text, changed, choose, make, make_key, make_name
from store import Request, Store, Work
from tempbench.devices import default_device, describe
from tempbench.errors import InputError, require

ROWS = 100_000
"""About as many windows as an evaluation encodes, to rank it among training runs."""
SUITES: dict[str, type[Suite[Any]]] = {
    "core": Core,
    "denoising": Denoising,
    "coupling": Coupling,
    "probing": Probing,
    "preference": Preference,
    "backtracking": Backtracking,
    "misalignment": Misalignment,
    "features": Features,
}


def make_suite(store: Store, name: str, settings: Settings) -> Suite[Any]:
    kind = choose(SUITES, name, "suite")
    return kind(store, make(kind.config_type, settings))


def _cell(name: str, suite: Suite[Any], run: Run, controls: bool) -> Job:
    data, settings, layer = suite.dataset(run), changed(suite.config), run.config.layer
    scored = [run.cache.key, layer] if controls else [run.work.key]
    protocol = make_key(name, suite.version, settings, data.contents)
    key = make_key("eval", protocol, scored)
    request = Request(
        key=key,
        kind="evaluation",
        default_name=make_name(key, name, "controls" if controls else run.work.default_name),
        has_folder=False,
        config=asdict(suite.config),
        facts={
            "suite": name,
            "run": None if controls else run.work.key,
            "cache": run.cache.key,
            "layer": layer,
            "data": data.label,
            "model": data.model,
            "judge": data.judge,
            "settings": as_text(settings),
            "protocol": protocol,
            "question": make_key(name, settings, data.origin, scored),
        },
        inputs=[run.cache.key if controls else run.work.key],
    )
    score = suite.controls if controls else suite.score
    # A lone process keeps the runs' order, in which it seldom changes models.
    cost = ROWS * run.work.facts["parameters"] * launched()
    device = describe(default_device())
    return Job(request, lambda running: score(run), device, lambda: suite.prepare(run), cost=cost)


def cells_for(name: str, suite: Suite[Any], run: Run) -> list[Job]:
    """The run's controls, if the suite has any, and its own scores."""
    kinds = (True, False) if suite.has_controls else (False,)
    return [_cell(name, suite, run, controls) for controls in kinds]


def named_runs(store: Store, names: Sequence[str]) -> list[Work]:
    """The runs of these names, or with no names every finished run."""
    runs = [store.observed(store.find("run", name)) for name in names]
    for run in runs:
        state = "was removed" if run.status == "removed" else "is not finished"
        require(
            run.status == "done",
            f"The run {run.name} {state}. Repeat its `tempbench train` command.",
        )
    if not names:
        made = store.work("kind = 'run' AND status = 'done'")
        runs = [run for run in map(store.observed, made) if run.status == "done"]
        if len(runs) < len(made):
            log.info("Leaving out %d removed run(s).", len(made) - len(runs))
    require(runs, f"There is no finished run in {store.root}. Make one with `tempbench train`.")
    return runs


def evaluate_runs(
    store: Store, name: str, runs: Sequence[Work], settings: Settings, strict: bool = False
) -> Results:
    """Runs that do not suit the suite are skipped with the reason or, if `strict`, refused."""
    suite, caches = make_suite(store, name, settings), store.work("kind = 'cache'")
    by_key = {cache.key: cache for cache in caches}
    cells, skipped = [], []
    for work in runs:
        run = Run(store, work, by_key[work.facts["cache"]])
        if skip_reason := suite.skip_reason(run):
            require(not strict, f"eval {name} cannot score {work.name}. {skip_reason}")
            skipped.append((work.name, skip_reason))
            continue
        cells += cells_for(name, suite, run)
    if skipped and not cells:
        raise InputError(f"No run suits eval {name}. {skipped[0][0]}: {skipped[0][1]}")
    log.info("Scoring %d run(s) on %s.", len(runs) - len(skipped), name)
    results = perform_all(store, cells)
    results.skipped += skipped
    results.failed += suite.failed.items()
    return results


def evaluate(store: Store, name: str, runs: Sequence[str], settings: Settings) -> Results:
    make_suite(store, name, settings)  # so that a mistake here is named before a lack of runs
    return evaluate_runs(store, name, named_runs(store, runs), settings, strict=bool(runs))
