"""A rubric: the prompt that a judge gets, and how its reply is read."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from string import Template
from typing import Any, NamedTuple

import yaml

from stages.data.files import lines
from stages.grading.sentences import sentence_spans
from stages.settings import make, make_key
from tempbench.errors import InputError, nearest, require, require_positive
from tempbench.shipped import FOLDER

Fields = Mapping[str, str]
"""The texts that fill a rubric's prompt, by name."""
Answers = dict[str, Any]
"""What a reply says, by name: whole numbers, texts, or under `sentences` a list of booleans."""

MAX_CHOICES = 101
_WHOLE_NUMBER = r"(-?[0-9]{1,9})(?!(?:[,.\-–/]?| or | to )\d)"


@dataclass(frozen=True, kw_only=True)
class Answer:
    """A whole number from `low` to `high`; without those, one of `choices`, or else any text."""

    low: int | None = None
    high: int | None = None
    choices: tuple[str, ...] = ()
    """For a number, what a local judge chooses among; by default the whole range."""
    threshold: int | None = None
    """Agreement is also reported on whether the number is this or more."""

    def __post_init__(self) -> None:
        low, high = self.low, self.high
        require((low is None) == (high is None), "An answer needs both low and high, or neither.")
        if low is not None and high is not None:
            require(low < high, "An answer's low must be below its high.")
            require(self.choices or high - low < MAX_CHOICES, "So wide a range needs choices.")

    @property
    def options(self) -> tuple[str, ...]:
        if self.choices or self.low is None or self.high is None:
            return self.choices
        return tuple(map(str, range(self.low, self.high + 1)))

    def read(self, name: str, reply: str, alone: bool) -> int | str | None:
        """The value after `name:`. An answer that is `alone` may also be the whole reply."""
        value = f"({'|'.join(map(re.escape, self.choices))})\\b" if self.choices else r"(\S.*)"
        value = value if self.low is None else _WHOLE_NUMBER
        named = rf"(?<!\w){re.escape(name)}[\"'*\s]*[:=][\"'*\s]*{value}"
        found = [text.strip() for text in re.findall(named, reply, re.IGNORECASE)]
        if alone and not self.options:
            return re.sub(rf"(?i)^{re.escape(name)}:", "", reply.strip()).strip() or None
        if alone and not found and (bare := re.fullmatch(rf"(?i)[\s*`]*{value}[\s*`.]*", reply)):
            found = [bare[1]]
        if len({text.casefold() for text in found}) != 1:
            return None
        if self.low is None or self.high is None:
            return {c.casefold(): c for c in self.choices}.get(found[0].casefold(), found[0])
        return int(found[0]) if self.low <= int(found[0]) <= self.high else None


class Call(NamedTuple):
    prompt_hash: str
    prompt: str
    fields: Fields
    sentences: int


