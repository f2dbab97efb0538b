"""What the two detection suites share: probes for a behaviour, scored on unseen questions."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from torch import Tensor

from tempbench.errors import require
from tempbench.evals.encoding import sparse_rows
from tempbench.evals.suite import Resamples, Result, Score
from tempbench.metrics.bootstrap import known_mean, resampled
from tempbench.metrics.probes import Floats, fit_probes, pr_auc, roc_auc
from tempbench.metrics.splits import FOLDS, SEED, grouped_folds
from tempbench.progress import bar, log

BUDGETS = (1, 2, 4, 8, 16, 32)
MAX_ITER = 2000


class Folds:
    """Five folds over rows with a binary label, in which no group is on both sides."""

    def __init__(
        self, labels: Sequence[bool], groups: Sequence[object], name: str, positive: str
    ) -> None:
        """`name` is the dataset's, and `positive` says in messages what a true label means."""
        require(len(labels) == len(groups), f"{name} needs one group for each label.")
        flags, self.groups, self.name = np.array(labels, bool), np.array(groups), name
        questions = len(set(self.groups))
        count = f"{flags.sum():,} of the {len(flags):,} rows of {name} are {positive}"
        require(0 < flags.sum() < len(flags), f"{count}: one class only. A probe needs both.")
        require(
            questions >= FOLDS,
            f"{name} has {questions} groups, too few for {FOLDS} folds. Add questions, or choose "
            "another --group-column.",
        )
        folds = grouped_folds(flags, self.groups)
        require(
            all(len(set(flags[fold.train])) == 2 for fold in folds),
            f"{count}, but one class lies within one fold's questions, which leaves that fold's "
            "probe nothing to learn from. Add questions that have it.",
        )
        self.folds = [fold for fold in folds if len(set(flags[fold.test])) == 2]
        require(
            self.folds, f"{count}, but no fold holds both classes. Add questions that have both."
        )
        log.info("%s, in %d groups.", count, questions)
        if missing := FOLDS - len(self.folds):
            log.warning("%d of %d folds hold one class and are left out.", missing, FOLDS)

    def _decisions(self, blocks: Iterable[Tensor]) -> list[Floats]:
        """For each fold, the probes' decisions (budgets, held-out rows)."""
        features = sparse_rows(bar(self.name, None, "batches", blocks))
        return [fit_probes(features, f, BUDGETS, SEED, MAX_ITER).decisions for f in self.folds]

    def _scores(self, decisions: list[Floats], control: str | None) -> Iterator[Score]:
        for metric in (pr_auc, roc_auc):
            for i, budget in enumerate(BUDGETS):
                pairs = zip(self.folds, decisions, strict=True)
                values = [metric(fold.labels[fold.test], own[i]) for fold, own in pairs]
                yield Score(metric.__name__, np.mean(values), None, budget, control)
                for fold, value in enumerate(values, 1):
                    yield Score(metric.__name__, value, None, budget, control, f"fold {fold}")

    def _resamples(self, decisions: list[Floats], budget: int) -> Resamples:
        names = np.unique(self.groups[np.concatenate([fold.test for fold in self.folds])])
        counts, values = resampled(len(names)), []
        for (labels, _, test), own in zip(self.folds, decisions, strict=True):
            weights = counts[:, np.searchsorted(names, self.groups[test])]
            values.append(pr_auc(labels[test], own[BUDGETS.index(budget)], weights))
        return Resamples("pr_auc", budget, "questions", len(names), known_mean(values, 0))

    def score(
        self, features: Iterable[Tensor], controls: dict[str, Iterable[Tensor]], headline: int
    ) -> Result:
        """Probe a dictionary's features and its controls', given as rows or blocks of rows."""
        own = self._decisions(features)
        scores = list(self._scores(own, None))
        for control, blocks in controls.items():
            scores += self._scores(self._decisions(blocks), control)
        details = {"rows": len(self.groups), "folds": len(self.folds)}
        return Result(scores, [self._resamples(own, headline)], details=details)

    def baselines(self, activations: Iterable[Tensor]) -> Result:
        """The class prior, and the same probes on raw activations."""
        raw = self._decisions(activations)
        constant = [np.zeros_like(decisions) for decisions in raw]
        return Result([*self._scores(constant, "prior"), *self._scores(raw, "raw")])
