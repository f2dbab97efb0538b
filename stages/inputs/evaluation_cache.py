"""A model's activations on an evaluation's texts: computed once, and read by every dictionary."""

import json
import shutil
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

from stages.inputs.models import model_facts, model_identity
from stages.jobs.graph import Job, finished, perform
from stages.jobs.progress import Progress, bar, log
from stages.jobs.resources import check_disk, disk_use
from stages.settings import make_key, make_name
from store import Outcome, Request, Running, Store, Work
from tempbench.activations.cache import Cache, Row, is_complete
from tempbench.activations.writer import CacheWriter, Entry
from tempbench.devices import describe
from tempbench.errors import require
from tempbench.files import replacing
from tempbench.lm.model import LanguageModel
from tempbench.lm.tokens import Tokens

VERSION = 1
PASSAGES = "passages.jsonl"


class Reader(NamedTuple):
    """A model, and what is kept of its forward pass."""

    lm: LanguageModel
    layers: Sequence[int]
    """All those of the training cache, so that its dictionaries share one pass."""
    dtype: str = "float16"

    def identity(self) -> list[object]:
        return [model_identity(self.lm), self.lm.dtype, self.dtype]


class Passage(NamedTuple):
    text: str
    tokens: Tokens
    notes: dict[str, Any]
    """What its suite has to know about it, such as a label, in JSON's types."""
    start: int = 1
    """The first position to store."""


def _is_whole(folder: Path) -> bool:
    if not (is_complete(folder) and (folder / PASSAGES).exists()):
        return False
    with (folder / PASSAGES).open("rb") as file:
        return sum(line.endswith(b"\n") for line in file) == Cache(folder).manifest.sequences


class EvaluationCache:
    """Work of the kind `reading`: a cache, with its passages in a file beside the shards.

    `contents` must identify all that `passages` depends on, apart from the model. `passages`
    runs only if the work is not done, and counts what it leaves out under the reason.
    """

    def __init__(
        self,
        store: Store,
        reader: Reader,
        label: str,
        contents: object,
        passages: Callable[[Counter[str]], Iterator[Passage]],
    ) -> None:
        self.reader, self.label, self.contents = reader, label, contents
        self._store, self._make_passages = store, passages
        self._left_out: Counter[str] = Counter()
        layers = list(reader.layers)
        key = make_key("reading", VERSION, reader.identity(), layers, contents)
        request = Request(
            key=key,
            kind="reading",
            default_name=make_name(key, Path(reader.lm.source.name).name, Path(label).stem),
            config={"dtype": reader.dtype},
            facts=model_facts(reader.lm) | {"data": label, "layers": layers},
        )
        device = describe(reader.lm.device)
        lock = partial(store.lock, key)
        self._writer = CacheWriter(reader.lm, self._entries, layers, reader.dtype, lock)
        self._cell = Job(request, self._write, device, self._check, _is_whole, assist=self._assist)
        self._work: Work | None = store.get(key) if finished(store, self._cell) else None

    @cached_property
    def _spool(self) -> Path:
        """The passages wait in a temporary file, so a bad row shows before the model reads any."""
        self._scratch = tempfile.TemporaryDirectory()
        path, count = Path(self._scratch.name) / PASSAGES, 0
        with path.open("w") as file:
            for passage in bar(self.label, None, "texts", self._make_passages(self._left_out)):
                file.write(json.dumps(passage) + "\n")
                count += 1
        require(count, f"{self.label} has no text to score. {self._left_out_text()}".strip())
        return path

    def _left_out_text(self) -> str:
        counts = self._work.facts["left_out"] if self._work else self._left_out
        listed = "; ".join(f"{count:,} {reason}" for reason, count in counts.items() if count)
        return f"Left out of {self.label}: {listed}." if listed else ""

    def passages(self) -> Iterator[Passage]:
        """In the order of `rows`. This needs no forward pass and leaves the store as it is."""
        path = self._store.folder(self._work) / PASSAGES if self._work else self._spool
        with path.open() as file:
            for text, tokens, notes, start in map(json.loads, file):
                yield Passage(text, Tokens(*tokens), notes, start)

    @cached_property
    def notes(self) -> list[dict[str, Any]]:
        """Every passage's notes. The first use says what was left out."""
        notes = [passage.notes for passage in self.passages()]
        if message := self._left_out_text():
            log.info("%s", message)
        return notes

    def _entries(self) -> Iterator[Entry]:
        return (Entry(i, p.tokens, start=p.start) for i, p in enumerate(self.passages()))

    def _check(self) -> None:
        size = self._writer.size(sum(entry.stored for entry in self._entries()))
        size -= disk_use(self._store.root / "readings" / self._cell.request.default_name)
        check_disk(self._store.root, size, f"Reading {self.label}", "Give fewer rows")
        _ = self.reader.lm.model

    def _write(self, running: Running) -> Outcome:
        with replacing(running.folder / PASSAGES) as draft:
            shutil.copyfile(self._spool, draft)
        with Progress(running, len(self.notes), "texts") as progress:
            progress.flush()
            made = self._writer.write(running.folder, running.request.facts, progress.advance)
        return Outcome(made.counts() | {"left_out": self._left_out})

    def _assist(self, work: Work) -> None:
        self._writer.fill(self._store.folder(work))

    def make(self) -> Work:
        """Run the model, unless that has been done."""
        self._work = self._work or perform(self._store, self._cell)
        assert self._work
        return self._work

    def rows(self, layers: Sequence[int]) -> Iterator[Row]:
        """Each passage's stored activations at these layers."""
        return Cache(self._store.folder(self.make()), layers).rows()
