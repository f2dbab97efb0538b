"""Ridge probes for many binary labels at once, fitted on features that come a block at a time."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

Floats = NDArray[np.float64]
PENALTY = 1.0
ITERATIONS, TOLERANCE = 40, 1e-3


class Sums:
    """Sums over blocks of features (rows, width), dense or sparse, and of labels (rows, tasks).

    With `products` it keeps the sum for every pair of features, from which probes are solved.
    """

    def __init__(self, products: bool) -> None:
        self._products, self._count = products, 0
        self._x: Any = 0
        self._y: Any = 0
        self._xx: Any = 0
        self._xy: Any = 0

    def add(self, x: Any, y: NDArray[np.bool_]) -> None:
        if self._products and sparse.issparse(x):
            x = x.toarray()
        x = x.astype(np.float64)
        sums = x.T @ np.c_[np.ones(len(y)), y]
        self._count += len(y)
        self._x, self._xy = self._x + sums[:, 0], self._xy + sums[:, 1:]
        self._y = self._y + y.sum(0)
        if self._products:
            self._xx = self._xx + x.T @ x
        elif sparse.issparse(x):
            self._xx = self._xx + np.bincount(x.indices, x.data**2, x.shape[1])
        else:
            self._xx = self._xx + np.square(x).sum(0)

    def _covariances(self) -> Floats:
        """(width, tasks), as sums and not means."""
        result: Floats = self._xy - np.outer(self._x, self._y) / self._count
        return result

    def deltas(self) -> Floats:
        """(width, tasks): each feature's mean where a label is on, less its mean elsewhere."""
        result: Floats = self._covariances() / (self._y * (1 - self._y / self._count))
        return result

    def ranking(self, count: int) -> NDArray[np.int64]:
        """(count, tasks): the features most correlated with each label, of either sign."""
        squares = np.diag(self._xx) if self._products else self._xx
        spread = np.sqrt((squares - self._x**2 / self._count).clip(min=0))
        # A constant feature has a spread of rounding errors, and must not win by them.
        scale = np.where(spread > 1e-6 * np.sqrt(squares), spread, np.inf)
        return np.argsort(-np.abs(self._covariances()) / scale[:, None], 0, "stable")[:count]

    def solve(self, features: Sequence[int] | NDArray[np.int64] | None = None) -> Floats:
        """The weights (features, tasks) of ridge regressions with an intercept."""
        own = np.arange(len(self._x)) if features is None else np.asarray(features)
        gram = self._xx[np.ix_(own, own)] - np.outer(self._x[own], self._x[own]) / self._count
        return np.linalg.solve(gram + PENALTY * np.eye(len(own)), self._covariances()[own])


def solve_iteratively(x: Any, y: NDArray[np.bool_]) -> Floats:
    """The same weights (width, tasks) by conjugate gradients, where x is too wide for `Sums`."""
    count, means = len(y), np.asarray(x.mean(0, dtype=np.float64))[:, None]
    squares = np.asarray((x * x).sum(0, dtype=np.float64))[:, None]
    scale = 1 / ((squares - count * means**2).clip(min=0) + PENALTY)

    def times_transpose(rows: Floats) -> Floats:
        return np.asarray(x.T @ (rows - rows.mean(0)).astype(np.float32), np.float64)

    residual = times_transpose(y.astype(np.float64))
    weights, direction = np.zeros_like(residual), scale * residual
    first = size = (residual * direction).sum(0)
    for _ in range(ITERATIONS):
        if (size <= TOLERANCE**2 * first).all():
            break
        moved = times_transpose(x @ direction.astype(np.float32)) + PENALTY * direction
        step = size / (direction * moved).sum(0).clip(min=1e-30)
        weights, residual = weights + step * direction, residual - step * moved
        before, size = size, (scale * residual**2).sum(0)
        direction = scale * residual + size / before.clip(min=1e-30) * direction
    return weights
