"""The parts of the anti-dead stack (appendix A) that are not in the optimiser."""

import torch
from torch import Tensor, nn

from tempbench.sparse import Codes, ops, selection

LOOK_AHEAD = 100


class DeadLatents(nn.Module):
    """Counts the tokens since each latent last fired."""

    since_fired: Tensor

    def __init__(self, n_latents: int, threshold: int) -> None:
        super().__init__()
        self.threshold = threshold
        self.register_buffer("since_fired", torch.zeros(n_latents, dtype=torch.long))
        self._at_risk = torch.empty(0, dtype=torch.long, device="cpu")  # `load` builds on "meta"
        self._good_for = 0

    def at_risk(self, tokens: int) -> Tensor:
        """Every latent that will be dead unless it fires in the step's `tokens` tokens.

        Listing them makes the host wait for a GPU, so there a wider list serves many steps.
        """
        if self._good_for < tokens:
            # Near the threshold, a look-ahead would list every latent.
            steps = max(1, min(LOOK_AHEAD, self.threshold // (4 * tokens)))
            self._good_for = tokens * (1 if self.since_fired.is_cpu else steps)
            self._at_risk = (self.since_fired + self._good_for >= self.threshold).nonzero()[:, 0]
        self._good_for -= tokens
        return self._at_risk

    def observe(self, codes: Codes, tokens: int) -> None:
        """Count a step's `tokens`, and reset the latents that are active in its codes."""
        self.since_fired.add_(tokens).masked_fill_(codes.fired(), 0)

    def mask(self) -> Tensor:
        """(latents,): whether each latent is dead."""
        return self.since_fired >= self.threshold


def aux_reconstruction(pre: Tensor, latents: Tensor, W_dec: Tensor, aux_k: int) -> Tensor:
    """Decode each row's aux_k largest pre-activations (rows, latents), with no bias.

    Most of these few latents are active in every row, so dense products beat sparse ones.
    """
    kept = pre.detach()
    if len(latents) > aux_k:
        kept = selection.top_k(kept, aux_k).to_dense()
    return ops.decode_few(pre * (kept > 0), W_dec, latents)


def aux_loss(residual: Tensor, estimate: Tensor) -> Tensor:
    """SE(r − r̂) / SE(r − r̄) for residuals and their estimates, both (rows, slots, d)."""
    count = residual.shape[0] * residual.shape[1]
    spread = (residual - residual.mean((0, 1))).square().sum() / count
    error = nn.functional.mse_loss(estimate, residual, reduction="sum") / count
    return error / spread.clamp(min=1e-8)


def geometric_median(points: Tensor) -> Tensor:
    """Each slot's median (slots, d) of points (rows, slots, d), by Weiszfeld's iteration."""
    median = points.mean(0)
    for _ in range(100):
        weights = 1 / (points - median).norm(dim=-1, keepdim=True).clamp(min=1e-8)
        previous, median = median, (weights * points).sum(0) / weights.sum(0)
        if (median - previous).norm() < 1e-5:
            break
    return median
