"""Times TempBench against the alternatives, each comparison in one run and on real activations.

It uses a GPU where there is one, and SAELens and sparsify where they are installed.
"""

import argparse
import multiprocessing
from collections.abc import Callable
from pathlib import Path

import tempbench  # before torch, which reads the thread settings that this makes

# isort: split
import busy
import caching
import planning
import screening
import steps
import streaming
import sweeping

from tempbench.devices import cores, default_device, describe

OTHERS: dict[str, Callable[[tempbench.Bench], None]] = {
    "busy": busy.compare,
    "sweep": lambda _: sweeping.compare(),
    "screening": screening.compare,
    "cache": lambda _: caching.compare(),
    "cache-memory": lambda _: caching.memory(),
    "stream": lambda _: streaming.compare(),
    "plan": lambda _: planning.compare(),
}


def main() -> None:
    names = [*steps.CASES, *OTHERS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=", ".join(names) + "; by default, all but paper")
    parser.add_argument("--rounds", type=int, default=5, help="timed steps of each contestant")
    parser.add_argument("--store", type=Path, default=Path("tempbench-store"))
    options = parser.parse_args()
    if unknown := set(options.cases) - set(names):
        parser.error(f"there is no case {unknown.pop()}")
    multiprocessing.set_start_method("forkserver")
    multiprocessing.set_forkserver_preload(["steps"])
    print(f"{describe(default_device())}, {cores()} threads")
    chosen = options.cases or [name for name in names if name != "paper"]
    bench = tempbench.Bench(options.store)
    if cases := [name for name in chosen if name in steps.CASES]:
        steps.compare(cases, bench, options.rounds)
    for name in chosen:
        if name in OTHERS:
            print(flush=True)
            OTHERS[name](bench)


if __name__ == "__main__":
    main()
