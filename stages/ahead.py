"""Working ahead of a recipe's order, so that no process waits while any cell is ready.

A cell is ready when its input is done: a run when its cache is, an evaluation when its run is.
Nothing is reported from here. The steps then run in order, find their work done, and name
whatever is wrong.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache as remembered
from functools import partial
from itertools import takewhile
from typing import Any

from stages import cache, train
from stages.eval import cells_for, make_suite
from stages.eval.suite import Run, Suite
from stages.jobs.graph import USER_ERRORS, Job, perform_all
from stages.jobs.recipe_file import Step
from stages.jobs.workers import helpers, launched
from store import Request, Store, Work


def stretch(steps: Sequence[Step]) -> list[Step]:
    """The first steps that can be done in any order.

    Those before the first `cache` take the cache last asked for, so no other may overtake them.
    """
    free = ("cache", "train", "eval") if steps[0].stage == "cache" else ("train", "eval")
    return list(takewhile(lambda step: step.stage in free, steps))


def _unless_mistaken(plan: Callable[[], Sequence[Job]]) -> Sequence[Job]:
    with suppress(*USER_ERRORS):
        return plan()
    return []


class _Plan:
    def __init__(self, store: Store, steps: Sequence[Step]) -> None:
        self._store, self._steps = store, steps
        self._suite = remembered(self._new_suite)

    def _later(self, number: int, stage: str) -> list[int]:
        """The steps of this stage that follow step `number` and share its cache."""
        steps, after = self._steps, range(number + 1, len(self._steps))
        group = takewhile(lambda n: steps[n].stage != "cache", after)
        # With a name, or runs of its own, a step does not simply take what comes before it.
        plain = (n for n in group if not {"name", "runs"} & set(steps[n].settings))
        return [n for n in plain if steps[n].stage == stage]

    def _new_suite(self, number: int) -> tuple[str, Suite[Any]]:
        settings = dict(self._steps[number].settings)
        name = settings.pop("suite")
        return name, make_suite(self._store, name, settings)

    def _evaluations(self, number: int, work: Work) -> list[Job]:
        run = Run(self._store, work, self._store.find("cache", work.facts["cache"]))

        def plan(name: str, suite: Suite[Any]) -> list[Job]:
            return [] if suite.skip_reason(run) else cells_for(name, suite, run)

        suites = map(self._suite, self._later(number, "eval"))
        return [cell for pair in suites for cell in _unless_mistaken(partial(plan, *pair))]

    def runs(self, number: int, *caches: Work | Request) -> list[Job]:
        def plan(n: int) -> list[Job]:
            cells, _ = train.plan(self._store, self._steps[n].settings, caches)
            return [replace(cell, then=partial(self._evaluations, n)) for cell in cells]

        steps = self._later(number, "train")
        return [cell for n in steps for cell in _unless_mistaken(partial(plan, n))]

    def caches(self, number: int) -> list[Job]:
        cells = _unless_mistaken(partial(cache.plan, self._store, self._steps[number].settings))
        return [replace(cell, then=partial(self.runs, number)) for cell in cells]


def _perform(store: Store, steps: Sequence[Step], caches: Sequence[Work | Request]) -> None:
    plan = _Plan(store, steps)
    made = [cell for n, s in enumerate(steps) if s.stage == "cache" for cell in plan.caches(n)]
    perform_all(store, [*made, *plan.runs(-1, *caches)], alone=False)


def _toy_runs(store: Store, steps: Sequence[Step], caches: Sequence[Work | Request]) -> list[Job]:
    """All the runs to come, or none if any cache is a model's: planning those takes time."""
    plan = _Plan(store, steps)
    numbers = [n for n, step in enumerate(steps) if step.stage == "cache"]
    if any(str(steps[n].settings.get("model")) not in cache.synthetic.BENCHES for n in numbers):
        return []
    runs = [run for n in numbers for cell in plan.caches(n) for run in plan.runs(n, cell.request)]
    return [*runs, *plan.runs(-1, *caches)]


def work_ahead(store: Store, steps: Sequence[Step], caches: Sequence[Work | Request]) -> None:
    """`caches` are those of the last `cache` step before these. A lone process does nothing."""
    count = 0 if launched() else train.spare_cores(store, _toy_runs(store, steps, caches))
    if count or launched():
        task = partial(_perform, store, steps, caches)
        with helpers(count, task):
            task()
