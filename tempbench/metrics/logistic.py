"""L1 logistic regression with C = 1, including on features that are nearly copies of each other.

Both solvers minimise liblinear's objective, which penalises the intercept like any weight:

    Σ_rows log(1 + exp(−y · (w·x + b)))  +  ‖w‖₁ + |b|,    y = ±1
"""

import warnings
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import cho_factor, cho_solve
from scipy.special import expit
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression

Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]


def by_liblinear(x: Floats, y: Flags, seed: int, max_iter: int) -> Floats | None:
    """Return the weights with the intercept last, or None if `max_iter` iterations are too few."""
    probe = LogisticRegression(l1_ratio=1, solver="liblinear", max_iter=max_iter, random_state=seed)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        probe.fit(x, y)
    return np.r_[probe.coef_[0], probe.intercept_] if probe.n_iter_[0] < max_iter else None


def _smoothed_loss(signed: Floats, w: Floats, t: float) -> float:
    root = np.hypot(1, t * w)
    return float(np.logaddexp(0, -signed @ w).sum() + (root - np.log1p(root)).sum() / t)


def _minimise(signed: Floats, w: Floats, t: float) -> Floats:
    """Take damped Newton steps from w, until the next would gain under 1e-3 / t."""
    for _ in range(100):
        wrong, root = expit(-signed @ w), np.hypot(1, t * w)
        gradient = t * w / (1 + root) - wrong @ signed
        weighted = signed * np.sqrt(wrong * (1 - wrong))[:, None]
        hessian = weighted.T @ weighted + np.diag(t / (root * (1 + root)))
        hessian[np.diag_indices(len(w))] *= 1 + 1e-12  # or exact copies round it to singular
        step = cho_solve(cho_factor(hessian), -gradient)
        if (gain := -gradient @ step) < 1e-3 / t:
            break
        size, before = 1.0, _smoothed_loss(signed, w, t)
        while _smoothed_loss(signed, w + size * step, t) > before - size * gain / 100:
            size /= 2
        w = w + size * step
    return w


def by_newton(x: Floats, y: Flags) -> Floats:
    """Return the weights with the intercept last, for features x (rows, k) and labels y (rows,).

    liblinear moves one weight at a time, so it crawls when features rise and fall together, as
    those of outlier tokens do. This is the barrier method of Koh, Kim and Boyd (2007), which
    does not. It smooths |w| at the scale 1 / t, and raises t in stages.
    """
    signed = np.c_[x, np.ones(len(x))] * np.where(y, 1, -1)[:, None]
    w = np.zeros(signed.shape[1])
    for t in np.logspace(0, 6, 7):
        w = _minimise(signed, w, t)
    # The optimum's zeros are the tiny weights on which the loss pulls less than the penalty.
    pull = np.abs(expit(-signed @ w) @ signed)
    used, exact = (np.abs(w) > 100 / t) | (pull > 0.99), np.zeros_like(w)
    exact[used] = _minimise(signed[:, used], w[used], t)
    return exact


def fit_nested(
    x: Floats, y: Flags, sizes: Iterable[int], seed: int, max_iter: int
) -> dict[int, Floats]:
    """Fit the first k columns of x for each k in `sizes`, and return the weights by k.

    liblinear, the paper's solver, goes first. Once it has stalled it would on more columns too.
    """
    fits, stalled = {}, False
    for k in sorted(set(sizes)):
        weights = None if stalled else by_liblinear(x[:, :k], y, seed, max_iter)
        stalled = weights is None
        fits[k] = by_newton(x[:, :k], y) if weights is None else weights
    return fits
