"""What the two studies share: judged rounds, locked selections, and scores beside a control."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from functools import cache, cached_property
from pathlib import Path
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import numpy as np

from stages.eval.readout import draws
from stages.eval.suite import Run, Score, outcome
from stages.grading.judges import Judges, Need, Pending
from stages.grading.rubric import Answers, Fields, Rubric, load_rubric
from stages.inputs.models import model_facts
from stages.jobs.graph import Job, Results, perform
from stages.settings import as_text, changed, make_key, make_name
from stages.steer.rounds import RANDOM, Writer, WriterConfig
from store import Outcome, Request, Store, Work
from tempbench.errors import InputError, require
from tempbench.metrics.bootstrap import known_mean, mean_interval, resampled
from tempbench.metrics.steering import Floats

C = TypeVar("C", bound=WriterConfig)
MOST_UNSCORED = 0.1
INPUTS = ("data", "traces", "problems", "rubric", "coherence_rubric", "sentence_rubric")


class UnscoredError(InputError):
    """Too few verdicts to choose by. Other runs can still go on."""


def study_rubric(source: str, *answers: str) -> Rubric:
    """A rubric that gives these numbers or, with none, a label for each sentence."""
    rubric = load_rubric(source)
    numbers = {name for name, a in (rubric.answers or {}).items() if a.low is not None}
    require(
        (set(answers) <= numbers if answers else rubric.per_sentence)
        and set(rubric.fields) <= {"prompt", "generation"},
        f"Here the rubric {source} may use only $prompt and $generation, and must have "
        + (f"numbers named {' and '.join(answers)} as answers." if answers else "per_sentence."),
    )
    return rubric


def judged(judges: Judges, rubric: Rubric, items: Sequence[Fields]) -> list[Answers | None]:
    answers = [verdict.answers for verdict in judges.grade(rubric, items, for_study=True)]
    if (missing := answers.count(None)) > MOST_UNSCORED * len(answers):
        retry = f"Run `{judges.command(rubric)}`" if judges.later else "Repeat the command"
        raise UnscoredError(
            f"{missing:,} of {len(answers):,} rows are unscored by {rubric.name}, and over a tenth "
            f"is too many to select from. {retry} to retry them; judge_calls has the replies."
        )
    return answers


def column(answers: Sequence[Answers | None], name: str) -> Floats:
    return np.array([np.nan if own is None else own[name] for own in answers], float)


def locked(
    store: Store, kind: str, key: str, name: str, make: Callable[[], Outcome], **facts: Any
) -> Work:
    """Work that is made once and then stands, whatever verdicts arrive later.

    `make` runs before the store hears of it, so a wait for the judge is no failure.
    """
    request = Request(
        key=key,
        kind=kind,
        default_name=make_name(key, name),
        has_folder=False,
        config={},
        facts=facts,
        whereabouts=facts,
    )
    once = cache(make)
    work = perform(store, Job(request, lambda _: once(), prepare=once))
    assert work
    return work


@dataclass(frozen=True)
class Arm:
    """A run's features, or random directions in their place."""

    run: Run
    control: str | None = None
    shared: bool = False
    """A control that is the same for every dictionary of the layer."""

    @property
    def name(self) -> str:
        return " ".join(filter(None, [self.control, None if self.shared else self.run.work.name]))

    @property
    def identity(self) -> list[object]:
        run = self.run
        return [self.control, [run.cache.key, run.config.layer] if self.shared else run.work.key]


class Point(NamedTuple):
    feature: int
    magnitude: float
    metric: str
    value: float
    n: int
    low: float = np.nan
    high: float = np.nan


class Result(NamedTuple):
    scores: list[Score]
    points: list[Point]
    facts: Mapping[str, Any]
    unbiased: str
    """The `estimate` on which runs are compared."""


