"""Adam with loss scaling, projection, clipping and renormalisation, in two passes."""

from collections.abc import Collection, Mapping
from itertools import compress

import torch
from torch import Tensor, nn

from tempbench.errors import require
from tempbench.shard import ALONE, Shard
from tempbench.sparse import ops
from tempbench.sparse.kernels import Parameter, kernels_for

FIRST_SCALE, GROWTH_INTERVAL = 2.0**16, 2000


class FusedAdam:
    """Adam over a module's trainable parameters, whose `.grad` it owns from then on.

    The first pass measures the gradients, and the second does everything else. `constraints` is
    the result of `Dictionary.constraints`; a row there runs along a parameter's last axis.

    With `scale_loss`, a step whose gradients overflow is skipped and halves the loss scale, and
    2,000 good steps in a row double it. `moments` is the dtype of Adam's two moments: float32, or
    bfloat16 with stochastic rounding.

    The gradient's norm is that of all shards. `split` names the parameters that they divide.
    """

    def __init__(
        self,
        module: nn.Module,
        constraints: Mapping[Tensor, bool],
        scale_loss: bool = False,
        moments: torch.dtype = torch.float32,
        shard: Shard = ALONE,
        split: Collection[str] = (),
    ) -> None:
        self._scale_loss = scale_loss
        self._parameters: dict[str, Parameter] = {}
        for name, p in module.named_parameters():
            if not p.requires_grad or not p.numel():
                continue
            require(
                p.dtype == torch.float32,
                f"The parameter {name} is {p.dtype}, but weights are trained in float32. Call "
                ".float() on the dictionary; `precision` sets the dtype of the products.",
            )
            p.data = p.data.contiguous()  # the kernels walk rows in memory
            p.grad = torch.zeros_like(p)
            weight = p.detach().view(-1, p.shape[-1] if p.ndim else 1)
            self._parameters[name] = Parameter(
                source=p,
                weight=weight,
                grad=p.grad.view_as(weight),
                mean=torch.zeros_like(weight, dtype=moments),
                square=torch.zeros_like(weight, dtype=moments),
                project=constraints.get(p, False),
                normalise=p in constraints,
            )
        require(
            self._parameters,
            f"{type(module).__name__} has no parameter to train. Make its weights nn.Parameter, "
            "or call .requires_grad_() if it is frozen.",
        )
        require(
            set(constraints) <= set(module.parameters()),
            "constraints() must name the parameters themselves, not views or copies of them.",
        )
        self._shard = shard
        self._counted = [shard.leads or name in split for name in self._parameters]
        self._sources = {p.source for p in self._parameters.values()}
        self.scale = weight.new_tensor(FIRST_SCALE if scale_loss else 1.0)
        self._updates = weight.new_zeros((), dtype=torch.long)
        self._streak = weight.new_zeros((), dtype=torch.long)
        for name, parameter in self._parameters.items():
            self._parameters[name] = parameter._replace(updates=self._updates)

    def state(self) -> dict[str, Tensor]:
        """The optimiser's own tensors by name, for a checkpoint to save or to copy into."""
        state = {"scale": self.scale, "updates": self._updates, "streak": self._streak}
        for name, p in self._parameters.items():
            state |= {f"mean.{name}": p.mean, f"square.{name}": p.square}
        return state

    def backward(self, loss: Tensor) -> None:
        """Add the gradients of the scaled loss to the parameters' own."""
        with ops.accumulating(self._sources):
            loss.backward(self.scale.clone())

    def step(self, lr: float) -> Tensor:
        """Update the weights, clear the gradients, and return the norm before clipping."""
        kernels, unscale = kernels_for(self.scale), self.scale.reciprocal()
        measured = [kernels.measure(p, unscale) for p in self._parameters.values()]
        squares = kernels.squared_norm(list(compress(measured, self._counted)))
        norm = self._shard.sum(squares).sqrt()
        factors = kernels.factors(norm, unscale, self._updates, lr)
        for p, measures in zip(self._parameters.values(), measured, strict=True):
            kernels.update(p, measures, factors)
        if self._scale_loss:
            finite = norm.isfinite()
            self._streak.add_(1).mul_(finite)
            self.scale *= torch.where(finite, 1 + (self._streak == GROWTH_INTERVAL), 0.5)
            self._streak %= GROWTH_INTERVAL
        return norm
