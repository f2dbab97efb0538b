"""Gives the rivals and the floor the quickest fp32 product that this CPU has.

PyTorch's own is MKL, which on AMD processors is slower than oneDNN and NumPy's OpenBLAS. Without
this, a part of each ratio would come from the library alone.
"""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

Product = Callable[[Tensor, Tensor, Tensor | None], Tensor]


def _torch(a: Tensor, b: Tensor, out: Tensor | None) -> Tensor:
    return torch.mm(a, b, out=out)


def _onednn(a: Tensor, b: Tensor, _: Tensor | None) -> Tensor:
    result: Tensor = torch.ops.mkldnn._linear_pointwise(a, b.T, None, "none", [], "")
    return result


def _numpy(a: Tensor, b: Tensor, out: Tensor | None) -> Tensor:
    out = a.new_empty(len(a), b.shape[1]) if out is None else out
    np.matmul(a.detach().numpy(), b.detach().numpy(), out=out.numpy())
    return out


LIBRARIES: dict[str, Product] = {"PyTorch": _torch, "NumPy": _numpy}
if torch.backends.mkldnn.is_available():
    LIBRARIES["oneDNN"] = _onednn
_quickest: dict[object, Product] = {}


def timings(a: Tensor, b: Tensor, out: Tensor | None = None) -> dict[str, float]:
    """The milliseconds that each library takes for a · b, as the better of two tries."""
    times = dict.fromkeys(LIBRARIES, float("inf"))
    for _ in range(2):
        for name, product in LIBRARIES.items():
            start = time.perf_counter()
            product(a, b, out)
            times[name] = min(times[name], 1000 * (time.perf_counter() - start))
    return times


class BestProduct(TorchDispatchMode):
    """In this block, each large fp32 product on a CPU goes to the library that is best for it."""

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op not in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default) or kwargs:
            return op(*args, **kwargs or {})
        *bias, a, b = args
        if a.dtype != torch.float32 or not a.is_cpu or len(a) * b.numel() < 1 << 28:
            return op(*args)
        key = a.shape, a.stride(), b.shape, b.stride()
        if key not in _quickest:
            times = timings(a, b)
            _quickest[key] = LIBRARIES[min(times, key=times.__getitem__)]
        if _quickest[key] is _torch:
            return op(*args)
        result = _quickest[key](a, b, None)
        return result.add_(bias[0]) if bias else result
