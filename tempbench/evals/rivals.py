"""The simple rivals of a window: a per-token code pooled over its last tokens, or side by side."""

from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from tempbench.dictionaries import DictionaryConfig

Matrix = Any
"""Features (tokens, width), as a NumPy array or a SciPy CSR array."""
WIDTHS = (2, 3, 4, 8, 16, 32)


def is_per_token(config: DictionaryConfig) -> bool:
    """Whether a code reads one position alone. Such a dictionary is a rival of all the others."""
    return config.window == 1 and config.sample_length is not None


def widths(windows: Collection[int]) -> list[int]:
    """The widths to pool over: the usual ones, and each window that is being compared."""
    return sorted({*WIDTHS, *windows} - {1})


class History:
    """The features of some sequences laid end to end, seen from each token backwards.

    `starts` (tokens,) gives the row at which each token's sequence starts. Before that, the
    sequence's first row is repeated, so no token sees another sequence or a later token.
    """

    def __init__(self, features: Matrix, starts: NDArray[np.int64]) -> None:
        self._starts = starts
        self._pools = {("sum", 1): features, ("maximum", 1): features}
        self.features = features

    def _earlier(self, matrix: Matrix, distance: int) -> Matrix:
        return matrix[np.maximum(np.arange(len(self._starts)) - distance, self._starts)]

    def _pool(self, kind: str, width: int) -> Matrix:
        """Each width is made from two narrower ones, so it costs one pass over their entries."""
        if (kind, width) not in self._pools:
            half = 1 << (width - 1).bit_length() - 1
            near, far = self._pool(kind, half), self._earlier(self._pool(kind, width - half), half)
            if kind == "sum":
                self._pools[kind, width] = near + far
            else:
                both = near.maximum(far) if sparse.issparse(near) else np.maximum(near, far)
                self._pools[kind, width] = both
        return self._pools[kind, width]

    def view(self, choice: str | None) -> Matrix:
        """The features of one of `rival_choices`. None gives them as they are."""
        if choice is None:
            return self.features
        kind, width = choice.split()[0], int(choice.split()[-1])
        if kind == "mean":
            return self._pool("sum", width) / np.float32(width)
        if kind == "maximum":
            return self._pool(kind, width)
        parts = [self._earlier(self.features, distance) for distance in range(width)]
        return sparse.hstack(parts, "csr") if sparse.issparse(parts[0]) else np.hstack(parts)


def pooled_choices(windows: Collection[int]) -> list[str]:
    return [f"{kind} over {width}" for kind in ("mean", "maximum") for width in widths(windows)]


def concat_choices(windows: Collection[int]) -> list[str]:
    return [f"the last {window}" for window in sorted(windows) if window > 1]


def rival_choices(windows: Collection[int], prefix: str = "") -> Iterator[tuple[str, list[str]]]:
    """Each rival's name with what the validation split chooses among."""
    yield f"{prefix}pooled", pooled_choices(windows)
    if choices := concat_choices(windows):
        yield f"{prefix}concat", choices
