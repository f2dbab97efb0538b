"""A round of generation: fixed rows in fixed batches, stored as each batch ends."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from functools import cache, cached_property
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from stages.cache.text import Dtype
from stages.eval.suite import Run
from stages.inputs.models import model_facts, model_identity, named_model, recorded_model
from stages.jobs.graph import Job, perform
from stages.jobs.progress import Progress
from stages.settings import make_key, make_name
from stages.steer.batches import Batches
from store import Outcome, Request, Running, Store
from tempbench.devices import describe
from tempbench.errors import require, require_positive
from tempbench.lm.directions import Mode, feature_slabs, random_slabs, slab_count
from tempbench.lm.generation import Sampling, Steering, chat_ids, generate
from tempbench.lm.model import LanguageModel
from tempbench.lm.source import locate
from tempbench.lm.tokens import tokenize

VERSION = 1
RANDOM = "random"


@dataclass(frozen=True, kw_only=True)
class WriterConfig:
    model: str | None = field(default=None, compare=False)
    """The model that generates; by default the one that the dictionary was trained on."""
    adapter: str | None = field(default=None, compare=False)
    model_dtype: Literal["auto", Dtype] = "auto"
    batch_size: int = field(default=32, compare=False)
    """A round that has begun keeps the size that it began with."""
    seed: int = 0
    """For sampling and the random directions."""

    def __post_init__(self) -> None:
        require_positive(self, "batch_size")

    def sources(self) -> list[str | None]:
        """The files and datasets that it reads."""
        return []


def check_magnitudes(name: str, magnitudes: Sequence[float]) -> None:
    require(any(magnitudes), f"{name} needs a number other than 0.")
    require(all(abs(m) < float("inf") for m in magnitudes), f"{name} must be finite.")
    require(len(set(magnitudes)) == len(magnitudes), f"{name} holds a number twice. Keep one.")


class Row(NamedTuple):
    question_id: str
    prompt: str
    ids: Sequence[int]
    """All that the model reads before it generates."""
    rollout: int = 0
    feature: int | None = None
    """For the control, which of the random directions."""
    control: str | None = None
    magnitude: float = 0.0


class Generation(NamedTuple):
    row: Row
    text: str
    ids: list[int]

    @property
    def fields(self) -> dict[str, str]:
        """What a judge sees."""
        return {"prompt": self.row.prompt, "generation": self.text}


class Directions(NamedTuple):
    """How rows write to a run's layer."""

    run: Run
    norm: float = 1.0
    """The length of a write of magnitude 1."""
    mode: Mode = "V0"
    prompt: bool = True
    """Write to the prompt's positions too."""

    @property
    def slab_count(self) -> int:
        return slab_count(self.run.config.window, self.mode)

    def identity(self) -> list[object]:
        """All that a random direction depends on."""
        return [self.run.config.layer, self.norm, self.slab_count, self.mode == "V2", self.prompt]

    def table(self, rows: Sequence[Row], seed: int) -> dict[tuple[int | None, str | None], Tensor]:
        """The slabs (T, d) of each feature and control among the rows."""
        shape = self.slab_count, self.run.config.d_in
        found: dict[tuple[int | None, str | None], Tensor] = {(None, None): torch.zeros(shape)}
        for draw in {row.feature for row in rows if row.control}:
            found[draw, RANDOM] = random_slabs(*shape, _seed(seed, RANDOM, draw))
        if own := {row.feature for row in rows if row.feature is not None and not row.control}:
            dictionary = self.run.dictionary()
            found |= {(f, None): feature_slabs(dictionary, f, self.mode) for f in own}
        return {name: self.norm * slabs for name, slabs in found.items()}


def _seed(*parts: object) -> int:
    return int(make_key(*parts), 16)


