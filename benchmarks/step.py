"""Times the training step against dense autograd, interleaved in one run.

Ours is the whole step as `train` runs it: sampling, loss, clipping, projection, Adam and the
dead-latent count. Both sides draw from one cache of pythia-70m activations.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from dense import Dense

from stages import cache
from stages.architectures import resolve
from store import Store
from tempbench.activations.cache import Cache
from tempbench.devices import DTYPES, default_device, describe
from tempbench.training.trainer import Trainer, samples, untrained

CORPUS = {"model": "pythia-70m-deduped", "layer": "1-5", "data": "python-docs", "sequences": 200}
CASES: dict[str, dict[str, Any]] = {
    "txc-base": {"d_sae": 4096},
    "topk": {"d_sae": 16384},
    "tsae": {"d_sae": 16384},
    "mlc": {"d_sae": 4096},
    "txc-pro": {"d_sae": 2048},
}


def race(steps: dict[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Median milliseconds. Taking turns spreads a busy machine's noise over all of them."""
    times: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(2 + rounds):
        for name, step in steps.items():
            start = time.perf_counter()
            step()
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            times[name].append(1000 * (time.perf_counter() - start))
    return {name: statistics.median(taken[2:]) for name, taken in times.items()}


def contestants(arch: str, folder: Path, facts: dict[str, Any]) -> dict[str, Callable[[], object]]:
    config, device = resolve(arch, CASES[arch], facts), default_device()
    d, t = config.dictionary, config.training
    sampler, rng = samples(Cache(folder, d.layers), d, t), np.random.default_rng(0)
    trainer = Trainer(untrained(d, t, sampler), t, sampler, device)
    dense = Dense(d, trainer.dictionary.state_dict(), torch.float32)

    def dense_step() -> None:
        with torch.autocast(device.type, DTYPES[trainer.precision], trainer.precision != "fp32"):
            loss = dense.loss(sampler.draw(t.batch_size, rng, device), torch.Generator())
        loss.backward()
        dense.update(t.lr)

    return {"ours": trainer.step, "dense": dense_step}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("archs", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--store", type=Path, default=Path("tempbench-store"))
    options = parser.parse_args()
    store = Store(options.store)
    [made] = cache.cache(store, CORPUS).done
    print(f"{describe(default_device())}, {torch.get_num_threads()} threads, batch 1,024, k_pos 20")
    print(f"{'step':10}{'d_sae':>7}{'ours ms':>9}{'dense ms':>10}{'ratio':>7}")
    for arch in options.archs:
        ms = race(contestants(arch, store.folder(made), made.facts), options.rounds)
        ratio = ms["dense"] / ms["ours"]
        print(f"{arch:10}{CASES[arch]['d_sae']:7}{ms['ours']:9.0f}{ms['dense']:10.0f}{ratio:7.1f}")


if __name__ == "__main__":
    main()