class Study(ABC, Generic[C]):
    """One study of runs that share a cache and a layer. Making one changes nothing."""

    name: ClassVar[str]
    version: ClassVar[int]
    rubrics: Sequence[Rubric]
    """The first gives the study's statistic."""
    data: str
    """Names the questions."""
    origins: object
    """Where its inputs come from. A later study of the same origins supersedes an earlier one."""

    def __init__(self, judges: Judges, config: C, runs: Sequence[Run]) -> None:
        self.judges, self.store, self.config, self.runs = judges, judges.store, config, runs

    def new_writer(self, config: WriterConfig | None = None) -> Writer:
        def check_judges() -> None:
            for rubric in self.rubrics:
                self.judges.check(rubric)

        return Writer(self.store, self.name, config or self.config, self.runs[0], check_judges)

    @cached_property
    def writer(self) -> Writer:
        """First used after the base model's turn, so that only one model is in memory."""
        return self.new_writer()

    def arms(self) -> list[Arm]:
        return [*map(Arm, self.runs), Arm(self.runs[0], RANDOM, shared=True)]

    @classmethod
    @abstractmethod
    def needs(cls, config: C, runs: int, controls: int) -> list[Need]:
        """The most judge calls that this many arms can take."""

    @abstractmethod
    def prepare(self) -> object:
        """Do the steps that all arms share. The result identifies the data that they used."""

    @abstractmethod
    def measure(self, arm: Arm) -> Result: ...

    @cached_property
    def _model(self) -> dict[str, Any]:
        return model_facts(self.new_writer().lm)

    def _inputs(self) -> dict[str, str]:
        """The user's own files and rubrics that no column names, to tell studies apart."""
        own = (f for f in fields(self.config) if f.name in INPUTS)
        values = {f.name: (getattr(self.config, f.name), f.default) for f in own}
        return {name: Path(value).name for name, (value, usual) in values.items() if value != usual}

    def _question(self, arm: Arm) -> str:
        judges = [(rubric.name, self.judges.name(rubric)) for rubric in self.rubrics]
        asked = [changed(self.config), self.origins, self._model["model"], judges]
        return make_key("steer", self.name, asked, arm.identity)

    def calls_left(self) -> list[Need]:
        finished = self.store.work("kind = 'evaluation' AND status = 'done'")
        done = {work.facts["question"] for work in finished}
        left = [arm for arm in self.arms() if self._question(arm) not in done]
        controls = sum(bool(arm.control) for arm in left)
        return self.needs(self.config, len(left) - controls, controls) if left else []

    def conduct(self) -> Results:
        results, arms = Results(), self.arms()
        try:
            contents = self.prepare()
        except Pending as wait:
            return Results(skipped=[(f"steer {self.name}", str(wait))])
        judges = [(self.judges.identity(rubric), rubric.contents) for rubric in self.rubrics]
        method = [self.version, changed(self.config), self.writer.identity(), judges]
        self.protocol = make_key("steer", self.name, method, contents, self.runs[0].config.layer)
        for arm in arms:
            try:
                results.done.append(self._record(arm, self.measure(arm)))
            except Pending as wait:
                results.skipped.append((arm.name, str(wait)))
            except UnscoredError as error:
                results.failed.append((arm.name, str(error)))
        return results

    def _record(self, arm: Arm, result: Result) -> Work:
        """The result is in the key: when a retry fills in a verdict, the new scores supersede."""
        run, key = arm.run, make_key(self.protocol, arm.identity, result)
        request = Request(
            key=key,
            kind="evaluation",
            default_name=make_name(key, "steer", self.name, arm.name),
            has_folder=False,
            config=asdict(self.config),
            facts={
                "suite": self.name,
                "run": None if arm.shared else run.work.key,
                "control": arm.control,
                "cache": run.cache.key,
                "layer": run.config.layer,
                "data": self.data,
                "model": self._model["model"],
                "judge": self.judges.name(self.rubrics[0]),
                "settings": f"steered {as_text(changed(self.config) | self._inputs())}".strip(),
                "protocol": self.protocol,
                "question": self._question(arm),
            },
            inputs=[run.cache.key if arm.shared else run.work.key],
        )
        scores = [score._replace(control=arm.control) for score in result.scores]
        tables = {
            "steering_points": [point._asdict() for point in result.points],
            "resamples": [_draws(result)],
        }
        work = perform(self.store, Job(request, lambda _: outcome(scores, tables, **result.facts)))
        assert work
        return work


@np.errstate(invalid="ignore")
def _draws(result: Result) -> dict[str, Any]:
    values = np.array([s.value for s in result.scores if s.metric == result.unbiased and s.item])
    counts = resampled(len(values))
    means = counts @ np.nan_to_num(values) / (counts @ ~np.isnan(values))
    return draws(result.unbiased, None, "questions", len(values), means)


def estimate(metric: str, values: Floats, questions: Sequence[str]) -> list[Score]:
    """A mean over questions, with its bootstrap interval and each question's share."""
    low, high = mean_interval(values)
    whole = {metric: known_mean(values), f"{metric}_low": low, f"{metric}_high": high}
    shares = [Score(metric, value, item=q) for q, value in zip(questions, values, strict=True)]
    return [*(Score(*pair) for pair in whole.items()), *shares]
