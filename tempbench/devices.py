"""Where work runs, and in which precision."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Literal

import torch
from torch import Tensor

Precision = Literal["auto", "fp32", "bf16", "fp16"]
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_tenants: list[Callable[[], object]] = []


def make_room(release: Callable[[], object] | None = None) -> None:
    """Unload the language model that is in memory, since it may not fit beside what comes next.

    A model that takes its place gives the function that will `release` it in turn.
    """
    while _tenants:
        _tenants.pop()()
    _tenants.extend(filter(None, [release]))


def default_device() -> torch.device:
    """The device that Accelerate gives this process, except Apple's, which lacks float64."""
    from accelerate import PartialState  # it takes a second, which loading a dictionary can spare

    device = torch.device(PartialState().device)
    return torch.device("cpu") if device.type == "mps" else device


@contextmanager
def threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy from the CPU. Only from pinned memory does the host not wait for a GPU."""
    pinned = tensor.pin_memory() if device.type == "cuda" else tensor
    return pinned.to(device, non_blocking=True)


def describe(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


def resolve_precision(precision: Precision, device: torch.device) -> str:
    """`auto` is bf16 on a GPU that has it in hardware, fp16 on other GPUs, else fp32."""
    if precision != "auto":
        return precision
    if device.type != "cuda":
        return "fp32"
    return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
