"""Adam with loss scaling, projection, clipping and renormalisation, in two passes."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from tempbench.sparse.kernels import BETA1, BETA2, Parameter, kernels_for

MAX_NORM = 1.0
FIRST_SCALE, GROWTH_INTERVAL = 2.0**16, 2000


class FusedAdam:
    """The first pass measures the gradients, and the second does everything else.

    With `scale_loss`, a step whose gradients overflow is skipped and halves the loss scale, and
    2,000 good steps in a row double it.
    """

    def __init__(
        self, module: nn.Module, constraints: Mapping[Tensor, bool], scale_loss: bool = False
    ) -> None:
        self._scale_loss = scale_loss
        self._parameters: dict[str, Parameter] = {}
        for name, p in module.named_parameters():
            if p.requires_grad:
                p.grad = torch.zeros_like(p)
                weight = p.detach().view(-1, p.shape[-1])
                moments = torch.zeros_like(weight), torch.zeros_like(weight)
                limits = constraints.get(p, False), p in constraints
                self._parameters[name] = Parameter(
                    p, weight, p.grad.view_as(weight), *moments, *limits
                )
        self.scale = weight.new_tensor(FIRST_SCALE if scale_loss else 1.0)
        self._updates = weight.new_zeros((), dtype=torch.long)
        self._streak = weight.new_zeros((), dtype=torch.long)

    def state(self) -> dict[str, Tensor]:
        """The live tensors: save them, or copy into them."""
        state = {"scale": self.scale, "updates": self._updates, "streak": self._streak}
        for name, p in self._parameters.items():
            state |= {f"mean.{name}": p.mean, f"square.{name}": p.square}
        return state

    def step(self, lr: float) -> Tensor:
        """Update the weights, clear the gradients, and return the norm before clipping."""
        kernels, unscale = kernels_for(self.scale), 1 / self.scale
        measured = [kernels.measure(p, unscale) for p in self._parameters.values()]
        squares, along = torch.cat(measured, 1)
        norm: Tensor = (squares - along.square()).clamp(min=0).sum().sqrt()
        finite = norm.isfinite()
        self._updates += finite
        count = self._updates.clamp(min=1).double()
        rate, correction = lr / (1 - BETA1**count), (1 - BETA2**count).rsqrt()
        clip = (MAX_NORM / (norm + 1e-6)).clamp(max=1)
        factors = torch.stack([unscale, clip, rate, correction, finite]).to(norm.dtype)
        for p, measures in zip(self._parameters.values(), measured, strict=True):
            kernels.update(p, measures, factors)
        if self._scale_loss:
            self._streak.add_(1).mul_(finite)
            self.scale *= torch.where(finite, 1 + (self._streak == GROWTH_INTERVAL), 0.5)
            self._streak %= GROWTH_INTERVAL
        return norm
