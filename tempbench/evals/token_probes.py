"""Ridge probes from each token's features to its labels, for a dictionary and for its rivals.

Probes are fitted on the training documents, a rival's width is chosen on the validation
documents, and only then are the test documents read.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import sparse

from tempbench.dictionaries import Dictionary
from tempbench.evals.encoding import shuffled
from tempbench.evals.labelled_tokens import TEST, TRAIN, VALIDATION, Block, Split
from tempbench.evals.rivals import History
from tempbench.evals.suite import Result, Score
from tempbench.metrics.bootstrap import resampled
from tempbench.metrics.probes import Floats, pr_auc, resampled_score, roc_auc
from tempbench.metrics.ridge import Sums, solve_iteratively
from tempbench.metrics.verdict import BEST, Comparison, mean_over_tasks
from tempbench.progress import bar
from tempbench.sparse.pooling import trailing

METRICS = {"auc": roc_auc, "pr_auc": pr_auc}
BUDGETS = (1, 2, 5, 20, None)
"""How many features a probe may use. None is all of them."""
KEPT_ENTRIES = 160_000_000
"""Codes are kept in memory up to this many entries, of 8 bytes each, and else computed anew."""
EXACT_WIDTH, EXACT_DENSE_WIDTH = 512, 4096
"""Up to these widths, a probe on all features is solved exactly."""
ITERATED_ENTRIES = 1 << 25
"""A wider one is fitted on evenly spaced training rows that hold at most this many entries.

A pooled code has more entries in a row, so it gets fewer rows.
"""
SHUFFLED_WINDOWS = 512

Blocks = Callable[[], Iterator[Block]]
Choice = str | None


class Headline(NamedTuple):
    metric: str
    budget: int | None


def _encode(dictionary: Dictionary, block: Block, generator: torch.Generator | None) -> Any:
    """A CSR array (tokens, latents) of the code of the window that ends at each token.

    Windows that span two sequences end at positions that are never scored.
    """
    c, x = dictionary.config, torch.from_numpy(block.features)
    if generator:
        windows = x.unfold(0, c.window, 1).transpose(1, 2).split(SHUFFLED_WINDOWS)
        parts = [dictionary.encode(shuffled(own, generator))[:, 0] for own in windows]
        parts[0] = trailing(parts[0], c.window)
    else:
        cuts = [] if c.sample_length else np.unique(block.starts)[1:].tolist()
        parts = [trailing(dictionary.encode(own), c.window) for own in x.tensor_split(cuts)]
    arrays = []
    for codes in (part.to("cpu") for part in parts):
        places = codes.rows.int().numpy(), codes.indices.int().numpy()
        arrays.append(sparse.csr_array((codes.values.float().numpy(), places), codes.shape))
    return sparse.vstack(arrays, "csr")


def encoded(split: Split, dictionary: Dictionary, shuffle: bool = False) -> Blocks:
    """A function that gives the blocks with their codes. It encodes them once, if they fit."""

    def compute() -> Iterator[Block]:
        generator = torch.Generator().manual_seed(0) if shuffle else None
        for block in bar(split.data.name, None, "blocks", split.blocks(dictionary.config.layers)):
            yield block._replace(features=_encode(dictionary, block, generator))

    kept, entries = [], 0
    for block in compute():
        kept.append(block)
        if (entries := entries + block.features.nnz) > KEPT_ENTRIES:
            return compute
    return lambda: iter(kept)


def _views(
    blocks: Blocks, side: int, choices: Sequence[Choice]
) -> Iterator[tuple[Choice, Any, Block]]:
    """For each block of a side and each choice, the features of the block's scored rows."""
    for block in blocks() if choices else ():
        if block.side == side:
            history = History(block.features, block.starts)
            for choice in choices:
                yield choice, history.view(choice)[block.scored], block


class Sparse(NamedTuple):
    """The probes of one choice on a few features."""

    features: NDArray[np.int64]
    """(rank, tasks): for each label, the most correlated first."""
    deltas: Floats
    weights: dict[int | None, Floats]
    """(width, tasks) for each budget."""


def fit_few(blocks: Blocks, choices: Sequence[Choice]) -> dict[Choice, Sparse]:
    """One pass ranks each choice's features, and a second fits probes on the best of them."""
    budgets = [budget for budget in BUDGETS if budget]
    every = {choice: Sums(products=False) for choice in choices}
    for choice, x, block in _views(blocks, TRAIN, choices):
        every[choice].add(x, block.labels)
    ranked = {choice: sums.ranking(max(budgets)) for choice, sums in every.items()}
    used = {choice: np.unique(features) for choice, features in ranked.items()}
    best = {choice: Sums(products=True) for choice in choices}
    for choice, x, block in _views(blocks, TRAIN, choices):
        best[choice].add(x[:, used[choice]], block.labels)
    fitted = {}
    for choice, features in ranked.items():
        deltas = every[choice].deltas()
        weights: dict[int | None, Floats] = {budget: np.zeros_like(deltas) for budget in budgets}
        for budget in budgets:
            for task, own in enumerate(features[:budget].T):
                places = np.searchsorted(used[choice], own)
                weights[budget][own, task] = best[choice].solve(places)[:, task]
        fitted[choice] = Sparse(features, np.take_along_axis(deltas, features, 0), weights)
    return fitted


