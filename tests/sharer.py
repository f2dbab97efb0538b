"""What each of two processes that share a study does before it starts."""

import os
import signal
import time

from tempbench.steering import generation


def take_turns(notes, fatal):
    """Note this process in `notes` for each steered batch, and die in those numbered in `fatal`.

    Neither process ends its first batch before the other has begun one.
    """
    generate, line = generation.generate, f"{os.getpid():9}\n"

    def noted(lm, prompts, seeds, sampling, steering):
        if steering:
            with notes.open("ab", buffering=0) as file:
                file.write(line.encode())
                if file.tell() // len(line) in fatal:
                    os.kill(os.getpid(), signal.SIGKILL)
            deadline = time.monotonic() + 240
            while len(set(notes.read_text().split())) < 2:
                assert time.monotonic() < deadline, "the other process took no batch"
                time.sleep(0.05)
        return generate(lm, prompts, seeds, sampling, steering)

    generation.generate = noted
