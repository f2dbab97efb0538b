"""The questions that backtracking is steered on, locked in the store (appendix F.3)."""

import random
from typing import Any

from stages.settings import make_key
from stages.steer.answers import boxed, is_correct
from stages.steer.questions import Questions
from stages.steer.rounds import Row, Writer
from stages.steer.study import locked
from store import Outcome, Store, Work
from tempbench.errors import require
from tempbench.lm.generation import Sampling
from tempbench.progress import log

VERSION = 1
SEED = 42
INSTRUCTION = "\n\nReason step by step, and put your final answer in \\boxed{}."


def problem_row(writer: Writer, question: dict[str, Any]) -> Row:
    row = writer.row(question["question_id"], question["problem"] + INSTRUCTION)
    return row._replace(prompt=question["problem"])


def _outcome(rows: list[dict[str, Any]]) -> Outcome:
    return Outcome(tables={"cohorts": [row | {"position": i} for i, row in enumerate(rows)]})


def given_cohort(store: Store, questions: Questions) -> Work:
    key = make_key("cohort", VERSION, questions.contents)
    return locked(store, "cohort", key, "cohort", lambda: _outcome([*questions.rows]))


def chosen_cohort(writer: Writer, pool: Questions, sample: int, correct: int, tokens: int) -> Work:
    """Of a sample of the pool: all that the model boxes wrongly, and some that it gets right."""

    def choose() -> Outcome:
        asked = random.Random(SEED).sample(pool.rows, min(sample, len(pool.rows)))
        rows = [problem_row(writer, question) for question in asked]
        solutions = writer.round("cohort", rows, Sampling(tokens, temperature=0))
        strata: dict[str, list[dict[str, Any]]] = {"wrong": [], "correct": []}
        for question, solution in zip(asked, solutions, strict=True):
            if boxed(solution.text) is not None:
                stratum = "correct" if is_correct(solution.text, question["answer"]) else "wrong"
                strata[stratum].append(question | {"stratum": stratum})
        wrong, right = strata.values()
        counts = f"Of {len(asked)} questions, {len(wrong)} got a wrong boxed answer"
        counts += f" and {len(right)} a correct one"
        require(
            wrong and right,
            f"{counts}, so a part of the cohort is empty. Raise cohort_tokens or sample with "
            "--set, or give your own with --set cohort=FILE.",
        )
        log.info("%s.", counts)
        return _outcome(wrong + random.Random(SEED).sample(right, min(correct, len(right))))

    key = make_key("cohort", VERSION, pool.contents, writer.identity(), sample, correct, tokens)
    return locked(writer.store, "cohort", key, "cohort", choose)


def cohort_questions(store: Store, cohort: Work) -> list[dict[str, Any]]:
    return store.select("SELECT * FROM cohorts WHERE key = ? ORDER BY position", cohort.key)
