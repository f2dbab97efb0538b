"""A judge that is a local chat model. It takes the likeliest of the allowed answers."""

import re
import time

from stages.judge.record import Reply
from stages.judge.rubric import Call, Rubric
from stages.models import named_subject, subject_identity
from stages.settings import make_key
from tempbench.subject.choosing import Chooser
from tempbench.subject.generation import Sampling, chat_ids, generate

VERSION = 1


class Local:
    def __init__(self, model: str) -> None:
        self._subject = named_subject(model)
        self.identity = make_key(VERSION, subject_identity(self._subject))

    def check(self) -> None:
        chat_ids(self._subject.tokenizer, "Hello")

    def ask(self, rubric: Rubric, call: Call) -> Reply:
        start, subject = time.monotonic(), self._subject
        ids, answers = chat_ids(subject.tokenizer, call.prompt), rubric.answers or {}
        if len(ids) + rubric.max_tokens > (subject.max_positions or float("inf")):
            return Reply(
                "error", f"{len(ids):,} tokens and a reply do not fit the judge's context."
            )
        if not all(answer.options for answer in answers.values()):
            [new] = generate(subject, [ids], [0], Sampling(rubric.max_tokens, temperature=0))
            text, cut = subject.tokenizer.decode(new), len(new) == rubric.max_tokens
            return Reply("truncated" if cut else "ok", text, len(ids), len(new))
        form, options = rubric.form, [answer.options for answer in answers.values()]
        if rubric.per_sentence:
            form = "[" + ", ".join(["$flag"] * call.sentences) + "]"
            options = [("true", "false")] * call.sentences
        chooser = Chooser(subject, ids)
        text = chooser.fill(re.split(r"\$\{\w+\}|\$\w+", form), options)
        return Reply("ok", text, len(ids), chooser.length - len(ids), time.monotonic() - start)
