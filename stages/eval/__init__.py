"""The `eval` stage: a suite's scores for some runs, beside its controls."""

from dataclasses import asdict
from typing import Any

from stages import descriptions
from stages.eval.inputs import Inputs
from stages.eval.suites import SUITES
from stages.inputs.evaluations import outcome
from stages.inputs.runs import Run, at_once, chosen_runs
from stages.jobs.dry_run import Preview
from stages.jobs.graph import Job, finished
from stages.jobs.launcher import launched
from stages.jobs.steps import Context, Step
from stages.settings import Settings, as_text, changed, make_key, make_name, run_names, split
from store import Outcome, Request, Running
from store.metadata import EvaluationMetadata
from tempbench.devices import default_device, describe
from tempbench.errors import InputError, choose, require
from tempbench.progress import log

ROWS = 100_000
"""About as many windows as an evaluation encodes, to rank its cost among training runs."""


class EvalStep(Step):
    has_jobs = True

    def __init__(self, settings: Settings) -> None:
        rest = dict(settings)
        self.name, self.runs = str(rest.pop("suite", None)), run_names(rest.pop("runs", ()))
        suite, inputs = choose(SUITES, self.name, "suite")
        self.data_config, self.config = split(rest, inputs.settings, suite.config)
        self._given = as_text(rest)

    def preview(self, preview: Preview) -> None:
        SUITES[self.name][1].preview(self.data_config, preview)

    def _job(self, inputs: Inputs[Any, Any], run: Run, controls: bool) -> Job[EvaluationMetadata]:
        """The job that scores the run or, with `controls`, the controls of its cache and layer."""
        suite, data, c = SUITES[self.name][0], inputs.provenance(run), run.config
        settings = changed(self.data_config) | changed(self.config)
        scored = [run.cache.key, c.layer] if controls else [run.work.key]
        protocol = make_key(self.name, suite.version, settings, data.contents)
        key = make_key("eval", protocol, scored)
        metadata = EvaluationMetadata(
            suite=self.name,
            run=None if controls else run.work.key,
            cache=run.cache.key,
            layer=c.layer,
            data=data.label,
            model=data.model,
            judge=data.judge,
            settings=as_text(settings),
            protocol=protocol,
            question=make_key(self.name, settings, data.origin, scored),
        )
        request = Request(
            key,
            make_name(key, self.name, "controls" if controls else run.work.default_name),
            metadata,
            config=asdict(self.data_config) | asdict(self.config),
            inputs=[str(scored[0]), *(cache.key for cache in data.caches)],
        )

        def score(running: Running) -> Outcome:
            # With all of them, the report can also name the suites that have not been run.
            every = [own.description for own, _ in SUITES.values()]
            descriptions.record(run.store, *descriptions.library(), *every)
            if controls and suite.controls:
                return outcome(metadata, suite.controls(inputs.data(run), c.layer, self.config))
            untrained = run.untrained() if suite.untrained else None
            result = suite.evaluate(run.dictionary(), inputs.data(run), self.config, untrained)
            return outcome(metadata, result)

        return Job(
            request,
            score,
            describe(default_device()),
            prepare=lambda: inputs.data(run),
            # A lone process keeps the runs' order, in which it seldom changes models.
            cost=ROWS * c.n_latents * c.slots * c.d_in if launched() else 0,
            at_once=1 if run.shape.model else at_once(c),
        )

    def _skip_reason(self, inputs: Inputs[Any, Any], run: Run) -> str | None:
        suite = SUITES[self.name][0]
        if reason := suite.skip_reason(
            run.config.window, run.shape, self.config
        ) or inputs.skip_reason(run):
            return reason
        if run.missing_object:  # scores that the store has already can still be shown
            return (
                None if finished(run.store, self._job(inputs, run, False)) else run.missing_object
            )
        return run.lacks(suite.needs)

    def plan(self, context: Context) -> list[Job[Any]]:
        """A run that does not suit the suite is skipped with the reason, or refused if named."""
        if context.dry_run:
            context.results.listed.append(
                (f"eval {self.name} {self._given}".strip(), "for each run")
            )
            return []
        suite, source = SUITES[self.name]
        inputs, jobs, skipped = source(context.store, self.data_config), [], []
        runs = chosen_runs(context, self.runs)
        for run in runs:
            if reason := self._skip_reason(inputs, run):
                # A wrapped function joins every suite that it can serve, so it is never an error.
                allowed = not self.runs or (run.make_own and reason == run.lacks(suite.needs))
                require(allowed, f"eval {self.name} cannot score {run.work.name}. {reason}")
                skipped.append((run.work.name, reason))
                continue
            if suite.controls:
                jobs.append(self._job(inputs, run, controls=True))
            jobs.append(self._job(inputs, run, controls=False))
        if skipped and not jobs and not self.runs:
            raise InputError(f"No run suits eval {self.name}. {skipped[0][0]}: {skipped[0][1]}")
        log.info("Scoring %d run(s) on %s.", len(runs) - len(skipped), self.name)
        context.results.skipped += skipped
        context.results.failed += inputs.failed.items()
        return jobs
