"""Peak memory of `tempbench cache` on a corpus and on ten times as much, in one run."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

SEQUENCES = 1500


def peak_megabytes(sequences: int) -> float:
    with tempfile.TemporaryDirectory() as store:
        corpus = Path(store, "corpus.txt")
        with corpus.open("w") as file:
            for row in range(sequences):
                print(*range(row * 100, row * 100 + 100), file=file)
        arguments = ["cache", "pythia-70m-deduped", "--layer", "0", "--data", str(corpus)]
        command = [sys.executable, "-m", "tempbench_cli", "--store", store, *arguments]
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    assert status == 0
    return usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


if __name__ == "__main__":
    small, large = peak_megabytes(SEQUENCES), peak_megabytes(10 * SEQUENCES)
    print(f"{SEQUENCES:,} sequences: {small:,.0f} MB")
    print(f"{10 * SEQUENCES:,} sequences: {large:,.0f} MB, {large / small:.2f} times as much")
