"""How well a dictionary recovers known features (appendix B)."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

THRESHOLDS = 50
RIDGE_ALPHA = 1.0


def best_atoms(atoms: Tensor, directions: Tensor) -> tuple[Tensor, Tensor]:
    """For each direction (n, d), the largest absolute cosine with an atom, and that atom."""
    unit_atoms, unit_directions = (normalize(m.double(), eps=1e-8) for m in (atoms, directions))
    cosines, matches = (unit_directions @ unit_atoms.T).abs().max(1)
    return cosines, matches


def recovery_auc(cosines: Tensor) -> float:
    """The area under the share of directions matched at 50 thresholds from 0 to 1.

    Anything short of a cosine of exactly 1 misses the last threshold, so 0.99 is the ceiling.
    """
    thresholds = torch.linspace(0, 1, THRESHOLDS, dtype=torch.float64)
    # Rounding would otherwise decide whether a perfect match scores 0.99 or 1.
    matched = cosines.double().clamp(max=1 - 1e-9)[:, None] >= thresholds
    return torch.trapezoid(matched.double().mean(0), thresholds).item()


def pearson(a: Tensor, b: Tensor) -> float:
    """Return the correlation of two traces of the same shape, or 0 if either is constant."""
    both = torch.stack([a.flatten().double(), b.flatten().double()])
    return both.corrcoef()[0, 1].nan_to_num().item()


class Moments:
    """Sums of products of codes and targets, which give a probe without keeping the rows."""

    def __init__(self, latents: int, targets: int) -> None:
        self._z, self._y = slice(1, 1 + latents), slice(1 + latents, None)
        self.products = torch.zeros((1 + latents + targets,) * 2, dtype=torch.float64)

    def add(self, codes: Tensor, targets: Tensor) -> None:
        """Take in codes (rows, latents) and targets (rows, targets)."""
        rows = torch.cat([torch.ones(len(codes), 1), codes, targets], 1).double()
        self.products.addmm_(rows.T, rows)

    def _centred(self) -> Tensor:
        sums = self.products[0]
        return self.products - sums.outer(sums) / sums[0]

    def first(self, latents: int) -> "Moments":
        """A copy that has only the first latents, with all the targets."""
        kept = [*range(1 + latents), *range(self._y.start, len(self.products))]
        part = Moments(latents, len(kept) - 1 - latents)
        part.products = self.products[kept][:, kept]
        return part

    def ridge(self) -> tuple[Tensor, Tensor]:
        """Fit a ridge regression: its intercept (targets,) and its weights (latents, targets)."""
        z, y, centred = self._z, self._y, self._centred()
        gram = centred[z, z] + RIDGE_ALPHA * torch.eye(len(centred[z]))
        weights = torch.linalg.solve(gram, centred[z, y])
        means = self.products[0] / self.products[0, 0]
        return means[y] - means[z] @ weights, weights

    def ridge_r2(self, test: "Moments") -> Tensor:
        """Fit a ridge regression with an intercept here, and return its R² (targets,) on `test`."""
        intercept, weights = self.ridge()
        # Column j turns a row (1, z, y) into the error on target j.
        errors = torch.cat([intercept[None], weights, -torch.eye(len(intercept))])
        spread = test._centred().diagonal()[self._y]
        unexplained = (errors * (test.products @ errors)).sum(0) / spread
        return torch.where(spread > 1e-9, 1 - unexplained, torch.nan)
