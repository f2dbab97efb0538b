"""How often a verdict says `window helps` when it should and when it should not.

    python benchmarks/calibration.py [TRIALS]

Each trial draws fresh documents, and runs the whole of `eval tokens` on three seeds of a
per-token dictionary and of a window. Each dictionary has one feature: the label's signal plus a
noise coordinate of its own. In odd trials the label and the noise are constant within a document,
so that only the documents count as evidence. With no gain, the two kinds have independent noise
of one size. With a gain, the window has less of the same noise.
"""

import sys
from collections import Counter, defaultdict
from functools import partial

import numpy as np
import torch
from torch import Tensor

import tempbench
from tempbench.activations import as_cache
from tempbench.evals import tokens
from tempbench.evals.labelled_tokens import LabelledTokens
from tempbench.metrics.verdict import Comparison, Verdict, decide

SEEDS, POSITIONS = 3, 4
QUIETER = 0.885
"""The share of the noise at which the window's PR-AUC is 0.05 higher."""


def _encode(x: Tensor, window: int, signal: float, noise: float, coordinate: int) -> Tensor:
    return (signal * x[..., :1] + noise * x[..., coordinate, None])[:, window - 1 :]


def trial(seed: int, documents: int, gain: bool) -> Verdict:
    generator = torch.Generator().manual_seed(seed)
    length = 1 if seed % 2 else POSITIONS
    x = torch.randn(documents, length, 3 + 2 * SEEDS, generator=generator)
    labels = torch.rand(documents, length, 1, generator=generator) < 0.3
    # Seeds share most of their noise, as real ones share their model's.
    for kind in (0, 1):
        own = slice(3 + kind * SEEDS, 3 + (kind + 1) * SEEDS)
        x[..., own] = 0.95 * x[..., 1 if gain else 1 + kind, None] + 0.31 * x[..., own]
    x[..., :1] = labels
    cache = as_cache(x.expand(-1, POSITIONS, -1))
    data = LabelledTokens(cache, list(labels.expand(-1, POSITIONS, -1).numpy()), ["label"])
    variants: list[dict[str | None, list[Comparison]]] = []
    for window, noise in ((1, 0.8), (2, 0.8 * QUIETER if gain else 0.8)):
        wrap = partial(tempbench.wrap, d_in=x.shape[2], d_sae=1, layer=0, window=window)
        variants.append(defaultdict(list))
        for coordinate in range(3 + (window - 1) * SEEDS, 3 + window * SEEDS):
            encode = partial(_encode, window=window, noise=noise, coordinate=coordinate)
            trained, untrained = (wrap(partial(encode, signal=signal)) for signal in (1, 0))
            config = tokens.Config(windows=(2,))
            result = tokens.evaluate(trained, data, config, untrained if window > 1 else None)
            for found in result.comparisons:
                if found.task is None:
                    variants[-1][found.control].append(found)
    return decide(variants[1], {"per-token": variants[0]})


def main(trials: int) -> None:
    for gain, documents in ((False, 200), (True, 4500)):
        for name, parity in (("labels on tokens", 0), ("labels on documents", 1)):
            count = documents // (POSITIONS - 1) if gain and not parity else documents
            found = [trial(seed, count, gain) for seed in range(parity, trials, 2)]
            mean = np.mean([verdict.difference.mean for verdict in found if verdict.difference])
            answers = dict(Counter(verdict.answer for verdict in found).most_common())
            print(
                f"{name}, {count:,} documents, mean difference {mean:+.3f}: {answers}", flush=True
            )


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 200)
