"""Ridge probes to the hidden states for the Denoising suite's comparisons, and its rivals.

The suite is not causal. A window of w tokens reaches w − 1 tokens to each side of a position,
so its rivals do too. All features have the shape (sequences, positions, width).
"""

from collections.abc import Callable, Collection, Iterator
from functools import partial
from math import ceil

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tempbench.evals.rivals import widths
from tempbench.evals.suite import Result, Score
from tempbench.metrics.bootstrap import known_mean, resampled
from tempbench.metrics.recovery import Moments
from tempbench.metrics.verdict import Comparison
from tempbench.synthetic.benches import Truth

TRAINING_SHARE = 0.8
FITTING_SHARE = 0.75
"""Of the training sequences. The others are the validation split."""
BATCH_POSITIONS = 2048
SCREENING_WIDTH = 96
"""A wider code's pooling is chosen on the latents that best follow a hidden state."""
WIDEST_CONCAT = 1024
"""Beyond this many features, `concat` keeps only the latents that best follow a hidden state."""

View = Callable[[Tensor], Tensor]


def mean_and_items(metric: str, values: Tensor, control: str | None) -> Iterator[Score]:
    """The mean of values (features,), and each of them as an item."""
    yield Score(metric, values.nanmean().item(), control=control)
    for feature, value in enumerate(values.tolist()):
        yield Score(metric, value, control=control, item=str(feature))


