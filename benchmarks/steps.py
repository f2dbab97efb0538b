"""One training step, by every contestant, from the same sampler.

Ours is the whole step as `train` runs it: sampling, loss, clipping, projection, Adam and the
dead-latent count. The floor is one encoder product and one fused Adam pass.
"""

import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from threading import Event, Thread
from typing import Any, NamedTuple

import peers
import psutil
import torch
from dense import Dense

import tempbench
from tempbench.activations.cache import Cache
from tempbench.activations.feed import Feed
from tempbench.devices import DTYPES, default_device, resolve_precision
from tempbench.dictionaries.crosscoder import Crosscoder
from tempbench.sparse.kernels import kernels_for
from tempbench.training.architectures import Shape, architecture
from tempbench.training.run import Setup
from tempbench.training.trainer import Trainer, samples

Step = Callable[[], object]


class Case(NamedTuple):
    arch: str
    settings: dict[str, Any]
    model: str = "pythia-70m-deduped"
    layer: str = "1-5"
    headline: bool = False
    """Also time its variants, the peers and the floor, and measure memory."""


CASES = {
    "txc-base": Case("txc-base", {"d_sae": 4096}, headline=True),
    "topk": Case("topk", {"d_sae": 16384}, "distilbert/distilgpt2", "3", headline=True),
    "tsae": Case("tsae", {"d_sae": 16384}, "distilbert/distilgpt2", "3"),
    "mlc": Case("mlc", {"d_sae": 4096}),
    "txc-pro": Case("txc-pro", {"d_sae": 4096}),
    "paper": Case("txc-base", {"d_sae": 18432}, "gemma-2-2b-it", "13", headline=True),
}


def setup(arch: str, settings: dict[str, Any], folder: Path) -> Setup:
    return Setup.of(architecture(arch), settings, Shape.of(Cache(folder)))


class Setting:
    """What all contestants share."""

    def __init__(self, config: Setup, folder: Path) -> None:
        self.d, self.t, self.device = config.config, config.training, default_device()
        self.cache = Cache(folder, self.d.layers)
        self.sampler = samples(self.cache, self.d, self.t)
        precision = resolve_precision("auto", self.device)
        self.autocast = torch.autocast(self.device.type, DTYPES[precision], precision != "fp32")

    def batches(self) -> Callable[[], Any]:
        feed, steps = Feed(self.sampler, self.t.batch_size, 0, self.device), iter(range(1 << 62))
        return lambda: feed.batch(next(steps))[0]


def ours(s: Setting, dead: bool = False, **changes: Any) -> Step:
    dictionary = Setup(replace(s.d, **changes), s.t).start(s.cache)
    if dead:
        # A tenth of the latents become too weak to fire, but still large enough for AuxK.
        assert isinstance(dictionary, Crosscoder)
        dictionary.W_enc.data[::10] *= 1e-3
        dictionary.dead.since_fired[::10] = dictionary.dead.threshold
    return Trainer(dictionary, s.t, s.sampler, s.device).step


def dense(s: Setting) -> Step:
    start = Setup(s.d, s.t).start(s.cache).to(s.device).state_dict()
    model, draw, generator = Dense(s.d, start, torch.float32), s.batches(), torch.Generator()

    def step() -> None:
        with s.autocast:
            loss = model.loss(draw(), generator)
        loss.backward()
        model.update(s.t.lr)

    return step


def peer(make: peers.Maker, s: Setting) -> Step:
    step, draw = make(s.d.slots * s.d.d_in, s.d.d_sae, s.d.budget, s.autocast), s.batches()
    return lambda: step(draw().x.flatten(1))


def floor(s: Setting) -> Step:
    x = s.batches()().x.flatten(1)
    weights = [torch.randn(s.d.d_sae, x.shape[1], device=s.device) for _ in range(2)]
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    adam, kernels = torch.optim.Adam(weights, fused=True), kernels_for(x)
    x, matrix = (t.to(s.autocast.fast_dtype) for t in (x, weights[0]))
    out = x.new_empty(len(x), len(matrix))
    products = [lambda: torch.mm(x, matrix.T, out=out), lambda: kernels.product(x, matrix.T)]
    times = race(dict(enumerate(products)), 3)
    product = products[min(times, key=times.__getitem__)]
    return lambda: (product(), adam.step())


def race(steps: dict[Any, Step], rounds: int, warm_up: int = 2) -> dict[Any, float]:
    """Median milliseconds. Taking turns spreads a busy machine's noise over all of them."""
    gpu = default_device().type == "cuda"
    burst = 10 if gpu else 1  # so that the host can run ahead of a GPU, as in training
    times: dict[Any, list[float]] = {name: [] for name in steps}
    for _ in range(warm_up + rounds):
        for name, step in steps.items():
            start = time.perf_counter()
            for _ in range(burst):
                step()
            if gpu:
                torch.cuda.synchronize()
            times[name].append(1000 * (time.perf_counter() - start) / burst)
    return {name: statistics.median(taken[warm_up:]) for name, taken in times.items()}


def _peak(make: Callable[[Setting], Step], config: Setup, folder: Path) -> float:
    """Megabytes that three steps take, weights included, beyond the same at a tiny size."""
    tiny = replace(config, config=replace(config.config, d_sae=128))
    make(Setting(tiny, folder))()  # imports and compiles
    process, done = psutil.Process(), Event()
    seen = [process.memory_info().rss]

    def watch() -> None:
        while not done.wait(0.001):
            seen.append(process.memory_info().rss)

    Thread(target=watch).start()
    step = make(setting := Setting(config, folder))
    for _ in range(3):
        step()
    done.set()
    gpu = setting.device.type == "cuda"
    return float(torch.cuda.max_memory_allocated() if gpu else max(seen) - seen[0]) / 1e6


def compare(name: str, bench: tempbench.Bench, rounds: int) -> None:
    case = CASES[name]
    folder = bench.cache(case.model, layer=case.layer, data="python-docs", sequences=200).path
    config = setup(case.arch, case.settings, folder)
    makers: dict[str, Callable[[Setting], Step]] = {"ours": ours, "dense": dense}
    peaks = {}
    if case.headline:
        for label, (module, make) in peers.PEERS.items():
            if find_spec(module):
                makers[label] = partial(peer, make)
            else:
                print(f"{label} is not installed; docs/performance.md says how.")
        with ProcessPoolExecutor(1, max_tasks_per_child=1) as apart:
            peaks = {k: apart.submit(_peak, m, config, folder).result() for k, m in makers.items()}
        makers["ours, BatchTopK"] = partial(ours, selection="batch-topk")
        makers["ours, AuxK"] = partial(ours, dead=True)
        makers["floor"] = floor
    setting = Setting(config, folder)
    ms = race({label: make(setting) for label, make in makers.items()}, rounds)
    print(f"{case.arch} {case.settings} d={setting.d.d_in} batch_size={setting.t.batch_size}")
    print(f"{'':16}{'ms':>9}{'÷ ours':>8}{'peak MB':>9}")
    for label, taken in ms.items():
        peak = f"{peaks[label]:9,.0f}" if label in peaks else ""
        print(f"{label:16}{taken:9,.1f}{taken / ms['ours']:8.2f}{peak}")
