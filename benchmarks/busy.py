"""Training beside four busy processes, against its fair share of the cores.

It is timed with the waiting threads asleep, as TempBench sets them, and with OpenMP's default,
under which they spin.
"""

import multiprocessing
import os
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

from steps import Setting, ours, setup

import tempbench
from tempbench.devices import cores

BUSY, SECONDS = 4, 4
WAITING = {"asleep": {}, "spinning": {"GOMP_SPINCOUNT": "300000"}}


def _quiet_and_busy(folder: Path) -> tuple[float, float]:
    """Mean milliseconds for a step, alone and beside the busy processes."""
    step = ours(Setting(setup("topk", {"d_sae": 2048}, folder), folder))

    def pace() -> float:
        count, start = 0, time.perf_counter()
        while time.perf_counter() - start < SECONDS:
            step()
            count += 1
        return 1000 * (time.perf_counter() - start) / count

    step()
    quiet = pace()
    with ExitStack() as stack:
        for _ in range(BUSY):
            process = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while 1: pass"]))
            stack.callback(process.kill)
        return quiet, pace()


def compare(bench: tempbench.Bench) -> None:
    folder = bench.cache("pythia-70m-deduped", layer="1-5", data="python-docs", sequences=200).path
    fair = (cores() + BUSY) / cores()
    print(f"A TopK step beside {BUSY} busy processes; a fair share is {fair:.1f} times as slow.\n")
    print("| Waiting threads | Quiet, ms | Busy, ms | Busy ÷ quiet | ÷ fair share |")
    print("|---|---|---|---|---|")
    for name, environment in WAITING.items():
        fresh = multiprocessing.get_context("spawn")
        with patch.dict(os.environ, environment), ProcessPoolExecutor(1, fresh) as apart:
            quiet, busy = apart.submit(_quiet_and_busy, folder).result()
        slower = busy / quiet
        print(f"| {name} | {quiet:.0f} | {busy:.0f} | {slower:.1f} | {slower / fair:.2f} |")
