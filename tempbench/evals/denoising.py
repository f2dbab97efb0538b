"""The `denoising` suite: recovery of hidden states from their noisy firings (section 4)."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from tempbench.activations.memory import Activations
from tempbench.dictionaries import Dictionary
from tempbench.evals.description import Column, Description, Metric
from tempbench.evals.suite import Corpus, NoSettings, Result, Score, Suite, as_corpus, on_bench
from tempbench.metrics.recovery import Moments, best_atoms, pearson, recovery_auc
from tempbench.sparse import Codes
from tempbench.sparse.pooling import overlap_mean
from tempbench.synthetic.benches import Truth

DESCRIPTION = Description(
    name="denoising",
    title="Denoising",
    about="On synthetic data, whether a code recovers hidden states from their noisy firings.",
    metrics={
        "r2_global": Metric("Held-out R² of a ridge probe from the code to the hidden states."),
        "r2_local": Metric("Held-out R² of a ridge probe from the code to the firings."),
        "r_global": Metric("Correlation of each feature's best latent with its hidden state."),
        "r_local": Metric("Correlation of each feature's best latent with its firings."),
        "auc": Metric("How closely atoms match the feature directions; a perfect match is 0.990."),
    },
    columns=[Column(metric) for metric in ("r2_global", "r2_local", "r_global", "r_local", "auc")],
    controls={
        "raw": "The activations themselves, in place of a code.",
        "emissions": "The true firings, which are the most that one token alone can tell.",
        "bayes": "The posterior of the hidden states, a ceiling for the global metrics only.",
    },
    note="`emissions` is the most that one token can tell, and `bayes` the ceiling for the "
    "global metrics. Averaging a per-token code over a window also passes `emissions`.",
    recipe="synthetic",
    synthetic=True,
    order=20,
)
TRAINING_SHARE = 0.8


def _mean_and_items(metric: str, values: Tensor, control: str | None) -> Iterator[Score]:
    yield Score(metric, values.nanmean().item(), control=control)
    for feature, value in enumerate(values.tolist()):
        yield Score(metric, value, control=control, item=str(feature))


def _probes(
    codes: Iterable[Tensor], width: int, truth: Truth, control: str | None = None
) -> Iterator[Score]:
    """Ridge probes from each held-out sequence's codes (positions, width) to the truth."""
    targets, n = torch.cat([truth.firings, truth.states], 2).float(), len(truth.directions)
    train, test = Moments(width, targets.shape[2]), Moments(width, targets.shape[2])
    for i, (code, target) in enumerate(zip(codes, targets, strict=True)):
        (train if i < int(TRAINING_SHARE * len(targets)) else test).add(code, target)
    r2 = train.ridge_r2(test)
    yield from _mean_and_items("r2_local", r2[:n], control)
    yield from _mean_and_items("r2_global", r2[n:], control)


def _correlations(traces: Tensor, truth: Truth, control: str | None = None) -> Iterator[Score]:
    """Each feature has one trace in (sequences, positions, features); NaN marks a gap in it."""
    targets = {"r_local": truth.firings}
    if _one_chain_each(truth):
        targets["r_global"] = truth.states
    for metric, target in targets.items():
        pairs = zip(traces.unbind(2), target.unbind(2), strict=True)
        values = [pearson(z[~z.isnan()], y[~z.isnan()]) for z, y in pairs]
        yield from _mean_and_items(metric, torch.tensor(values, dtype=torch.float64), control)


def _one_chain_each(truth: Truth) -> bool:
    """Whether hidden state i drives feature i alone, so that the two can be compared."""
    return truth.footprints.shape == truth.directions.shape and torch.allclose(
        truth.footprints, truth.directions
    )


@torch.no_grad()
def evaluate(
    dictionary: Dictionary,
    data: Corpus | Activations,
    config: NoSettings = NoSettings(),
    untrained: Dictionary | None = None,
) -> Result:
    """Score the held-out sequences of a synthetic cache, or a `Corpus` of tensors with `truth`."""
    corpus, slabs = as_corpus(data), dictionary.slabs()
    truth, matched = corpus.read_truth(), []
    cosines, matches = best_atoms(slabs.mean(1).cpu(), truth.directions)
    # A latent counts at the positions that it writes to: in Stacked, its own slot alone.
    reach = slabs.any(2).float()

    def codes() -> Iterator[Tensor]:
        for row in corpus.open(dictionary.config.layers).rows(held_out=True):
            code = overlap_mean(dictionary.encode(row.x), reach).to_dense().cpu()
            matched.append(code[:, matches])
            yield code

    probes = list(_probes(codes(), len(slabs), truth))
    # One latent's own trace is its mean over the windows in which it reaches the position.
    always = torch.ones(len(matched[0]) - dictionary.config.window + 1, len(matches))
    share = overlap_mean(Codes.from_dense(always), reach.cpu()[matches]).to_dense()
    correlations = _correlations(torch.stack(matched) / share, truth)
    return Result([Score("auc", recovery_auc(cosines)), *probes, *correlations])


def controls(
    data: Corpus | Activations, layer: int = 0, config: NoSettings = NoSettings()
) -> Result:
    """The same probes on the activations, on the true firings and on the Bayes posterior."""
    corpus = as_corpus(data)
    truth = corpus.read_truth(posterior=True)
    (n, d), firings = truth.directions.shape, truth.firings.float()
    raw = (row.x for row in corpus.open([layer]).rows(held_out=True))
    scores = [*_probes(raw, d, truth, "raw"), *_probes(firings, n, truth, "emissions")]
    scores += _correlations(firings, truth, "emissions")
    if (posterior := truth.posterior) is not None:
        scores += _probes(posterior, posterior.shape[2], truth, "bayes")
        if _one_chain_each(truth):
            scores += _correlations(posterior, truth, "bayes")
    return Result(scores)


SUITE = Suite(
    description=DESCRIPTION,
    version=1,
    config=NoSettings,
    evaluate=evaluate,
    controls=controls,
    needs="decoder",
    skip_reason=on_bench("denoising"),
)
