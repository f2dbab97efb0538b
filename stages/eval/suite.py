"""What a suite is: a way to score any run, and the controls that stand beside the score."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import tempbench
from store import Outcome, Store, Work
from store.records import Tables
from tempbench.activations.cache import Cache
from tempbench.devices import default_device
from tempbench.dictionaries import Dictionary, DictionaryConfig
from tempbench.dictionaries.folder import config_from
from tempbench.training.trainer import TrainConfig, samples, untrained

C = TypeVar("C")


@dataclass(frozen=True)
class Run:
    """A finished run, with the cache that it was trained on."""

    store: Store
    work: Work
    cache: Work

    @property
    def config(self) -> DictionaryConfig:
        return config_from(self.work.config)

    def dictionary(self) -> Dictionary:
        return tempbench.load_dictionary(self.store.folder(self.work), str(default_device()))

    def untrained(self) -> Dictionary:
        """The dictionary as it stood before the run's first step."""
        training = TrainConfig(**self.work.config["training"])
        sampler = samples(self.activations(), self.config, training)
        return untrained(self.config, training, sampler).requires_grad_(False).to(default_device())

    def activations(self) -> Cache:
        """The layers of its cache that the dictionary reads."""
        return Cache(self.store.folder(self.cache), self.config.layers)


class Score(NamedTuple):
    metric: str
    value: float
    """NaN stands for no value."""
    task: str | None = None
    budget: int | None = None
    control: str | None = None
    item: str | None = None
    """Names a question or fold, for a part of a score that the leaderboard leaves out."""


def outcome(scores: Iterable[Score], tables: Tables | None = None, **facts: Any) -> Outcome:
    rows = [score._replace(value=float(score.value))._asdict() for score in scores]
    return Outcome(facts, {"scores": rows, **(tables or {})})


class Dataset(NamedTuple):
    """What an evaluation is scored on."""

    label: str
    """For the column `data`."""
    origin: object
    """Where it comes from. A later evaluation of the same origin supersedes an earlier one."""
    contents: object
    """Identifies what it holds now."""
    model: str | None = None
    """The model read, if it is not the cache's."""
    judge: str | None = None
    """The model that labelled it, where that is known."""


class Suite(ABC, Generic[C]):
    version: ClassVar[int]
    """Raise it when a result is corrected: old evaluations are then redone and superseded."""
    config_type: ClassVar[type]
    has_controls: ClassVar[bool] = False

    def __init__(self, store: Store, config: C) -> None:
        self.store, self.config = store, config
        self.failed: dict[str, str] = {}
        """The parts of its data that it has had to go without, with the reason."""

    @abstractmethod
    def skip_reason(self, run: Run) -> str | None:
        """Why the suite cannot score this run, with the mend; None if it can."""

    def dataset(self, run: Run) -> Dataset:
        """By default, the held-out split of the run's own cache."""
        return Dataset(run.cache.facts["data"], run.cache.key, run.cache.key)

    def prepare(self, run: Run) -> None:
        """Checks and loading that should fail before the store hears of the evaluation."""

    @abstractmethod
    def score(self, run: Run) -> Outcome: ...

    def controls(self, run: Run) -> Outcome:
        """The scores that need no dictionary, made once for each cache and layer."""
        raise NotImplementedError
