"""The processes of one command: those that a launcher started, or helpers of our own."""

import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

_HELPER = "from stages.jobs.workers import _help; _help()"


def launched() -> bool:
    """Whether `accelerate launch` or `torchrun` runs this command several times over."""
    return int(os.environ.get("WORLD_SIZE", 1)) > 1


def leads() -> bool:
    """Whether this is the process that shows results and writes reports."""
    return not launched() or int(os.environ.get("RANK", 0)) == 0


@contextmanager
def helpers(count: int, task: Callable[[], object]) -> Iterator[None]:
    """During this block, `count` silent processes of one thread each also run `task`.

    `multiprocessing` would run a caller's script again, and its processes outlive a `kill -9`.
    """
    with ExitStack() as processes:
        for _ in range(count):
            process = subprocess.Popen(
                [sys.executable, "-P", "-c", _HELPER],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=os.environ | {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"},
            )
            processes.enter_context(process)
            assert process.stdin
            pickle.dump(pickle.dumps(task), process.stdin)
            process.stdin.flush()
        yield


def _help() -> None:
    def end_with_parent() -> None:
        while os.read(0, 1):  # the pipe closes when the parent is done, or dead
            pass
        os.kill(os.getpid(), signal.SIGTERM)

    task = pickle.load(sys.stdin.buffer)
    threading.Thread(target=end_with_parent, daemon=True).start()
    pickle.loads(task)()  # only now, as its imports take seconds
