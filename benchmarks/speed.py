"""Times TempBench against the alternatives, each comparison in one run and on real activations.

It uses a GPU where there is one, and SAELens and sparsify where they are installed.
"""

import argparse
import multiprocessing
from pathlib import Path

import tempbench  # before torch, which reads the thread settings that this makes

# isort: split
import busy
import caching
import planning
import steps
import streaming
import sweeping

from tempbench.devices import cores, default_device, describe

OTHERS = {
    "sweep": sweeping.compare,
    "cache": caching.compare,
    "cache-memory": caching.memory,
    "stream": streaming.compare,
    "plan": planning.compare,
}


def main() -> None:
    names = [*steps.CASES, "busy", *OTHERS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=", ".join(names) + "; by default, all but paper")
    parser.add_argument("--rounds", type=int, default=9, help="timed steps of each contestant")
    parser.add_argument("--store", type=Path, default=Path("tempbench-store"))
    options = parser.parse_args()
    if unknown := set(options.cases) - set(names):
        parser.error(f"there is no case {unknown.pop()}")
    multiprocessing.set_start_method("forkserver")
    multiprocessing.set_forkserver_preload(["steps"])
    print(f"{describe(default_device())}, {cores()} threads")
    for name in options.cases or [name for name in names if name != "paper"]:
        print(flush=True)
        if name in OTHERS:
            OTHERS[name]()
        elif name == "busy":
            busy.compare(tempbench.Bench(options.store))
        else:
            steps.compare(name, tempbench.Bench(options.store), options.rounds)


if __name__ == "__main__":
    main()
