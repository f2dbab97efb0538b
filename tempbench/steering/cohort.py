"""The problems that backtracking is steered on (F.3), and the prefixes that it continues (F.6)."""

import random
from collections.abc import Sequence
from typing import NamedTuple

from tempbench.errors import require
from tempbench.lm.generation import Sampling
from tempbench.lm.model import LanguageModel
from tempbench.progress import log
from tempbench.steering.answers import boxed, is_correct
from tempbench.steering.generation import Generate, Generation, Row, decode, prompt_row

SEED = 42
INSTRUCTION = "\n\nReason step by step, and put your final answer in \\boxed{}."


class Problem(NamedTuple):
    question_id: str
    problem: str
    answer: str
    stratum: str | None = None
    """`wrong` or `correct`, if it was chosen by the model's own answer."""

    def row(self, lm: LanguageModel) -> Row:
        row = prompt_row(lm, self.question_id, self.problem + INSTRUCTION)
        return row._replace(prompt=self.problem)


def choose_cohort(
    lm: LanguageModel,
    generate: Generate,
    pool: Sequence[Problem],
    sample: int,
    correct: int,
    tokens: int,
) -> list[Problem]:
    """Solve a `sample` of the pool. Keep every wrong boxed answer, and `correct` right ones."""
    asked = random.Random(SEED).sample(pool, min(sample, len(pool)))
    rows = [problem.row(lm) for problem in asked]
    solutions = generate("cohort", rows, Sampling(tokens, temperature=0), None)
    wrong, right = [], []
    for problem, solution in zip(asked, solutions, strict=True):
        if is_correct(solution.text, problem.answer):
            right.append(problem._replace(stratum="correct"))
        elif boxed(solution.text) is not None:
            wrong.append(problem._replace(stratum="wrong"))
    counts = f"Of {len(asked)} questions, {len(wrong)} got a wrong boxed answer"
    counts += f" and {len(right)} a correct one"
    require(
        wrong and right,
        f"{counts}, so a part of the cohort is empty. Raise cohort_tokens or sample with "
        "--set, or give your own with --set cohort=FILE.",
    )
    log.info("%s.", counts)
    return wrong + random.Random(SEED).sample(right, min(correct, len(right)))


class Baseline(NamedTuple):
    """What the model writes without steering. Every dictionary is compared with the same one."""

    lm: LanguageModel
    problems: Sequence[Problem]
    uncut: list[Generation]
    """A greedy solution of each problem."""
    unsteered: list[Generation]
    """A sampled continuation of each solution's first quarter."""

    def correct(self, continuations: Sequence[Generation]) -> list[bool]:
        """Whether each problem's prefix and continuation end in its answer."""
        return [
            is_correct(decode(self.lm, [*g.row.ids[len(uncut.row.ids) :], *g.ids]), problem.answer)
            for problem, uncut, g in zip(self.problems, self.uncut, continuations, strict=True)
        ]


def cut25(
    lm: LanguageModel, generate: Generate, problems: Sequence[Problem], sampling: Sampling
) -> Baseline:
    """Solve each problem, cut the solution after a quarter, and continue it without steering."""
    require(problems, "There are no problems to steer on.")
    rows = [problem.row(lm) for problem in problems]
    uncut = generate("uncut", rows, Sampling(sampling.max_tokens, temperature=0), None)
    # The prefix stays as token ids, since its text might be tokenized another way.
    cut = [g.row._replace(ids=[*g.row.ids, *g.ids[: len(g.ids) // 4]]) for g in uncut]
    return Baseline(lm, problems, uncut, generate("cut25", cut, sampling, None))
