"""What the suites that read a model on texts of their own have in common."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, TypeVar

import numpy as np

from stages.cache.text import Dtype
from stages.eval.suite import Dataset, Run, Suite
from stages.inputs.evaluation_cache import EvaluationCache, Reader
from stages.inputs.models import model_facts, named_model, recorded_model
from stages.jobs.progress import log
from store import Store
from tempbench.lm.model import LanguageModel
from tempbench.metrics.probes import Floats


@dataclass(frozen=True, kw_only=True)
class ReadoutConfig:
    """The key takes the data and the model by content, not by how they were named."""

    data: str | None = field(default=None, compare=False)
    model: str | None = field(default=None, compare=False)
    """Another model of the same shape, to read in place of the training cache's."""
    adapter: str | None = field(default=None, compare=False)
    dtype: Dtype | None = None
    """How activations are stored; by default, as in the training cache."""
    model_dtype: Literal["auto", Dtype] | None = None
    """How the model runs; by default, as for the training cache."""


C = TypeVar("C", bound=ReadoutConfig)
L = TypeVar("L")


def draws(metric: str, budget: int | None, unit: str, units: int, values: Floats) -> dict[str, Any]:
    """A row of the table `resamples`."""
    listed = [None if np.isnan(value) else value for value in values.tolist()]
    return {"metric": metric, "budget": budget, "unit": unit, "units": units, "draws": listed}


def count_short(
    run: Run, lengths: Iterable[int], what: str, rule: str = "Their first activation is repeated"
) -> int:
    """Say how many lengths are under the run's window, and what becomes of them."""
    window = run.config.window
    if short := sum(length < window for length in lengths):
        log.info("%s: %d %s are under its %d tokens. %s.", run.work.name, short, what, window, rule)
    return short


class Readout(Suite[C], Generic[C, L]):
    """The runs of one training cache share a reader, and all that is loaded with it."""

    def __init__(self, store: Store, config: C) -> None:
        super().__init__(store, config)
        self._readers: dict[str, Reader] = {}
        self._loaded: dict[str, L] = {}

    @abstractmethod
    def _load(self, reader: Reader) -> L:
        """The data, checked. The model must not run yet."""

    def loaded(self, run: Run) -> L:
        if run.cache.key not in self._loaded:
            self._loaded[run.cache.key] = self._load(self.reader(run))
        return self._loaded[run.cache.key]

    def _usual_model(self, run: Run) -> dict[str, Any]:
        """The facts of the model to read unless the user names one."""
        return run.cache.facts

    def _lm(self, run: Run) -> LanguageModel:
        c, facts = self.config, self._usual_model(run)
        dtype = c.model_dtype or facts["model_dtype"]
        if c.model or c.adapter:
            return named_model(c.model or facts["source"]["name"], c.adapter, dtype)
        return recorded_model(facts | {"model_dtype": dtype})

    def reader(self, run: Run) -> Reader:
        if run.cache.key not in self._readers:
            lm = self._lm(run)
            layers = [layer for layer in run.cache.facts["layers"] if layer < lm.n_layers]
            dtype = self.config.dtype or run.cache.config["dtype"]
            self._readers[run.cache.key] = Reader(lm, layers, dtype)
        return self._readers[run.cache.key]

    def skip_reason(self, run: Run) -> str | None:
        if not run.cache.facts["model"]:
            return "It was trained on synthetic data, not on a language model."
        lm, c = self.reader(run).lm, run.config
        if lm.d != c.d_in or c.layers[-1] >= lm.n_layers:
            return (
                f"It reads width {c.d_in} up to layer {c.layers[-1]}, but {lm.source.name} "
                f"has width {lm.d} and layers 0 to {lm.n_layers - 1}. Choose another "
                "--model."
            )
        return None

    def described(
        self,
        run: Run,
        label: str,
        origin: object,
        readings: Sequence[EvaluationCache],
        judge: str | None = None,
    ) -> Dataset:
        reader = self.reader(run)
        model = model_facts(reader.lm)["model"]
        contents = [reader.identity(), [texts.contents for texts in readings], judge]
        return Dataset(label, [origin, model], contents, model, judge)
