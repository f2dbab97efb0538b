"""`eval denoising` and `eval coupling`: recovery of a synthetic cache's ground truth."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from stages.eval.suite import Run, Score, Suite, outcome
from store import Outcome
from tempbench.metrics.recovery import Moments, best_atoms, recovery_auc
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

    def objection(self, run: Run) -> str | None:
        if run.cache.facts.get("bench") != self.bench:
            return f"It was not trained on a cache from `tempbench cache {self.bench}`."
        return None

    def _truth(self, run: Run) -> benches.Truth:
        return benches.read_truth(self.store.folder(run.cache))


def _mean_and_items(metric: str, values: Tensor, control: str | None) -> Iterator[Score]:
    yield Score(metric, values.mean().item(), control=control)
    for feature, value in enumerate(values.tolist()):
        yield Score(metric, value, control=control, item=str(feature))


def _probe(
    codes: Iterable[Tensor],
    width: int,
    truth: benches.Truth,
    matches: Tensor | None,
    control: str | None = None,
) -> Iterator[Score]:
    """Score each held-out sequence's codes (positions, width) against the truth.

    `matches` gives each feature's own latent, for the single-latent correlations.
    """
    targets, n = torch.cat([truth.firings, truth.states], 2).float(), len(truth.directions)
    train, test = Moments(width, 2 * n), Moments(width, 2 * n)
    for i, (code, target) in enumerate(zip(codes, targets, strict=True)):
        (train if i < int(TRAINING_SHARE * len(targets)) else test).add(code, target)
    scores = dict(zip(("r2_local", "r2_global"), train.ridge_r2(test).split(n), strict=True))
    if matches is not None:
        train.products += test.products  # correlations use every token
        own = train.correlations()[matches.repeat(2), torch.arange(2 * n)]
        scores |= zip(("r_local", "r_global"), own.split(n), strict=True)
    for metric, values in scores.items():
        yield from _mean_and_items(metric, values, control)


class Denoising(_Synthetic):
    version = 1
    bench = "denoising"

    def score(self, run: Run) -> Outcome:
        dictionary, truth = run.dictionary(), self._truth(run)
        slabs = dictionary.slabs()
        cosines, matches = best_atoms(slabs.mean(1).cpu(), truth.directions)
        # A latent counts at the positions that it writes to: in Stacked, its own slot alone.
        reach = slabs.any(2).float()
        codes = (
            overlap_mean(dictionary.encode(row.x), reach).to_dense().cpu()
            for row in run.activations().rows(held_out=True)
        )
        probes = _probe(codes, len(slabs), truth, matches)
        return outcome([Score("auc", recovery_auc(cosines)), *probes])

    def controls(self, run: Run) -> Outcome:
        truth, chains = self._truth(run), benches.Denoising(**run.cache.config).chains()
        n, d = truth.directions.shape
        raw = (row.x for row in run.activations().rows(held_out=True))
        posterior = torch.tensor(chains.posterior(truth.firings.numpy()))
        return outcome(
            [
                *_probe(raw, d, truth, None, "raw"),
                *_probe(truth.firings.float(), n, truth, torch.arange(n), "emissions"),
                *_probe(posterior, n, truth, torch.arange(n), "bayes"),
            ]
        )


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