class Writer:
    """The model that generates. `before` runs ahead of any round that is not done."""

    def __init__(
        self,
        store: Store,
        study: str,
        config: WriterConfig,
        run: Run | None,
        before: Callable[[], object] = lambda: None,
    ) -> None:
        self.store, self._study, self._config = store, study, config
        self._run, self._before = run, before

    @cached_property
    def lm(self) -> LanguageModel:
        c = self._config
        if c.model or self._run is None:
            require(c.model, "Name the model that generates, with --model.")
            return named_model(str(c.model), c.adapter, c.model_dtype)
        facts = self._run.cache.facts | {"model_dtype": c.model_dtype}
        adapter = {"adapter": asdict(locate(c.adapter, adapter=True))} if c.adapter else {}
        return recorded_model(facts | adapter)

    def identity(self) -> list[object]:
        return [VERSION, model_identity(self.lm), self.lm.dtype, self._config.seed]

    def row(self, question_id: str, prompt: str, chat: bool = True) -> Row:
        """An unsteered row: a user's turn, or plain text for a model without a chat template."""
        tokenizer = self.lm.tokenizer
        templated = chat and tokenizer.chat_template
        ids = chat_ids(tokenizer, prompt) if templated else tokenize(tokenizer, prompt).ids
        return Row(question_id, prompt, ids)

    def decode(self, ids: Sequence[int]) -> str:
        options = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
        return str(self.lm.tokenizer.decode(ids, **options))

    def round(
        self,
        name: str,
        rows: Sequence[Row],
        sampling: Sampling,
        directions: Directions | None = None,
    ) -> list[Generation]:
        """Rows that share a round's name, a question and a rollout share their random draws.

        So two magnitudes differ by the steering alone, and a new name gives fresh rollouts.
        """
        own = any(row.feature is not None and not row.control for row in rows)
        run = directions.run.work if directions and own else None
        source = [directions.identity(), run and [run.key, directions.mode]] if directions else None
        key = make_key("generate", self.identity(), name, rows, sampling, source)
        about = {"study": self._study, "round": name, "run": run and run.key}
        request = Request(
            key=key,
            kind="generation",
            default_name=make_name(key, self._study, name, run.default_name if run else ""),
            has_folder=False,
            config=sampling._asdict() | {"seed": self._config.seed},
            facts=model_facts(self.lm) | about,
            inputs=[run.key] if run else [],
            total=len(rows),
        )

        def prepare() -> None:
            longest, most = max(len(row.ids) for row in rows), self.lm.max_positions
            require(
                most is None or longest + sampling.max_tokens <= most,
                f"A prompt of {longest:,} tokens and {sampling.max_tokens:,} new ones do not fit "
                f"the {most} positions of {self.lm.source.name}. Ask for fewer with --set.",
            )
            self._before()
            _ = self.lm.model

        # The longest go first, so a lack of memory shows at once. Equal prompts are read once.
        order = sorted(range(len(rows)), key=lambda i: (-len(rows[i].ids), rows[i].ids))
        make = self._maker(name, rows, sampling, directions)
        batches = Batches(self.store, key, order, self._config.batch_size, make)

        def action(running: Running) -> Outcome:
            with Progress(running, len(rows), "rows", batches.look()) as progress:
                batches.fill(progress.advance)
            return Outcome()

        device = describe(self.lm.device)
        perform(self.store, Job(request, action, device, prepare, assist=lambda _: batches.fill()))
        sql = "SELECT text, token_ids FROM generation_rows WHERE key = ? ORDER BY position"
        stored = zip(rows, self.store.select(sql, key), strict=True)
        return [Generation(row, made["text"], made["token_ids"]) for row, made in stored]

    def _maker(
        self, name: str, rows: Sequence[Row], sampling: Sampling, directions: Directions | None
    ) -> Callable[[Sequence[int]], list[dict[str, Any]]]:
        """What generates the rows at some places, as one batch."""
        seed = self._config.seed
        table = cache(lambda: directions.table(rows, seed) if directions else {})

        def make(places: Sequence[int]) -> list[dict[str, Any]]:
            batch, steering = [rows[i] for i in places], None
            if directions:
                slabs = torch.stack([r.magnitude * table()[r.feature, r.control] for r in batch])
                layer, trailing = directions.run.config.layer, directions.mode == "V2"
                steering = Steering(layer, slabs, directions.prompt, trailing)
            seeds = [_seed(seed, name, row.question_id, row.rollout) for row in batch]
            new = generate(self.lm, [row.ids for row in batch], seeds, sampling, steering)
            made = zip(places, new, strict=True)
            return [self._stored(rows[i], ids) | {"position": i} for i, ids in made]

        return make

    def _stored(self, row: Row, ids: list[int]) -> dict[str, Any]:
        # Some tokenizers drop the space that opens a text, so the prompt's end goes in front.
        lead = self.decode(row.ids[-1:])
        whole = self.decode([*row.ids[-1:], *ids])
        text = whole[len(lead) :] if whole.startswith(lead) else self.decode(ids)
        kept = {name: value for name, value in row._asdict().items() if name != "ids"}
        return kept | {"text": text, "token_ids": ids}
