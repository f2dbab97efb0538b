"""`eval features`: one pass that keeps each feature's top windows, rate, span and survival."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import tee
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stages.eval.exclusive import exclusive_rows, pieces
from stages.eval.suite import Run, Score, Suite, outcome
from stages.inputs.models import recorded_model
from stages.jobs.progress import bar
from store import Outcome
from tempbench.activations.cache import Row
from tempbench.dictionaries import Dictionary
from tempbench.errors import require, require_positive
from tempbench.evals.encoding import encode_each, shuffled
from tempbench.metrics import features as metrics
from tempbench.sparse import Codes

CHAIN = 32
"""Tokens in Figure 17."""


@dataclass(frozen=True, kw_only=True)
class FeaturesConfig:
    sequences: int = 1500
    """Drawn evenly from the run's cache; the same ones for every run of it."""
    examples: int = 12
    """Top windows to keep for each feature."""
    overlap: bool = False
    """Let a feature's top windows share tokens, as the paper does."""
    outliers: bool = True
    """Count the windows that hold an outlier token, as the paper does."""

    def __post_init__(self) -> None:
        require_positive(self, "sequences", "examples")


class FeatureStatistics:
    """A dictionary's running totals. Their size does not depend on the text read."""

    def __init__(self, dictionary: Dictionary, examples: int, overlap: bool = False) -> None:
        c = dictionary.config
        self.dictionary, self.windows = dictionary, 0
        self.top = metrics.TopWindows(c.n_latents, examples, 1 if overlap else c.window)
        self._fired, self._total, self._kept = torch.zeros(3, c.n_latents, dtype=torch.float64)
        self._generator = torch.Generator().manual_seed(0)

    def add(self, sequence: int, x: Tensor, codes: Codes, counted: Tensor) -> None:
        """x (positions, width), its codes, and which of its windows (windows,) count."""
        window, codes = self.dictionary.config.window, _on_cpu(codes)
        after = codes = codes.where((codes.values > 0) & counted[codes.rows])
        if window > 1:
            mixed = shuffled(x.unfold(0, window, 1).transpose(1, 2), self._generator)
            after = _on_cpu(self.dictionary.encode(mixed))
        self.top.add(sequence, codes)
        self.windows += int(counted.sum())
        self._fired += codes.indices.bincount(minlength=codes.n_latents)
        self._total.index_add_(0, codes.indices, codes.values.double())
        self._kept += metrics.surviving(codes, after)

    def measures(self) -> dict[str, Tensor]:
        """Each (latents,). TFA reads all of a token's past, so it has no window to shuffle."""
        c = self.dictionary.config
        norms = metrics.position_norms(self.dictionary.slabs(), c.window).cpu()
        return {
            "rate": self._fired / self.windows,
            "span": metrics.effective_span(norms).double(),
            "survival": self._kept / self._total * (1 if c.sample_length else torch.nan),
        }

    def scores(self, control: str | None = None) -> Iterator[Score]:
        measures, alive = self.measures(), self._fired > 0
        yield Score("firing", int(alive.sum()), control=control)
        for name in ("span", "survival"):
            yield Score(name, measures[name][alive].mean().item(), control=control)

    def rows(self) -> list[dict[str, Any]]:
        profiles = metrics.mass(self.dictionary.slabs().norm(dim=-1)).nan_to_num().tolist()
        measures = {name: values.tolist() for name, values in self.measures().items()}
        sequences, starts = self.top.places.permute(2, 1, 0)
        # The cache leaves out position 0, and the stored texts do not.
        top = {"activations": self.top.values.T, "sequences": sequences, "starts": starts + 1}
        lists = {name: values.tolist() for name, values in top.items()}
        return [
            {"feature": j, "profile": profiles[j]}
            | {name: values[j] for name, values in measures.items()}
            | {name: values[j][:count] for name, values in lists.items()}
            for j, count in enumerate((self.top.values > 0).sum(0).tolist())
        ]


def _on_cpu(codes: Codes) -> Codes:
    return Codes(codes.rows.cpu(), codes.indices.cpu(), codes.values.float().cpu(), codes.shape)


class Features(Suite[FeaturesConfig]):
    version = 1
    config_type = FeaturesConfig

    def skip_reason(self, run: Run) -> str | None:
        return None if run.cache.facts["model"] else "It reads synthetic data, which has no text."

    def prepare(self, run: Run) -> None:
        _ = recorded_model(run.cache.facts).tokenizer
        require(
            next(self._sample(run), None),
            f"No sampled sequence holds a window of {run.config.window} tokens. Raise sequences "
            "with --set.",
        )

    def _sample(self, run: Run) -> Iterator[tuple[int, Row]]:
        cache = run.activations()
        order = np.random.default_rng(0).permutation(cache.manifest.sequences)
        chosen, window = set(order[: self.config.sequences].tolist()), run.config.window
        return ((i, r) for i, r in enumerate(cache.rows()) if i in chosen and len(r.x) >= window)

    def _survey(self, run: Run, dictionary: Dictionary) -> FeatureStatistics:
        survey = FeatureStatistics(dictionary, self.config.examples, self.config.overlap)
        manifest = run.activations().manifest
        total = min(self.config.sequences, manifest.sequences)
        rows, again = tee(bar(run.work.name, total, "sequences", self._sample(run)))
        encoded = encode_each(dictionary, (row.x for _, row in again))
        for (number, row), codes in zip(rows, encoded, strict=True):
            barred = row.token_ids == (-1 if manifest.bos_id is None else manifest.bos_id)
            barred |= row.outliers & (not self.config.outliers)
            survey.add(number, row.x, codes, ~barred.unfold(0, run.config.window, 1).any(1))
        require(survey.windows, "Every sampled window holds a BOS or an outlier. Raise sequences.")
        return survey

    def score(self, run: Run) -> Outcome:
        floor = list(self._survey(run, run.untrained()).scores("untrained"))
        survey = self._survey(run, run.dictionary())
        rows, tokenizer = survey.rows(), recorded_model(run.cache.facts).tokenizer
        shown = {number for row in rows for number in row["sequences"]}
        texts, length = [], max(CHAIN, run.config.window)
        chain: tuple[Tensor, list[str]] = torch.empty(0), []
        for number, row in self._sample(run):
            if number in shown or len(chain[1]) < length:
                tokens = pieces(tokenizer, [row.first_id, *row.token_ids.tolist()])
                texts.append({"sequence": number, "tokens": tokens})
                chain = max(
                    chain, (row.x[:length], tokens[1 : length + 1]), key=lambda c: len(c[1])
                )
        tables = {
            "feature_rows": rows,
            "feature_texts": texts,
            "exclusive_rows": exclusive_rows(survey.dictionary, *chain),
        }
        return outcome([*survey.scores(), *floor], tables, windows=survey.windows)
