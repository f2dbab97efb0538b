"""The `denoising` suite: recovery of hidden states from their noisy firings (section 4)."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from tempbench.activations.memory import Activations
from tempbench.dictionaries import Dictionary
from tempbench.evals.denoising_probes import TRAINING_SHARE, Prober, in_batches, mean_and_items
from tempbench.evals.description import Column, Description, Metric
from tempbench.evals.encoding import shuffled
from tempbench.evals.rivals import is_per_token
from tempbench.evals.suite import Corpus, NoSettings, Result, Score, Suite, as_corpus, on_bench
from tempbench.metrics.recovery import Moments, best_atoms, pearson, recovery_auc
from tempbench.metrics.splits import SEED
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
        "pooled": "A per-token code averaged as overlapping windows of w tokens would be, or its "
        "maximum over the same 2w − 1 tokens. A validation split chooses which, and w.",
        "concat": "A per-token code's 2w − 1 nearest tokens side by side, for a compared window w.",
        "raw_pooled": "The activations themselves, pooled in the same way.",
        "raw_concat": "The activations themselves, side by side in the same way.",
        "shuffled": "The code of each window with its positions reordered, probed afresh.",
        "untrained": "The same dictionary before its first training step.",
    },
    note="`emissions` is the most that one token can tell, and `bayes` the ceiling for the "
    "global metrics. `pooled` only averages a per-token code, so it is the score for a window "
    "to beat.",
    recipe="synthetic",
    synthetic=True,
    order=20,
)


def _probes(
    codes: Iterable[Tensor], width: int, truth: Truth, control: str | None = None
) -> Iterator[Score]:
    """Ridge probes from each held-out sequence's codes (positions, width) to the truth."""
    targets, n = torch.cat([truth.firings, truth.states], 2).float(), len(truth.directions)
    train, test = Moments(width, targets.shape[2]), Moments(width, targets.shape[2])
    for i, (code, target) in enumerate(zip(codes, targets, strict=True)):
        (train if i < int(TRAINING_SHARE * len(targets)) else test).add(code, target)
    r2 = train.ridge_r2(test)
    yield from mean_and_items("r2_local", r2[:n], control)
    yield from mean_and_items("r2_global", r2[n:], control)


def _correlations(traces: Tensor, truth: Truth, control: str | None = None) -> Iterator[Score]:
    """Each feature has one trace in (sequences, positions, features); NaN marks a gap in it."""
    targets = {"r_local": truth.firings}
    if _one_chain_each(truth):
        targets["r_global"] = truth.states
    for metric, target in targets.items():
        pairs = zip(traces.unbind(2), target.unbind(2), strict=True)
        values = [pearson(z[~z.isnan()], y[~z.isnan()]) for z, y in pairs]
        yield from mean_and_items(metric, torch.tensor(values, dtype=torch.float64), control)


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


def _held_out(corpus: Corpus, layers: Sequence[int]) -> Tensor:
    return torch.stack([row.x for row in corpus.open(layers).rows(held_out=True)])


def _codes(dictionary: Dictionary, x: Tensor, shuffle: bool = False) -> Tensor:
    """The codes (sequences, positions, latents) that `evaluate` probes."""
    reach, parts = dictionary.slabs().any(2).float(), []
    generator = torch.Generator().manual_seed(SEED)
    for batch in in_batches(x):
        if shuffle:
            windows = batch.unfold(1, dictionary.config.window, 1).transpose(2, 3)
            codes = dictionary.encode(shuffled(windows.flatten(0, 1), generator))
            codes = replace(codes, shape=(*windows.shape[:2], codes.n_latents))
        else:
            codes = dictionary.encode(batch)
        parts.append(overlap_mean(codes, reach).to_dense().cpu())
    return torch.cat(parts)


def _traces(dictionary: Dictionary, codes: Tensor, truth: Truth) -> Tensor:
    """From codes (sequences, positions, latents), the trace of each feature's matched latent."""
    slabs = dictionary.slabs().cpu()
    _, matches = best_atoms(slabs.mean(1), truth.directions)
    always = torch.ones(codes.shape[1] - dictionary.config.window + 1, len(matches))
    share = overlap_mean(Codes.from_dense(always), slabs.any(2).float()[matches]).to_dense()
    return codes[..., matches] / share


@torch.no_grad()
def compare(
    dictionary: Dictionary,
    data: Corpus | Activations,
    windows: Sequence[int] = (),
    untrained: Dictionary | None = None,
) -> Result:
    """Score the controls that a verdict needs. `windows` are those that are being compared."""
    corpus, c = as_corpus(data), dictionary.config
    truth, x = corpus.read_truth(), _held_out(corpus, c.layers)
    prober = Prober(truth)

    def control(name: str, source: Dictionary, shuffle: bool = False) -> None:
        codes = _codes(source, x, shuffle)
        prober.probe(name, codes)
        prober.result.scores += _correlations(_traces(source, codes, truth), truth, name)

    own = _codes(dictionary, x)
    prober.probe(None, own)
    prober.prior()
    if is_per_token(c):
        pool = prober.pooled("pooled", own, windows)
        prober.result.scores += _correlations(
            _traces(dictionary, pool(own), truth), truth, "pooled"
        )
        prober.concat("concat", own, windows)
    if c.window > 1:
        control("shuffled", dictionary, shuffle=True)
    if untrained is not None:
        control("untrained", untrained)
        cosines, _ = best_atoms(untrained.slabs().mean(1).cpu(), truth.directions)
        prober.result.scores.append(Score("auc", recovery_auc(cosines), control="untrained"))
    return prober.result


def compare_controls(
    data: Corpus | Activations, layer: int = 0, windows: Sequence[int] = ()
) -> Result:
    """Score the activations themselves, pooled and side by side."""
    corpus = as_corpus(data)
    prober, x = Prober(corpus.read_truth()), _held_out(corpus, [layer])
    prober.pooled("raw_pooled", x, windows)
    prober.concat("raw_concat", x, windows)
    return prober.result


SUITE = Suite(
    description=DESCRIPTION,
    version=1,
    config=NoSettings,
    evaluate=evaluate,
    controls=controls,
    compare=compare,
    compare_controls=compare_controls,
    needs="decoder",
    skip_reason=on_bench("denoising"),
)
