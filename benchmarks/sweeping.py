"""`tempbench train` on 24 Denoising runs, against a loop of plain dense trainings.

Ours includes the store, the held-out curves and starting its helper processes. The loop has
none of those, and gets whichever number of threads makes it quicker.
"""

import tempfile
import time

import torch
from steps import Setting, dense, race, setup

import tempbench
from tempbench.devices import threads

BUDGETS, SEEDS, STEPS = range(1, 9), (1, 2, 42), 2000


def compare() -> None:
    with tempfile.TemporaryDirectory() as root:
        bench = tempbench.Bench(root)
        folder = bench.cache("denoising").path
        runs = [{"k_pos": k, "seed": seed} for k in BUDGETS for seed in SEEDS]
        settings = [Setting(setup("txc-base", c, folder), folder) for c in runs]

        def pace(count: int) -> float:
            with threads(count):
                return race({count: dense(settings[0])}, 200)[count]

        best, start = min({1, torch.get_num_threads()}, key=pace), time.perf_counter()
        with threads(best):
            for step in map(dense, settings):
                for _ in range(STEPS):
                    step()
        middle = time.perf_counter()
        assert len(bench.train("txc-base", k_pos=BUDGETS, seed=SEEDS, steps=STEPS)) == len(runs)
        loop, ours = middle - start, time.perf_counter() - middle
    print(f"{len(runs)} Denoising runs of txc-base, {STEPS:,} steps each")
    print(f"{'ours':16}{ours:9.1f} s")
    print(f"{'dense loop':16}{loop:9.1f} s{loop / ours:6.2f}   on {best} thread(s)")
