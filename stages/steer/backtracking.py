"""`steer backtracking`: induce backtracking with a mined feature (section 5.2, appendix F)."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from stages.data import open_data
from stages.data.stored import Stored
from stages.eval.suite import Run, Score
from stages.grading.judges import Judges, Need
from stages.grading.rubric import Rubric
from stages.inputs.evaluation_cache import Reader
from stages.inputs.models import recorded_model
from stages.inputs.traces import HISTORY, read_traces
from stages.jobs.progress import log
from stages.settings import make_key
from stages.steer import cohort, mining
from stages.steer.answers import is_correct
from stages.steer.questions import read_questions
from stages.steer.rounds import RANDOM, Directions, Generation, check_magnitudes
from stages.steer.study import (
    Arm,
    Point,
    Result,
    Study,
    column,
    estimate,
    judged,
    locked,
    study_rubric,
)
from stages.steer.traces import PROBLEM_TOKENS, Traces, TracesConfig
from store import Outcome
from tempbench.errors import require, require_positive
from tempbench.lm.directions import Mode
from tempbench.lm.generation import Sampling
from tempbench.metrics import steering as metrics
from tempbench.metrics.bootstrap import known_mean, mean_interval
from tempbench.metrics.steering import Floats

GRID = (0.5, 1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0, 8.0, 10.0, 12.0, 16.0)
LISTED, COHERENT = 32, 2


@dataclass(frozen=True, kw_only=True)
class BacktrackingConfig(TracesConfig):
    data: str | None = field(default=None, compare=False)
    """Labelled traces, as `eval backtracking` takes them; by default they are made."""
    history: int = HISTORY
    """Positions that a sentence needs before offset −8; no window may be longer."""
    norm: float | None = None
    """The length of a write of magnitude 1; by default that of the difference of means."""
    feature: int | None = None
    """The feature to steer; by default the best mined one."""
    questions: str = field(default="math500", compare=False)
    """What the cohort is chosen from, with the columns `problem` and `answer`."""
    sample: int = 150
    correct: int = 30
    cohort_tokens: int = 2048
    cohort: str | None = field(default=None, compare=False)
    """A file with the same columns, to use whole."""
    magnitudes: tuple[float, ...] = (*(-m for m in reversed(GRID)), 0.0, *GRID)
    extension: tuple[float, ...] = ()
    """More magnitudes for the curve. The peak is not chosen among them."""
    mode: Mode = "V0"
    max_tokens: int = 1024
    temperature: float = 1.0
    rubric: str = field(default="backtracking", compare=False)
    coherence_rubric: str = field(default="coherence", compare=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "norm", "sample", "correct", "cohort_tokens", "max_tokens")
        require_positive(self, "feature", "temperature", or_zero=True)
        require(self.history >= 6, "history must be 6 or more, for offsets −13 to −8.")
        check_magnitudes("magnitudes", self.magnitudes)
        check_magnitudes("magnitudes with extension", self.magnitudes + self.extension)
        require(
            not (self.data and (self.problems or self.traces)),
            "--data gives labelled traces, so problems and traces would not be used.",
        )

    def sources(self) -> list[str | None]:
        return [*super().sources(), self.data, self.cohort or self.questions]

    @property
    def steered(self) -> list[float]:
        return sorted(m for m in self.magnitudes + self.extension if m)

    @property
    def mines(self) -> bool:
        return self.norm is None or self.feature is None


def _rubrics(config: BacktrackingConfig) -> list[Rubric]:
    count = study_rubric(config.rubric, "count")
    return [count, study_rubric(config.coherence_rubric, "coherence")]


class Backtracking(Study[BacktrackingConfig]):
    name, version = "backtracking", 1

    def __init__(self, judges: Judges, config: BacktrackingConfig, runs: Sequence[Run]) -> None:
        super().__init__(judges, config, runs)
        self.rubrics = _rubrics(config)
        self._pool = read_questions(config.cohort or config.questions, ["problem", "answer"])
        self._labelled = open_data(config.data) if config.data else None
        self._traces = Traces(judges, config)
        self.data = self._pool.data.label
        source = self._labelled.origin if self._labelled else self._traces.origin
        self.origins = [self._pool.data.origin, bool(config.cohort), source, config.sentence_rubric]
        for run in runs:
            require(
                run.config.window <= config.history or config.feature is not None,
                f"{run.work.name} reads {run.config.window} positions. Add --set "
                f"history={run.config.window}, for every run that you compare.",
            )
            require(
                (config.feature or 0) < run.config.n_latents,
                f"{run.work.name} has features 0 to {run.config.n_latents - 1}.",
            )

    @classmethod
    def needs(cls, config: BacktrackingConfig, runs: int, controls: int) -> list[Need]:
        c, arms = config, runs + controls
        size = len(read_questions(c.cohort, ["problem", "answer"]).rows) if c.cohort else c.sample
        (count, coherence), tokens = _rubrics(c), PROBLEM_TOKENS + c.max_tokens
        results = Need(count, size * (1 + arms * len(c.steered)), tokens)
        return [results, Need(coherence, size * (1 + arms), tokens)]

    def calls_left(self) -> list[Need]:
        needs = super().calls_left()
        if needs and self.config.mines and not self._labelled:
            made = self.store.get(self._traces.key(self.new_writer()))
            return needs + ([] if made else self._traces.needs())
        return needs

    def _directions(self, run: Run, norm: float) -> Directions:
        return Directions(run, norm, self.config.mode, prompt=False)

    def arms(self) -> list[Arm]:
        """A control that writes T slabs in turn belongs to the runs with that window."""
        own = [run for run in self.runs if self._directions(run, 1).slab_count > 1]
        shared = [Arm(run, RANDOM, shared=True) for run in self.runs if run not in own]
        return [*map(Arm, self.runs), *(Arm(run, RANDOM) for run in own), *shared[:1]]

    def _mine(self) -> object:
        """Set the norm and each run's feature from the base model's activations."""
        c, cache, layer = self.config, self.runs[0].cache, self.runs[0].config.layer
        self._norm, self._features = c.norm or 0, {run.work.key: c.feature for run in self.runs}
        if not c.mines:
            return None
        data, held_out = self._labelled, []
        if data is None:
            traces = self._traces.make(self.new_writer())
            data, held_out = Stored(self.store, "traces"), traces.facts["held_out"]
            data.work = traces  # another process may have asked for other traces since
        reader = Reader(recorded_model(cache.facts), cache.facts["layers"], cache.config["dtype"])
        texts = read_traces(self.store, reader, data, c.history)
        source = [self.version, reader.identity(), texts.contents]

        def vector() -> Outcome:
            v = mining.difference_of_means(texts, layer, held_out)
            require(v.any(), f"The two classes of {data.label} have the same mean activations.")
            return Outcome({"norm": v.norm().item(), "vector": v.tolist()})

        def features(run: Run) -> int:
            def rank() -> Outcome:
                return Outcome(mining.ranking(mining.backtracking_scores(texts, run), LISTED))

            key, name = make_key("mine", source, run.work.key), f"mined {run.work.default_name}"
            about = {"run": run.work.key, "study": self.name, "stage": "mining"}
            ranked = locked(self.store, "selection", key, name, rank, **about)
            return int(ranked.facts["features"][0])

        if c.norm is None:
            key = make_key("difference of means", source, layer, held_out)
            self._norm = locked(self.store, "vector", key, "vector", vector).facts["norm"]
            log.info("A write of magnitude 1 has norm %.4g.", self._norm)
        if c.feature is None:
            self._features = {run.work.key: features(run) for run in self.runs}
        return source

    def prepare(self) -> object:
        c, mined, writer = self.config, self._mine(), self.writer
        if c.cohort:
            chosen = cohort.given_cohort(self.store, self._pool)
        else:
            chosen = cohort.chosen_cohort(writer, self._pool, c.sample, c.correct, c.cohort_tokens)
        self._questions = cohort.cohort_questions(self.store, chosen)
        rows = [cohort.problem_row(writer, question) for question in self._questions]
        self._uncut = writer.round("uncut", rows, Sampling(c.max_tokens, temperature=0))
        # cut25 (F.6). The prefix stays as token ids, so no arm reads a different one.
        self._prefixes = [g.ids[: len(g.ids) // 4] for g in self._uncut]
        pairs = zip(rows, self._prefixes, strict=True)
        self._cut = [row._replace(ids=[*row.ids, *prefix]) for row, prefix in pairs]
        self._sampling = Sampling(c.max_tokens, c.temperature)
        self._unsteered = writer.round("cut25", self._cut, self._sampling)
        return [mined, chosen.key]

    def _correct(self, continuations: Sequence[Generation]) -> list[bool]:
        pairs = zip(self._prefixes, continuations, strict=True)
        texts = (self.writer.decode([*prefix, *g.ids]) for prefix, g in pairs)
        return list(map(is_correct, texts, (question["answer"] for question in self._questions)))

    def _rescues(self, before: list[bool], after: list[bool]) -> list[Score]:
        """Table 3, from which answers are right at magnitude 0 and at the peak."""
        answers = (question["answer"] for question in self._questions)
        uncut = list(map(is_correct, (g.text for g in self._uncut), answers))
        pairs = {"": (before, after), "_uncut": (uncut, after), "_uncut_at_0": (uncut, before)}
        scores = [Score("net_rescue", sum(after) - sum(before))]
        for suffix, pair in pairs.items():
            scores += map(Score, (f"rescues{suffix}", f"regressions{suffix}"), metrics.flips(*pair))
        return scores

    def _graded(self, rubric: Rubric, name: str, grid: Sequence[Sequence[Generation]]) -> Floats:
        answers = judged(self.judges, rubric, [g.fields for line in grid for g in line])
        return column(answers, name).reshape(len(grid), -1)

    def measure(self, arm: Arm) -> Result:
        c, n = self.config, len(self._cut)
        feature = 0 if arm.control else self._features[arm.run.work.key] or 0
        directions, lines = self._directions(arm.run, self._norm), dict[float, list[Generation]]()
        # The extension is a round apart, so adding one changes no batch of the main grid.
        for part in (c.magnitudes, c.extension):
            steered = sorted(m for m in part if m)
            rows = [
                row._replace(feature=feature, control=arm.control, magnitude=magnitude)
                for magnitude in steered
                for row in self._cut
            ]
            made = self.writer.round("cut25", rows, self._sampling, directions) if rows else []
            lines |= {m: made[i * n : (i + 1) * n] for i, m in enumerate(steered)}
        grid, magnitudes = [self._unsteered, *(lines[m] for m in c.steered)], [0.0, *c.steered]
        counts = self._graded(self.rubrics[0], "count", grid)
        # A gap at magnitude 0 loses a whole question, so that line must pass on its own too.
        self._graded(self.rubrics[0], "count", grid[:1])
        gains = counts - counts[0]
        eligible = [m if m in c.magnitudes else 0 for m in magnitudes]
        best = metrics.peak(gains, eligible)
        require(
            best is not None,
            "No magnitude has verdicts, steered and unsteered, for half of the questions.",
        )
        assert best is not None
        coherence = self._graded(self.rubrics[1], "coherence", [grid[0], grid[best]])
        keywords = np.array([[metrics.keyword_rate(g.text) for g in line] for line in grid])

        points = [
            Point(feature, m, name, known_mean(v), int((v == v).sum()), *mean_interval(v))
            for name, table in (("delta_gc", gains), ("gc", counts), ("keyword_rate", keywords))
            for m, v in zip(magnitudes, table, strict=True)
        ]
        ids = [row.question_id for row in self._cut]
        before, after = self._correct(grid[0]), self._correct(grid[best])
        scores = [
            Score("peak_magnitude", magnitudes[best]),
            Score("keyword_rate", known_mean(keywords[best])),
            Score("keyword_rate_at_0", known_mean(keywords[0])),
            Score("unscored", float(np.isnan(counts).sum())),
            *estimate("delta_gc", gains[best], ids),
            *estimate("delta_gc_held_out", metrics.held_out_gains(gains, eligible), ids),
            *_contingency(counts[best], coherence[1], ""),
            *_contingency(counts[0], coherence[0], "_at_0"),
            *self._rescues(before, after),
        ]

        # Figure 12 shows a best case: coherent if possible, then rescued, then the largest gain.
        shown = max(
            np.flatnonzero(~np.isnan(gains[best])),
            key=lambda q: (coherence[1, q] >= COHERENT, after[q] - before[q], gains[best, q]),
        )
        example: dict[str, Any] = {
            side: {"text": grid[i][shown].text, "count": counts[i, shown], "correct": right[shown]}
            for side, i, right in (("unsteered", 0, before), ("steered", best, after))
        }
        example |= {name: self._questions[shown][name] for name in ("question_id", "problem")}
        facts = {"feature": feature, "norm": self._norm, "questions": n, "example": example}
        facts["peak_magnitude"] = magnitudes[best]
        return Result(scores, points, facts, unbiased="delta_gc_held_out")


def _contingency(counts: Floats, coherence: Floats, suffix: str) -> list[Score]:
    """Table 4. A row that lacks either verdict is in no cell but `missing`."""
    kinds = {"coherent": coherence >= COHERENT, "incoherent": coherence < COHERENT}
    cells = {
        f"{kind}_{behaviour}{suffix}": (first & second).sum()
        for kind, first in kinds.items()
        for behaviour, second in (("backtracking", counts >= 1), ("other", counts < 1))
    }
    cells[f"missing{suffix}"] = len(counts) - sum(cells.values())
    return [Score(name, float(count)) for name, count in cells.items()]
