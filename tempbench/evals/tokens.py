"""The `tokens` suite: how well a few features of a token's code tell that token's labels."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch

from tempbench.dictionaries import Dictionary
from tempbench.errors import InputError, require, require_positive
from tempbench.evals.description import Column, Description, Metric
from tempbench.evals.labelled_tokens import TEST, Block, LabelledTokens
from tempbench.evals.rivals import is_per_token, rival_choices
from tempbench.evals.suite import Example, RankedFeature, Result, Suite
from tempbench.evals.token_probes import Blocks, Headline, Prober, Sparse, encoded
from tempbench.metrics.probes import roc_auc

METRICS = {
    "pr_auc": Metric("The average precision of a ridge probe on the code."),
    "auc": Metric("The ROC-AUC of a ridge probe on the code."),
}
CONTROLS = {
    "prior": "A constant guess. Its pr_auc is the label's frequency.",
    "raw": "The same probe on the token's own activation.",
    "raw_pooled": "The same probe on the mean or maximum of the last activations.",
    "raw_concat": "The same probe on the last activations side by side.",
    "pooled": "A per-token code's mean or maximum over its last tokens, as validation chooses.",
    "concat": "A per-token code's last tokens side by side, over a window that is being compared.",
    "best": "For each task, a per-token code alone, pooled or side by side, as validation chooses.",
    "shuffled": "A window's code after its positions are permuted, with the probe fitted again.",
    "untrained": "The same dictionary before its first training step.",
}
DESCRIPTION = Description(
    name="tokens",
    title="Token labels",
    about="How well a linear probe on a few features of each token's code tells a label of that "
    "token, and whether a window does better than a per-token code pooled over recent tokens.",
    metrics=METRICS,
    columns=[*(Column("pr_auc", n) for n in (5, 1, 20, None)), Column("auc", 1), Column("auc", 5)],
    controls=CONTROLS,
    note="Means over labels, on the test documents. A score with no @ uses all features.",
    recipe="demo",
    window_limits={"first_position": None},
    order=15,
)
HEADLINE = Headline("pr_auc", 5)
EXAMPLES, EXAMPLE_REACH = 3, 12


@dataclass(frozen=True, kw_only=True)
class Config:
    windows: tuple[int, ...] = ()
    """The windows that are being compared. In a store, by default those of the cache's runs."""
    first_position: int | None = None
    """The first position to score, counted from 1; by default the longest window."""
    offset: int = 0
    """Probe the code this many tokens before the label."""

    def __post_init__(self) -> None:
        require_positive(self, "first_position")
        require(all(window > 0 for window in self.windows), "windows must be above 0.")
        require(self.offset >= 0, f"offset counts tokens before the label. Write {-self.offset}.")

    @property
    def first(self) -> int:
        return self.first_position or max(self.windows, default=1)


def skip_reason(window: int, shape: object, config: Config) -> str | None:
    if window > 1 and config.windows and window not in config.windows:
        return (
            f"Its window of {window} is not among those being compared, so no rival would see the "
            "same tokens. Add it to windows, for every run that you compare."
        )
    if window > config.first:
        return (
            f"Its window of {window} is not full at position {config.first}, the first that is "
            f"scored. Raise first_position, for every run that you compare."
        )
    return None


def _features(prober: Prober, blocks: Blocks, probes: Sparse) -> None:
    """Add each task's ranked features with their own AUC, and examples of the best of them."""
    used = np.unique(probes.features)
    tested = [block for block in blocks() if block.side == TEST]
    columns = np.vstack([b.features[b.scored][:, used].toarray() for b in tested])
    for t, task in enumerate(prober.split.tasks):
        ranked, labels = list[RankedFeature](), prober.labels[:, t]
        for feature, delta in zip(probes.features[:, t], probes.deltas[:, t], strict=True):
            if delta:
                auc = roc_auc(labels, np.sign(delta) * columns[:, np.searchsorted(used, feature)])
                ranked.append(
                    RankedFeature(task, int(feature), len(ranked) + 1, float(delta), float(auc))
                )
        prober.result.ranked_features += ranked
        if ranked and (spell := prober.split.data.spell):
            best = max(ranked, key=lambda own: own.auc or 0).feature
            peaks = sorted(_peaks(tested, best, t), reverse=True)[:EXAMPLES]
            for rank, (value, on, before, after) in enumerate(peaks, 1):
                texts = spell([*before, *after])
                texts[len(before)] = f"**{texts[len(before)]}**"
                label = task if on else f"not {task}"
                prober.result.ranked_examples.append(
                    Example(task, best, rank, value, label, "".join(texts))
                )


def _peaks(
    blocks: list[Block], feature: int, task: int
) -> Iterator[tuple[float, bool, list[int], list[int]]]:
    """A feature's strongest tokens, one to a sequence, with their label and the ids around them."""
    for block in blocks:
        values = block.features[:, [feature]].toarray()[block.scored, 0]
        starts = block.starts[block.scored]
        for _ in range(EXAMPLES):
            if values[place := values.argmax()] > 0:
                row, start = block.scored[place], starts[place]
                end = min(row + 4, np.searchsorted(block.starts, start, "right"))
                before = block.token_ids[max(start, row - EXAMPLE_REACH) : row].tolist()
                yield (
                    float(values[place]),
                    bool(block.labels[place, task]),
                    before,
                    block.token_ids[row:end].tolist(),
                )
                values[starts == start] = 0


@torch.no_grad()
def evaluate(
    dictionary: Dictionary,
    data: LabelledTokens,
    config: Config = Config(),
    untrained: Dictionary | None = None,
    headline: Headline = HEADLINE,
) -> Result:
    """Probe a dictionary's codes, and those of its controls. The activations are never recomputed.

    To compare dictionaries, give all of them the same `config`, with every window in `windows`.
    """
    c = dictionary.config
    config = config if config.windows else replace(config, windows=(c.window,))
    if reason := skip_reason(c.window, None, config):
        raise InputError(reason)
    split = data.split(config.first, config.offset)
    blocks = encoded(split, dictionary)
    prober = Prober(split, blocks, headline)
    prober.prior(on_leaderboard=False)
    _features(prober, blocks, prober.probe(blocks, None)[None])
    if is_per_token(c):
        for control, choices in rival_choices(config.windows):
            prober.probe(blocks, control, choices)
        if len(split.tasks) > 1:
            prober.best_for_each_task()
    del blocks  # so that only one dictionary's codes are in memory at a time
    if c.window > 1 and c.sample_length:
        prober.probe(encoded(split, dictionary, shuffle=True), "shuffled")
    if untrained is not None:
        prober.probe(encoded(split, untrained), "untrained")
    return prober.result


def controls(
    data: LabelledTokens, layer: int = 0, config: Config = Config(), headline: Headline = HEADLINE
) -> Result:
    """The prior, and the same probes on raw activations: alone, pooled and side by side."""
    split = data.split(config.first, config.offset)
    blocks = partial(split.blocks, [layer])
    prober = Prober(split, blocks, headline)
    prober.prior(on_leaderboard=True)
    prober.probe(blocks, "raw")
    for control, choices in rival_choices(config.windows, "raw_"):
        prober.probe(blocks, control, choices)
    return prober.result


SUITE = Suite(
    description=DESCRIPTION,
    version=1,
    config=Config,
    evaluate=evaluate,
    untrained=True,
    controls=controls,
    skip_reason=skip_reason,
)
