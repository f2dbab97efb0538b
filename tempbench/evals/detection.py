"""What the two detection suites share: probes for a behaviour, scored on unseen questions."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from tempbench.dictionaries import Dictionary
from tempbench.errors import require
from tempbench.evals.encoding import sparse_rows
from tempbench.evals.rivals import is_per_token
from tempbench.evals.suite import Resamples, Result, Score
from tempbench.evals.validation import Candidates, screen, validation_task
from tempbench.metrics.bootstrap import known_mean, resampled
from tempbench.metrics.probes import Floats, Task, fit_probes, pr_auc, roc_auc
from tempbench.metrics.splits import FOLDS, SEED, grouped_folds
from tempbench.metrics.verdict import Comparison
from tempbench.progress import bar, log

BUDGETS = (1, 2, 4, 8, 16, 32)
MAX_ITER = 2000


def compared_sides(
    dictionary: Dictionary,
    untrained: Dictionary | None,
    features: Callable[[Dictionary, str | None], Iterable[Tensor]],
    rivals: Callable[[], Mapping[str, Candidates]],
) -> dict[str | None, Candidates]:
    """The features of a dictionary, under None, and of each control that its verdict needs.

    `features(dictionary, control)` gives rows or blocks of rows. `rivals` is called only for a
    per-token dictionary.
    """
    c = dictionary.config
    sides: dict[str | None, Candidates] = {None: {None: sparse_rows(features(dictionary, None))}}
    if is_per_token(c):
        sides.update(rivals().items())
    if c.window > 1:
        sides["shuffled"] = {None: sparse_rows(features(dictionary, "shuffled"))}
    if untrained is not None:
        sides["untrained"] = {None: sparse_rows(features(untrained, None))}
    return sides


class Folds:
    """Five folds over rows with a binary label, in which no group is on both sides."""

    def __init__(
        self,
        labels: Sequence[bool],
        groups: Sequence[object],
        name: str,
        positive: str,
        copies: Sequence[int] | None = None,
    ) -> None:
        """`name` is the dataset's, and `positive` says in messages what a true label means.

        Rows that share a number in `copies` stay together even where a group has to be divided.
        """
        require(len(labels) == len(groups), f"{name} needs one group for each label.")
        flags, self.groups, self.name = np.array(labels, bool), np.array(groups), name
        self._copies = copies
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

    @cached_property
    def _draws(self) -> tuple[NDArray[Any], NDArray[np.int16]]:
        """The questions that are tested, and how often each draw takes each of them."""
        names = np.unique(self.groups[np.concatenate([fold.test for fold in self.folds])])
        return names, resampled(len(names))

    def _resamples(self, decisions: list[Floats], budget: int) -> Resamples:
        """`decisions` holds, for each fold, those of the budget's probe (held-out rows,)."""
        (names, counts), values = self._draws, []
        for (labels, _, test), own in zip(self.folds, decisions, strict=True):
            weights = counts[:, np.searchsorted(names, self.groups[test])]
            values.append(pr_auc(labels[test], own, weights))
        return Resamples("pr_auc", budget, "questions", len(names), known_mean(values, 0))

    def score(
        self, features: Iterable[Tensor], controls: Mapping[str, Iterable[Tensor]], headline: int
    ) -> Result:
        """Probe a dictionary's features and its controls', given as rows or blocks of rows."""
        own = self._decisions(features)
        scores = list(self._scores(own, None))
        for control, blocks in controls.items():
            scores += self._scores(self._decisions(blocks), control)
        details = {"rows": len(self.groups), "folds": len(self.folds)}
        resamples = self._resamples([each[BUDGETS.index(headline)] for each in own], headline)
        return Result(scores, [resamples], details=details)

    def _comparison(self, control: str | None, decisions: list[Floats], budget: int) -> Comparison:
        pairs = zip(self.folds, decisions, strict=True)
        value = float(np.mean([pr_auc(fold.labels[fold.test], own) for fold, own in pairs]))
        *_, unit, units, draws = self._resamples(decisions, budget)
        return Comparison(None, control, "pr_auc", budget, value, None, unit, units, draws)

    @cached_property
    def _validations(self) -> list[Task]:
        return [validation_task(fold, self.groups, self._copies) for fold in self.folds]

    def compare(
        self, sides: Mapping[str | None, Candidates], scored: Collection[str | None], headline: int
    ) -> Result:
        """Give the comparisons of the prior and of each side, and the scores of the new sides.

        `scored` names those that `score` has given. Each fold chooses among a side's candidates
        on its own training questions.
        """
        constant = [np.zeros(len(fold.test)) for fold in self.folds]
        result = Result([], comparisons=[self._comparison("prior", constant, headline)])
        for control, candidates in bar("probes", len(sides), "controls", sides.items()):
            budgets = (headline,) if control in scored else BUDGETS
            choices, validations, decisions = [], [], []
            for fold, inner in zip(self.folds, self._validations, strict=True):
                choices.append(screen(candidates, inner, headline, pr_auc))
                features = candidates[choices[-1]]
                [tried] = fit_probes(features, inner, [headline], SEED, MAX_ITER).decisions
                validations.append(pr_auc(inner.labels[inner.test], tried))
                decisions.append(fit_probes(features, fold, budgets, SEED, MAX_ITER).decisions)
            if control not in scored:
                result.scores += self._scores(decisions, control)
            [(choice, count)] = Counter(choices).most_common(1)
            if count < len(choices):
                choice = f"{choice}, in {count} of {len(choices)} folds"
            at_headline = [own[budgets.index(headline)] for own in decisions]
            found = self._comparison(control, at_headline, headline)
            validation = float(np.mean(validations))
            result.comparisons.append(found._replace(validation=validation, choice=choice))
        return result

    def baselines(self, activations: Iterable[Tensor]) -> Result:
        """The class prior, and the same probes on raw activations."""
        raw = self._decisions(activations)
        constant = [np.zeros_like(decisions) for decisions in raw]
        return Result([*self._scores(constant, "prior"), *self._scores(raw, "raw")])
