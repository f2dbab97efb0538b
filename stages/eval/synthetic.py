"""`eval denoising` and `eval coupling`: recovery of a synthetic cache's ground truth."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from stages.eval.suite import Run, Score, Suite, outcome
from store import Outcome
from tempbench.metrics.recovery import Moments, best_atoms, pearson, recovery_auc
from tempbench.sparse import Codes
from tempbench.sparse.pooling import overlap_mean
from tempbench.synthetic import benches

TRAINING_SHARE = 0.8


@dataclass(frozen=True)
class NoSettings:
    pass


class _Synthetic(Suite[NoSettings]):
    config_type = NoSettings
    has_controls = True
    bench: ClassVar[str]

    def skip_reason(self, run: Run) -> str | None:
        if run.cache.facts.get("bench") != self.bench:
            return f"It was not trained on a cache from `tempbench cache {self.bench}`."
        return None

    def _truth(self, run: Run) -> benches.Truth:
        return benches.read_truth(self.store.folder(run.cache))


def _mean_and_items(metric: str, values: Tensor, control: str | None) -> Iterator[Score]:
    yield Score(metric, values.mean().item(), control=control)
    for feature, value in enumerate(values.tolist()):
        yield Score(metric, value, control=control, item=str(feature))


def _probes(
    codes: Iterable[Tensor], width: int, truth: benches.Truth, control: str | None = None
) -> Iterator[Score]:
    """Ridge probes from each held-out sequence's codes (positions, width) to the truth."""
    targets, n = torch.cat([truth.firings, truth.states], 2).float(), len(truth.directions)
    train, test = Moments(width, 2 * n), Moments(width, 2 * n)
    for i, (code, target) in enumerate(zip(codes, targets, strict=True)):
        (train if i < int(TRAINING_SHARE * len(targets)) else test).add(code, target)
    for metric, values in zip(
        ("r2_local", "r2_global"), train.ridge_r2(test).split(n), strict=True
    ):
        yield from _mean_and_items(metric, values, control)


def _correlations(
    traces: Tensor, truth: benches.Truth, control: str | None = None
) -> Iterator[Score]:
    """Each feature has one trace in (sequences, positions, features); NaN marks a gap in it."""
    for metric, target in (("r_local", truth.firings), ("r_global", truth.states)):
        pairs = zip(traces.unbind(2), target.unbind(2), strict=True)
        values = [pearson(z[~z.isnan()], y[~z.isnan()]) for z, y in pairs]
        yield from _mean_and_items(metric, torch.tensor(values, dtype=torch.float64), control)


class Denoising(_Synthetic):
    version = 1
    bench = "denoising"

    def score(self, run: Run) -> Outcome:
        dictionary, truth = run.dictionary(), self._truth(run)
        slabs, matched = dictionary.slabs(), []
        cosines, matches = best_atoms(slabs.mean(1).cpu(), truth.directions)
        # A latent counts at the positions that it writes to: in Stacked, its own slot alone.
        reach = slabs.any(2).float()

        def codes() -> Iterator[Tensor]:
            for row in run.activations().rows(held_out=True):
                code = overlap_mean(dictionary.encode(row.x), reach).to_dense().cpu()
                matched.append(code[:, matches])
                yield code

        probes = list(_probes(codes(), len(slabs), truth))
        # One latent's own trace is its mean over the windows in which it reaches the position.
        always = torch.ones(len(matched[0]) - run.config.window + 1, len(matches))
        share = overlap_mean(Codes.from_dense(always), reach.cpu()[matches]).to_dense()
        correlations = _correlations(torch.stack(matched) / share, truth)
        return outcome([Score("auc", recovery_auc(cosines)), *probes, *correlations])

    def controls(self, run: Run) -> Outcome:
        truth, chains = self._truth(run), benches.Denoising(**run.cache.config).chains()
        n, d = truth.directions.shape
        scores = list(
            _probes((row.x for row in run.activations().rows(held_out=True)), d, truth, "raw")
        )
        posterior = torch.tensor(chains.posterior(truth.firings.numpy()))
        for control, traces in (("emissions", truth.firings.float()), ("bayes", posterior)):
            scores += [*_probes(traces, n, truth, control), *_correlations(traces, truth, control)]
        return outcome(scores)


class Coupling(_Synthetic):
    version = 1
    bench = "coupling"

    def _alignment(self, run: Run, atoms: Tensor, control: str | None = None) -> Outcome:
        truth = self._truth(run)
        return outcome(
            Score(metric, recovery_auc(best_atoms(atoms, directions)[0]), control=control)
            for metric, directions in (("gauc", truth.footprints), ("eauc", truth.directions))
        )

    def score(self, run: Run) -> Outcome:
        return self._alignment(run, run.dictionary().slabs().mean(1).cpu())

    def controls(self, run: Run) -> Outcome:
        means = [row.x.mean(0) for row in run.activations().rows(held_out=False)]
        return self._alignment(run, torch.stack(means).mean(0, keepdim=True), "mean")
