"""`eval preference`: the features that separate rejected from chosen responses (appendix E)."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
import torch
from scipy.stats import ttest_rel
from torch import Tensor

from stages.data import Data, open_data
from stages.eval.readout import Readout, ReadoutConfig, count_short, draws
from stages.eval.suite import Dataset, Run, Score, outcome
from stages.inputs.evaluation_cache import EvaluationCache, Passage, Reader
from stages.jobs.progress import bar
from store import Outcome
from tempbench.dictionaries import Dictionary
from tempbench.errors import require, require_positive
from tempbench.evals.encoding import encode_each, filled, sparse_rows
from tempbench.lm.tokens import Tokens, tokenize
from tempbench.metrics.bootstrap import resampled
from tempbench.metrics.features import TopWindows
from tempbench.metrics.preference import TIERS, Decomposition, decompose
from tempbench.sparse import Codes

VERSION = 1
SIDES = ("chosen", "rejected")
FEWEST_PAIRS = 10
EXAMPLES, EXAMPLE_REACH = 5, 15


@dataclass(frozen=True, kw_only=True)
class PreferenceConfig(ReadoutConfig):
    pairs: int = 1000
    """Rows to read, from the first."""
    context: int = 256
    """Each side is cut to this many tokens, BOS included."""
    top: int = 20
    """Features to rank."""

    def __post_init__(self) -> None:
        require_positive(self, "pairs", "context", "top")


def _pair(tokenizer: Any, texts: list[str], context: int) -> list[Passage] | str:
    """Both sides, or why the pair cannot be scored. A response is what follows the common start."""
    differences = (i for i, (a, b) in enumerate(zip(*texts, strict=False)) if a != b)
    shared, passages = next(differences, min(map(len, texts))), []
    for side, text in zip(SIDES, texts, strict=True):
        ids, spans = tokenize(tokenizer, text)
        first = next((i for i in range(1, len(ids)) if spans[i][0] >= shared), None)
        if first is None or not text[shared:].strip():
            return "pairs with an empty response"
        if first >= context:
            return f"pairs with a response that starts past token {context}"
        tokens = Tokens(ids[:context], spans[:context])
        notes = {"side": side, "first": first, "length": len(tokens.ids) - first}
        passages.append(Passage(text[: tokens.spans[-1][1]], tokens, notes))
    return passages


def _response_codes(cached: EvaluationCache, dictionary: Dictionary) -> Iterator[Tensor]:
    """Each response's codes (tokens, latents). A window's code belongs to its last token."""
    c = dictionary.config
    rows = bar(
        cached.label,
        len(cached.notes),
        "texts",
        cached.rows(c.layers),
    )
    # Position p is stored at index p − 1. Only whole-sequence dictionaries need all the prompt.
    stretches = (
        filled(row.x[max(0, notes["first"] - c.window) if c.sample_length else 0 :], c.window)
        for row, notes in zip(rows, cached.notes, strict=True)
    )
    for notes, codes in zip(cached.notes, encode_each(dictionary, stretches), strict=True):
        full = min(notes["length"], max(0, notes["first"] + notes["length"] - c.window))
        dense = codes.row_range(codes.n_rows - full, codes.n_rows).to_dense().cpu()
        yield torch.cat([dense.new_zeros(notes["length"] - full, c.n_latents), dense])


def _noting(peaks: TopWindows, responses: Iterator[Tensor]) -> Iterator[Tensor]:
    for passage, codes in enumerate(responses):
        peaks.add(passage, Codes.from_dense(codes))
        yield codes


def _examples(
    peaks: TopWindows, cached: EvaluationCache, features: list[int]
) -> Iterator[dict[str, Any]]:
    """Each feature's strongest response tokens, in their context."""
    wanted = set(peaks.places[:, features, 0].flatten().tolist())
    passages = {i: p for i, p in enumerate(cached.passages()) if i in wanted}
    for feature in features:
        for i in peaks.values[:, feature].nonzero()[:, 0].tolist():
            passage, token = peaks.places[i, feature].tolist()
            text, (_, spans), notes, _ = passages[passage]
            at = notes["first"] + token
            near, (a, b) = spans[max(0, at - EXAMPLE_REACH) : at + EXAMPLE_REACH + 1], spans[at]
            yield {
                "feature": feature,
                "rank": i + 1,
                "activation": peaks.values[i, feature].item(),
                "label": notes["side"],
                "text": f"{text[near[0][0] : a]}**{text[a:b]}**{text[b : near[-1][1]]}",
            }


