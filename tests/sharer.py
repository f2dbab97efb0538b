"""`tempbench` as one of two launched processes: python sharer.py FOLDER ARGUMENTS...

Each notes its batches in FOLDER. Neither ends its first steered batch before the other has begun
one, and whoever begins the last of $BATCHES is killed.
"""

import os
import signal
import sys
import time
from pathlib import Path

from stages.steer import rounds
from tempbench_cli.app import main

folder, generate = Path(sys.argv[1]), rounds.generate


def shared(subject, prompts, seeds, sampling, steering):
    if steering:
        with (folder / os.environ["RANK"]).open("a") as notes:
            notes.write(".")
        deadline = time.monotonic() + 240
        while len(begun := [path.read_text() for path in folder.iterdir()]) < 2:
            assert time.monotonic() < deadline, "the other process took no batch"
            time.sleep(0.05)
        if len("".join(begun)) == int(os.environ["BATCHES"]):
            os.kill(os.getpid(), signal.SIGKILL)
    return generate(subject, prompts, seeds, sampling, steering)


rounds.generate = shared
main(sys.argv[2:])
