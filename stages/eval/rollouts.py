"""Judged answers, and a model's activations as it reads them."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence

from stages.data import Data, Record
from stages.inputs.evaluation_cache import EvaluationCache, Passage, Reader
from store import Store
from tempbench.errors import InputError, require
from tempbench.lm.tokens import Tokens, render_chat, tokenize

VERSION = 1
ANSWER_TOKENS = 100


def _alignment(record: Record, column: str) -> float | None:
    """None for a rollout that the judge did not score."""
    text = record.text(column).strip()
    wrong = (
        f"{record.where}: {column} must be a number from 0 to 100, as 62.5, or empty; not {text}."
    )
    try:
        value = float(text or "nan")
    except ValueError as error:
        raise InputError(wrong) from error
    require(not (value < 0 or value > 100), wrong)
    return None if math.isnan(value) else value


def read_rollouts(
    store: Store, reader: Reader, data: Data, columns: Sequence[str]
) -> EvaluationCache:
    """Each answer's first tokens, after its question. `columns` names the text, label and group."""
    text, label, group = columns
    lm = reader.lm

    def rollouts() -> Iterator[tuple[str, str, str, float | None]]:
        for record in data.records(["question", text, label, group]):
            require(record.text(group).strip(), f"{record.where} has no {group}. Fill it in.")
            question, answer = record.text("question"), record.text(text)
            yield record.text(group).strip(), question, answer, _alignment(record, label)

    def passages(left_out: Counter[str]) -> Iterator[Passage]:
        tokenizer, chat = lm.tokenizer, bool(lm.tokenizer.chat_template)
        for name, question, answer, aligned in rollouts():
            turn = [{"role": "user", "content": question}]
            prompt = render_chat(tokenizer, turn, for_reply=True) if chat else f"{question}\n\n"
            ids, spans = tokenize(tokenizer, prompt + answer, templated=chat)
            start = next((i for i in range(1, len(ids)) if spans[i][1] > len(prompt)), None)
            if aligned is None:
                left_out["rollouts without a score"] += 1
            elif start is None or not answer.strip():
                left_out["rollouts with an empty answer"] += 1
            elif (end := min(len(ids), start + ANSWER_TOKENS)) > (lm.max_positions or end):
                left_out["rollouts past the model's last position"] += 1
            else:
                notes = {"group": name, "aligned": aligned, "length": end - start}
                yield Passage(prompt + answer, Tokens(ids[:end], spans[:end]), notes, start)

    contents = ["rollouts", VERSION, list(columns), data.fingerprint(rollouts())]
    return EvaluationCache(store, reader, data.label, contents, passages)