def _fit_all(blocks: Blocks, choices: Sequence[Choice], rows: int) -> dict[Choice, Floats]:
    """Each choice's weights (width, tasks) on all its features. There are `rows` to fit on."""
    first = next(block for block in blocks() if block.side == TRAIN)
    exact: dict[Choice, Sums] = {}
    weights = {}
    for choice, x, _ in _views(lambda: iter([first]), TRAIN, choices):
        if x.shape[1] <= (EXACT_WIDTH if sparse.issparse(x) else EXACT_DENSE_WIDTH):
            exact[choice] = Sums(products=True)
            continue
        stride = max(1, int(np.ceil(x.size / x.shape[0] * rows / ITERATED_ENTRIES)))
        views = _views(blocks, TRAIN, [choice])
        xs, ys = zip(*((x[::stride].copy(), b.labels[::stride]) for _, x, b in views), strict=True)
        joined = sparse.vstack(xs, "csr") if sparse.issparse(x) else np.vstack(xs)
        weights[choice] = solve_iteratively(joined, np.vstack(ys))
    for choice, x, block in _views(blocks, TRAIN, list(exact)):
        exact[choice].add(x, block.labels)
    return weights | {choice: sums.solve() for choice, sums in exact.items()}


def _predict(blocks: Blocks, side: int, weights: dict[Choice, Floats]) -> dict[Choice, Floats]:
    """Each choice's features on a side, times its weights (width, n): (rows, n)."""
    parts: dict[Choice, list[Any]] = {choice: [] for choice in weights}
    single = {choice: own.astype(np.float32) for choice, own in weights.items()}
    for choice, x, _ in _views(blocks, side, list(weights)):
        parts[choice].append(x @ single[choice])
    return {choice: np.vstack(own) for choice, own in parts.items()}


class Prober:
    """Scores any features of one split's tokens, all on the same positions and draws."""

    def __init__(self, split: Split, blocks: Blocks, headline: Headline) -> None:
        self.split, self.headline, self.result = split, headline, Result([])
        rows = [(block.side, block.labels, block.groups) for block in blocks()]
        self._validation = np.vstack([labels for side, labels, _ in rows if side == VALIDATION])
        self.labels = np.vstack([labels for side, labels, _ in rows if side == TEST])
        self._groups = np.concatenate([groups for side, _, groups in rows if side == TEST])
        self._counts = resampled(split.units)
        self.result.details = {"tokens": sum(len(groups) for *_, groups in rows)}

    def probe(
        self, blocks: Blocks, control: str | None, choices: Sequence[Choice] = (None,)
    ) -> dict[Choice, Sparse]:
        """Add a control's scores to the result. Each task takes its best choice on validation."""
        metric, budget = METRICS[self.headline.metric], self.headline.budget
        rows, tasks = self.split.training_rows, range(len(self.split.tasks))
        few = fit_few(blocks, choices) if budget else {}
        full = {} if budget else _fit_all(blocks, choices, rows)
        candidates = full or {choice: probes.weights[budget] for choice, probes in few.items()}
        tried = _predict(blocks, VALIDATION, candidates)
        table = np.array(
            [[metric(self._validation[:, t], tried[c][:, t]) for t in tasks] for c in choices]
        )
        chosen = [choices[place] for place in table.argmax(0)]
        winners = list(dict.fromkeys(chosen))
        few = few or fit_few(blocks, winners)
        full = full or _fit_all(blocks, winners, rows)
        weights = {c: np.hstack([*few[c].weights.values(), full[c]]) for c in winners}
        tested = _predict(blocks, TEST, weights)
        decisions = [tested[choice][:, task :: len(tasks)] for task, choice in enumerate(chosen)]
        self._record(control, decisions, table.max(0).tolist(), chosen)
        return few

    def prior(self, on_leaderboard: bool) -> None:
        """Add the scores of a constant guess, which every verdict needs."""
        count, before = len(self.split.tasks), len(self.result.scores)
        constant = np.zeros((len(self.labels), len(BUDGETS)))
        self._record("prior", [constant] * count, [None] * count, [None] * count)
        if not on_leaderboard:
            del self.result.scores[before:]

    def best_for_each_task(self) -> None:
        """Add the mean over tasks of a per-token code whose rival each task chooses on validation.

        Without it, a window could win the mean while losing every task to a different rival.
        """
        found = [
            own for own in self.result.comparisons if own.control in (None, "pooled", "concat")
        ]
        chosen = [
            max((own for own in found if own.task == task), key=lambda own: own.validation or 0)
            for task in self.split.tasks
        ]
        best = mean_over_tasks(chosen)._replace(control=BEST, choice="chosen for each task")
        self.result.comparisons.append(best)
        self.result.scores.append(Score(best.metric, best.value, None, best.budget, BEST))

    def _record(
        self,
        control: str | None,
        decisions: Sequence[Floats],
        validations: Sequence[float | None],
        choices: Sequence[Choice],
    ) -> None:
        """`decisions` holds, for each task, the probes' outputs (test rows, budgets)."""
        tasks, (headline, at) = self.split.tasks, self.headline
        for name, metric in METRICS.items():
            for column, budget in enumerate(BUDGETS):
                values = [
                    metric(y, d[:, column]) for y, d in zip(self.labels.T, decisions, strict=True)
                ]
                for task, value in (*zip(tasks, values, strict=True), (None, np.mean(values))):
                    self.result.scores.append(Score(name, value, task, budget, control))
        found = []
        for t, task in enumerate(tasks):
            y, scores = self.labels[:, t], decisions[t][:, BUDGETS.index(at)]
            draws = resampled_score(METRICS[headline], y, scores, self._groups, self._counts)
            value, units = float(METRICS[headline](y, scores)), self.split.units
            found.append(
                Comparison(
                    task,
                    control,
                    headline,
                    at,
                    value,
                    validations[t],
                    self.split.data.unit,
                    units,
                    draws,
                    choices[t],
                )
            )
        self.result.comparisons += [*found, mean_over_tasks(found)]
