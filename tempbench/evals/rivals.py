"""The simple rivals of a window: a per-token code pooled over its last tokens, or side by side."""

from collections.abc import Collection, Iterator
from functools import cache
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


class Recent:
    """Like `History` for a CSR array, but seen only from some tokens, and at only their cost.

    `lasts` (rows,) gives those tokens, and `starts` (rows,) where their sequences start.
    """

    def __init__(
        self, features: Matrix, starts: NDArray[np.int64], lasts: NDArray[np.int64]
    ) -> None:
        self._earlier = cache(lambda distance: features[np.maximum(lasts - distance, starts)])
        self._pools: dict[tuple[str, int, int], Matrix] = {}

    def _pool(self, kind: str, nearest: int, width: int) -> Matrix:
        if width == 1:
            return self._earlier(nearest)
        if (key := (kind, nearest, width)) not in self._pools:
            half = 1 << (width - 1).bit_length() - 1
            near, far = (
                self._pool(kind, nearest, half),
                self._pool(kind, nearest + half, width - half),
            )
            self._pools[key] = near + far if kind == "mean" else near.maximum(far)
        return self._pools[key]

    def view(self, choice: str) -> Matrix:
        """The features (rows, width) of a choice from `pooled_choices` or `concat_choices`."""
        kind, width = choice.split()[0], int(choice.split()[-1])
        if kind == "mean":
            return self._pool(kind, 0, width) / np.float32(width)
        if kind == "maximum":
            return self._pool(kind, 0, width)
        return sparse.hstack([self._earlier(distance) for distance in range(width)], "csr")


LAST_TOKEN = "the last 1"


def pooled_choices(windows: Collection[int]) -> list[str]:
    return [f"{kind} over {width}" for kind in ("mean", "maximum") for width in widths(windows)]


def concat_choices(windows: Collection[int]) -> list[str]:
    return [f"the last {window}" for window in sorted(windows) if window > 1]


def rival_choices(windows: Collection[int], prefix: str = "") -> Iterator[tuple[str, list[str]]]:
    """Each rival's name with what the validation split chooses among."""
    yield f"{prefix}pooled", pooled_choices(windows)
    if choices := concat_choices(windows):
        yield f"{prefix}concat", choices