def in_batches(sequences: Tensor) -> tuple[Tensor, ...]:
    return torch.split(sequences, max(1, BATCH_POSITIONS // sequences.shape[1]))


def unchanged(features: Tensor) -> Tensor:
    return features


def mean_over(window: int, features: Tensor) -> Tensor:
    """Each position's mean, over the windows that cover it, of those windows' means."""

    def covering(means: Tensor) -> Tensor:
        padded = functional.pad(means, (0, 0, window - 1, window - 1))
        return padded.unfold(1, window, 1).sum(3)

    means = features.unfold(1, window, 1).mean(3)
    return covering(means) / covering(torch.ones(1, means.shape[1], 1))


def _padded(window: int, features: Tensor) -> Tensor:
    """Each sequence with its first and last position repeated window − 1 times."""
    length = features.shape[1]
    return features[:, torch.arange(1 - window, length + window - 1).clamp(0, length - 1)]


def maximum_over(window: int, features: Tensor) -> Tensor:
    """Each position's maximum over the 2·window − 1 tokens around it."""
    return _padded(window, features).unfold(1, 2 * window - 1, 1).amax(3)


def side_by_side(window: int, features: Tensor) -> Tensor:
    """The 2·window − 1 tokens around each position, the nearest first."""
    padded, length = _padded(window, features), features.shape[1]
    starts = sorted(range(2 * window - 1), key=lambda start: abs(start - window + 1))
    return torch.cat([padded[:, start : start + length] for start in starts], 2)


class Prober:
    """Scores any features of one cache's held-out sequences, all on the same split and draws."""

    def __init__(self, truth: Truth) -> None:
        self.result = Result([])
        self._targets = torch.cat([truth.firings, truth.states], 2).float()
        self._states = slice(len(truth.directions), None)
        trained = int(TRAINING_SHARE * len(self._targets))
        fitted = ceil(FITTING_SHARE * trained)
        self._fit, self._validation = slice(fitted), slice(fitted, trained)
        self._test = slice(trained, None)
        self._counts = resampled(len(self._targets) - trained).astype(float)

    def _moments(self, features: Tensor, view: View) -> tuple[Moments, Moments]:
        """The sums of the sequences that are fitted, and of those that validate."""
        width, count = view(features[:1]).shape[2], self._targets.shape[2]
        both = Moments(width, count), Moments(width, count)
        for moments, part in zip(both, (self._fit, self._validation), strict=True):
            pairs = zip(in_batches(features[part]), in_batches(self._targets[part]), strict=True)
            for x, y in pairs:
                moments.add(view(x).flatten(0, 1), y.flatten(0, 1))
        return both

    def _validate(self, fit: Moments, validation: Moments) -> float:
        return fit.ridge_r2(validation)[self._states].nanmean().item()

    def _r2(self, errors: Tensor, counts: Tensor) -> Tensor:
        """R² (draws, targets) from squared errors (sequences, targets) and their counts."""
        y = self._targets[self._test].double()
        rows = len(y) * y.shape[1]
        spread = counts @ y.square().sum(1) - (counts @ y.sum(1)).square() / rows
        return torch.where(spread > 1e-9, 1 - counts @ errors / spread, torch.nan)

    def _record(
        self,
        control: str | None,
        choice: str | None,
        features: Tensor,
        view: View,
        sums: tuple[Moments, Moments],
    ) -> None:
        """Fit again on all the training sequences, and score the test sequences."""
        validation = self._validate(*sums)
        sums[0].products += sums[1].products
        intercept, weights = sums[0].ridge()
        batches = in_batches(features[self._test])
        predicted = torch.cat([view(x).double() @ weights + intercept for x in batches])
        errors = (predicted - self._targets[self._test]).square().sum(1)
        r2 = self._r2(errors, errors.new_ones(len(errors)))
        if control:
            self.result.scores += mean_and_items("r2_local", r2[: self._states.start], control)
            self.result.scores += mean_and_items("r2_global", r2[self._states], control)
        draws = known_mean(self._r2(errors, torch.from_numpy(self._counts))[:, self._states], 1)
        found = self._comparison(control, r2[self._states].nanmean().item())
        self.result.comparisons.append(
            found._replace(validation=validation, draws=draws, choice=choice)
        )

    def _comparison(self, control: str | None, value: float) -> Comparison:
        count, units = self._counts.shape
        draws = np.full(count, value)
        return Comparison(None, control, "r2_global", None, value, None, "sequences", units, draws)

    def prior(self) -> None:
        """Add the comparison of a constant guess, whose R² is 0."""
        self.result.comparisons.append(self._comparison("prior", 0.0))

    def probe(self, control: str | None, features: Tensor) -> None:
        """Add the comparison of some features as they are and, for a control, its scores."""
        self._record(control, None, features, unchanged, self._moments(features, unchanged))

    def pooled(self, control: str, features: Tensor, windows: Collection[int]) -> View:
        """Add the pooling that does best on the validation split, and return it."""
        lengths = sorted({min(width, features.shape[1]) for width in widths(windows)})
        views: dict[str, View] = {f"mean over {w}": partial(mean_over, w) for w in lengths}
        views |= {f"maximum over {w}": partial(maximum_over, w) for w in lengths}
        few = self._most_correlated(features, SCREENING_WIDTH)
        choice = max(views, key=lambda name: self._validate(*self._moments(few, views[name])))
        self._record(
            control, choice, features, views[choice], self._moments(features, views[choice])
        )
        return views[choice]

    def _most_correlated(self, features: Tensor, count: int) -> Tensor:
        """At most `count` of the features: each hidden state's best, then its second, and so on."""
        if features.shape[2] <= count:
            return features
        x = features[self._fit].flatten(0, 1)
        y = self._targets[self._fit][..., self._states].flatten(0, 1)
        x, y = (functional.normalize(own - own.mean(0), dim=0) for own in (x, y))
        ranks = (x.T @ y).abs().argsort(0, descending=True).argsort(0)
        return features[..., ranks.amin(1).topk(count, largest=False).indices]

    def concat(self, control: str, features: Tensor, windows: Collection[int]) -> None:
        """Add the best of the compared windows' tokens side by side, if there is such a window."""
        if (longest := max(windows, default=1)) == 1:
            return
        features = self._most_correlated(features, max(1, WIDEST_CONCAT // (2 * longest - 1)))
        fit, validation = self._moments(features, partial(side_by_side, longest))

        def sums(window: int) -> tuple[Moments, Moments]:
            """A shorter window's features are the first of the longest one's."""
            width = (2 * window - 1) * features.shape[2]
            return fit.first(width), validation.first(width)

        best = max(sorted(set(windows) - {1}), key=lambda window: self._validate(*sums(window)))
        choice = f"the nearest {2 * best - 1}"
        self._record(control, choice, features, partial(side_by_side, best), sums(best))