@dataclass(frozen=True, kw_only=True)
class Rubric:
    source: str
    """The name or path that it was loaded by."""
    prompt: str
    """A template that holds each field as $name."""
    judge: str = "claude-sonnet-4-6"
    max_tokens: int = 200
    limits: dict[str, int] | None = None
    """For each field, the most characters that the judge sees."""
    answers: dict[str, Answer] | None = None
    """The first is the call's `label`."""
    reply: str | None = None
    """A reply with each answer as $name, for a local judge to fill; by default `name: $name`."""
    per_sentence: bool = False
    """Number the sentences of `generation`, and expect a JSON array of one boolean for each."""

    def __post_init__(self) -> None:
        require_positive(self, "max_tokens")
        require(self.max_tokens <= 16_000, "max_tokens can be at most 16,000.")
        require(bool(self.answers) != self.per_sentence, "Give either answers or per_sentence.")
        require(Template(self.prompt).is_valid(), "In the prompt, write a dollar sign as $$.")
        require(self.fields, "The prompt has no field, such as $generation.")
        require("generation" in self.fields or not self.per_sentence, "It needs $generation.")
        for name, limit in (self.limits or {}).items():
            require(name in self.fields, f"limits names {name}, which is not in the prompt.")
            require(limit > 0, f"The limit of {name} must be above 0.")
        require(
            Template(self.form).get_identifiers() == list(self.answers or ()),
            "reply must hold each answer as $name, in their order.",
        )

    @property
    def name(self) -> str:
        return Path(self.source).stem

    @property
    def fields(self) -> list[str]:
        return Template(self.prompt).get_identifiers()

    @property
    def numbers(self) -> list[str]:
        """The names of the answers that are numbers."""
        return [name for name, answer in (self.answers or {}).items() if answer.low is not None]

    @property
    def form(self) -> str:
        return self.reply or "\n".join(f"{name}: ${name}" for name in self.answers or ())

    @cached_property
    def contents(self) -> str:
        """A hash of all that decides a label, apart from the judge.

        It leaves out `max_tokens`, so raising that keeps the answers that were not cut short.
        """
        answers = [(n, a.low, a.high, a.choices) for n, a in (self.answers or {}).items()]
        return make_key(self.prompt, self.limits, answers, self.reply, self.per_sentence)

    def call(self, fields: Fields) -> Call:
        shown = {name: fields[name][: (self.limits or {}).get(name)] for name in self.fields}
        spans = sentence_spans(text := shown["generation"]) if self.per_sentence else []
        if self.per_sentence:
            numbered = (f"{n}. {text[a:b]}" for n, (a, b) in enumerate(spans, 1))
            shown["generation"] = "\n".join([*numbered, f"({len(spans)} sentences in all)"])
        # A text must not be able to close the tag that sets it apart from the instructions.
        for tag in re.findall(r"</(\w+)>", self.prompt):
            closing = re.compile(rf"<(?=\s*/\s*{tag}\b)", re.IGNORECASE)
            shown = {name: closing.sub("&lt;", text) for name, text in shown.items()}
        prompt = Template(self.prompt).substitute(shown)
        return Call(make_key(self.contents, prompt), prompt, dict(fields), len(spans))

    def read(self, call: Call, reply: str) -> Answers | None:
        """Parse a reply. Return None unless it gives every answer, once and in range."""
        if self.answers:
            alone = len(self.answers) == 1
            found = {name: a.read(name, reply, alone) for name, a in self.answers.items()}
            return None if None in found.values() else found
        arrays = re.findall(r"\[\s*(?:(?:true|false)(?:\s*,\s*(?:true|false))*\s*)?\]", reply)
        flags = json.loads(arrays[0]) if len(arrays) == 1 else None
        return {"sentences": flags} if flags is not None and len(flags) == call.sentences else None


def label(answers: Answers | None) -> float | None:
    """The first number among the answers; for sentences, how many are marked."""
    values = (sum(v) if isinstance(v, list) else v for v in (answers or {}).values())
    return next((float(value) for value in values if isinstance(value, int)), None)


def load_rubric(name: str) -> Rubric:
    """Load a shipped rubric by its name, or a YAML file by its path."""
    shipped = {Path(file.name).stem: Path(str(file)) for file in (FOLDER / "rubrics").iterdir()}
    path = shipped.get(name, Path(name).expanduser())
    require(path.is_file(), f"There is no rubric or file {name}. {nearest(name, shipped)}")
    try:
        content = yaml.safe_load("".join(lines(path)))
        require(isinstance(content, dict), "It needs `prompt:` and `answers:`.")
        if isinstance(answers := content.get("answers"), dict):
            for own in filter(None, answers.values()):
                require(isinstance(own, dict), "Write an answer as `name: {low: 0, high: 3}`.")
                if isinstance(choices := own.get("choices"), list):
                    require(bool not in map(type, choices), "Put quotes around yes and no.")
                    own["choices"] = list(map(str, choices))
            content["answers"] = {n: make(Answer, own or {}) for n, own in answers.items()}
        return make(Rubric, {str(k): v for k, v in content.items()} | {"source": name})
    except (yaml.YAMLError, InputError) as error:
        cause = " ".join(str(error).split())
        raise InputError(f"{name} is not a valid rubric. {cause}") from error
