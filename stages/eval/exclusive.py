"""ExclusiveSelect (G.6): the feature that each token of a text has most to itself."""

from collections.abc import Sequence
from typing import Any

import torch
from tokenizers.decoders import DecodeStream
from torch import Tensor

from stages.eval.suite import Run
from stages.inputs.models import recorded_model
from stages.jobs.graph import Job, Results, perform_all
from stages.settings import make_key, make_name
from stages.table import Table, table_of
from store import Outcome, Request, Running, Store, Work
from tempbench.dictionaries import Dictionary
from tempbench.errors import require
from tempbench.lm.tokens import tokenize
from tempbench.metrics.features import exclusive_select, position_norms
from tempbench.sparse.pooling import overlap_mean

VERSION = 1
LONGEST = 128
"""The figure has a row and a column for each token."""

_CHOSEN = """
SELECT position, token, feature, contributions[position] AS contribution, span, survival,
       explanation
FROM exclusive_features LEFT JOIN features USING (run, feature)
WHERE text_id = ?
QUALIFY row_number() OVER (PARTITION BY position ORDER BY explanation IS NULL, settings) = 1
ORDER BY position
"""


def pieces(tokenizer: Any, ids: Sequence[int]) -> list[str]:
    """Each token's text. A character that takes several tokens goes to the last of them."""
    stream = DecodeStream(skip_special_tokens=False)
    return [stream.step(tokenizer.backend_tokenizer, i) or "" for i in ids]


def exclusive_rows(dictionary: Dictionary, x: Tensor, tokens: list[str]) -> list[dict[str, Any]]:
    """A[p, j] is z_j · ‖D_j at p‖, averaged over the windows of x (positions, width) at p."""
    norms = position_norms(dictionary.slabs(), dictionary.config.window)
    contributions = overlap_mean(dictionary.encode(x), norms).to_dense().clamp(min=0).cpu()
    chosen = zip(tokens, exclusive_select(contributions).tolist(), strict=True)
    return [
        {
            "position": position,
            "token": token,
            "feature": None if j < 0 else j,
            "contributions": (contributions[:, j] * (j >= 0)).tolist(),
        }
        for position, (token, j) in enumerate(chosen, 1)
    ]


def _cell(run: Run, text: str) -> Job:
    lm, c = recorded_model(run.cache.facts), run.config
    ids = tokenize(lm.tokenizer, text).ids
    most = min(LONGEST, (lm.max_positions or LONGEST + 1) - 1)
    require(
        c.window < len(ids) <= most + 1,
        f"The text has {len(ids) - 1} tokens after position 0, and {run.work.name} takes "
        f"{c.window} to {most}. Give a {'longer' if len(ids) <= c.window else 'shorter'} one.",
    )
    key = make_key("exclusive", VERSION, run.work.key, ids)
    request = Request(
        key=key,
        kind="exclusive",
        default_name=make_name(key, "exclusive", run.work.default_name),
        has_folder=False,
        config={"text": text},
        facts={"run": run.work.key},
        inputs=[run.work.key],
    )

    def action(running: Running) -> Outcome:
        x = torch.cat(lm.capture([ids], c.layers), -1)[0, 1:]
        rows = exclusive_rows(run.dictionary(), x, pieces(lm.tokenizer, ids)[1:])
        return Outcome(tables={"exclusive_rows": rows})

    return Job(request, action, prepare=lambda: lm.model)


def exclusive(store: Store, works: Sequence[Work], text: str) -> tuple[Results, list[Table]]:
    require(text.encode(errors="replace").decode() == text, "Give UTF-8 text.")
    runs = [Run(store, work, store.find("cache", work.facts["cache"])) for work in works]
    names = {run.work.key: run.work.name for run in runs if run.cache.facts["model"]}
    require(names, "Only a run trained on a language model can read a text. Name one.")
    results = perform_all(store, [_cell(run, text) for run in runs if run.work.key in names])
    results.skipped += [(w.name, "It reads synthetic data.") for w in works if w.key not in names]
    return results, [
        table_of(store.select(_CHOSEN, work.key), names[work.facts["run"]]) for work in results.done
    ]
