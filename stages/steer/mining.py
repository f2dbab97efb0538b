"""What the base model's activations say to steer with: a length, and features."""

import random
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stages.data import Data
from stages.eval.suite import Run
from stages.inputs.evaluation_cache import EvaluationCache, Passage, Reader
from stages.inputs.traces import sentence_codes, sentence_labels, sentence_windows
from store import Store
from tempbench.activations.cache import Cache
from tempbench.errors import require
from tempbench.evals.encoding import encode_each
from tempbench.lm.tokens import Tokens, render_chat, tokenize
from tempbench.progress import log

SHUFFLE_SEED = 1234
Mask = NDArray[np.bool_]


def _contrast(blocks: Iterator[Tensor], first: Mask, second: Mask) -> Tensor:
    """The mean of the rows in `first` minus that of those in `second`, a block at a time."""
    weights, start = torch.from_numpy(first / first.sum() - second / second.sum()), 0
    total = torch.zeros((), dtype=torch.float64)
    for block in blocks:
        total = total + weights[start : start + len(block)] @ block.cpu().double()
        start += len(block)
    return total


def _check_classes(texts: EvaluationCache, labels: Mask) -> None:
    require(
        0 < labels.sum() < len(labels),
        f"{labels.sum()} of the {len(labels)} usable sentences of {texts.label} backtrack, so "
        "one class is empty. Use a model that backtracks, or give labelled traces to --data.",
    )


def difference_of_means(texts: EvaluationCache, layer: int, held_out: Collection[str]) -> Tensor:
    """(d,): backtracking sentences against all sentences, averaged over offsets −13 to −8."""
    labels, questions = sentence_labels(texts)
    used = ~np.isin(questions, list(held_out))
    _check_classes(texts, labels[used])
    return _contrast((x.mean(1) for x in sentence_windows(texts, [layer])), labels & used, used)


def backtracking_scores(texts: EvaluationCache, run: Run) -> Tensor:
    """(latents,): the mean code before backtracking sentences, minus that before the others."""
    labels, dictionary, c = sentence_labels(texts)[0], run.dictionary(), run.config
    _check_classes(texts, labels)
    windows = sentence_windows(texts, c.layers, c.window)
    return _contrast((sentence_codes(dictionary, x) for x in windows), labels, ~labels)


def user_messages(data: Data, count: int) -> list[str]:
    """A sample of the column `text`: texts, or the first user's turn of each conversation."""
    texts = []
    for record in data.records(["text"]):
        if isinstance(turns := record.values["text"], list):
            own = (t for t in turns if isinstance(t, dict) and t.get("role") == "user")
            record = record._replace(values={"text": next(own, dict[str, Any]()).get("content")})
        texts.append(record.text("text").strip())
    kept = [text for text in texts if text]
    require(kept, f"{data.label} holds no user's message. Choose other prompts.")
    if len(kept) < len(texts):
        log.info("Skipped %d rows of %s without a message.", len(texts) - len(kept), data.label)
    return random.Random(SHUFFLE_SEED).sample(kept, min(count, len(kept)))


def read_messages(
    store: Store, reader: Reader, label: str, messages: list[str], context: int
) -> EvaluationCache:
    def passages(_: Counter[str]) -> Iterator[Passage]:
        tokenizer = reader.lm.tokenizer
        for message in messages:
            text = render_chat(tokenizer, [{"role": "user", "content": message}], for_reply=True)
            ids, spans = tokenize(tokenizer, text, templated=True)
            yield Passage(text, Tokens(ids[:context], spans[:context]), {})

    return EvaluationCache(store, reader, label, ["messages", messages, context], passages)


def mean_code(folder: Path, run: Run) -> Tensor:
    """(latents,): over every window of a reading. There is no padding to mask."""
    c, windows = run.config, 0
    total = torch.zeros(c.n_latents, dtype=torch.float64)
    sequences = (row.x for row in Cache(folder, c.layers).rows() if len(row.x) >= c.window)
    for codes in encode_each(run.dictionary(), sequences):
        total.index_add_(0, codes.indices.cpu(), codes.values.cpu().double())
        windows += codes.n_rows
    require(windows, f"No message holds a window of {c.window} tokens. Raise context with --set.")
    return total / windows


def ranking(scores: Tensor, count: int) -> dict[str, list[Any]]:
    """The highest features with their scores, as facts. Ties go to the lower feature."""
    values, features = scores.nan_to_num(-torch.inf).sort(descending=True, stable=True)
    kept = [i for i in range(min(count, len(scores))) if not scores[features[i]].isnan()]
    return {"features": features[kept].tolist(), "scores": values[kept].tolist()}