def _tier_scores(found: Decomposition, control: str | None = None) -> Iterator[Score]:
    yield Score("semantic_mass", found.semantic_mass, control=control)
    for tier, name in enumerate(TIERS):
        yield Score(name, (found.tiers == tier).sum(), control=control)


def _length_scores(lengths: Any) -> Iterator[Score]:
    chosen, rejected = lengths.T
    test = ttest_rel(rejected, chosen) if np.ptp(rejected - chosen) else (np.nan, np.nan)
    names = ("length_chosen", "length_rejected", "length_t", "length_p")
    return map(Score, names, (chosen.mean(), rejected.mean(), *test))


class Preference(Readout[PreferenceConfig, EvaluationCache]):
    version = VERSION
    config_type = PreferenceConfig

    @cached_property
    def _data(self) -> Data:
        return open_data(self.config.data or "hh-rlhf")

    def _texts(self) -> Iterator[list[str]]:
        for record in islice(self._data.records(SIDES), self.config.pairs):
            yield [record.text(side) for side in SIDES]

    def _load(self, reader: Reader) -> EvaluationCache:
        c, data = self.config, self._data
        reader.lm.check(reader.layers, c.context)

        def passages(left_out: Counter[str]) -> Iterator[Passage]:
            for texts in self._texts():
                if isinstance(pair := _pair(reader.lm.tokenizer, texts, c.context), str):
                    left_out[pair] += 1
                else:
                    yield from pair

        contents = ["preference", VERSION, c.pairs, c.context, data.fingerprint(self._texts())]
        cached = EvaluationCache(self.store, reader, data.label, contents, passages)
        require(
            len(cached.notes) >= 2 * FEWEST_PAIRS,
            f"{data.label} has {len(cached.notes) // 2} usable pairs, and a correlation with "
            f"length needs {FEWEST_PAIRS} or more. Add pairs, or raise context with --set.",
        )
        return cached

    def dataset(self, run: Run) -> Dataset:
        return self.described(run, self._data.label, self._data.origin, [self.loaded(run)])

    def prepare(self, run: Run) -> None:
        run.activations()
        self.loaded(run).make()

    def score(self, run: Run) -> Outcome:
        cached, peaks = (
            self.loaded(run),
            TopWindows(run.config.n_latents, EXAMPLES, gap=1),
        )
        lengths = np.array([notes["length"] for notes in cached.notes]).reshape(-1, 2)
        pairs, top = len(lengths), self.config.top

        def ranked(codes: Iterator[Tensor], weights: Any) -> Iterator[Decomposition]:
            means = sparse_rows(response.mean(0) for response in codes)
            return decompose(means[::2], means[1::2], lengths, top, weights)

        once = np.ones((1, pairs), np.int16)
        codes = _noting(peaks, _response_codes(cached, run.dictionary()))
        found, *others = ranked(codes, np.r_[once, resampled(pairs)])
        [floor] = ranked(_response_codes(cached, run.untrained()), once)
        masses = np.array([other.semantic_mass for other in others])
        columns = zip(*(part.tolist() for part in (*found, found.tiers)), strict=True)
        tables = {
            "ranked_features": [
                {"feature": j, "rank": rank, "delta": delta, "length_r": r, "tier": TIERS[tier]}
                for rank, (j, delta, r, tier) in enumerate(columns, 1)
            ],
            "ranked_examples": list(_examples(peaks, cached, found.features.tolist())),
            "resamples": [draws("semantic_mass", None, "pairs", pairs, masses)],
        }
        starts = (notes["first"] for notes in cached.notes)
        return outcome(
            [*_tier_scores(found), *_length_scores(lengths), *_tier_scores(floor, "untrained")],
            tables,
            pairs=pairs,
            short=count_short(run, starts, "prompts", "Tokens without a full window count as 0"),
        )
