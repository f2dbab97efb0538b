"""Compares a GPU's kernels with plain PyTorch on a CPU, on a small case."""

import torch
from torch import Tensor

from tempbench.sparse.codes import Codes
from tempbench.sparse.kernels import PLAIN, Block, Kernels, Parameter

ROWS, LATENTS, WIDTH = 3, 400, 272
"""Sparse enough for the sparse products, and wider than one of their tiles."""
LONG_ROW = 2064
"""Wider than one block of the update."""


def _products(kernels: Kernels, device: torch.device) -> dict[str, Tensor]:
    generator = torch.Generator().manual_seed(0)
    weight, grad = torch.randn(2, LATENTS, WIDTH, generator=generator).to(device)
    signal, pre = (torch.randn(ROWS, n, generator=generator).to(device) for n in (WIDTH, LATENTS))
    pre[:, 0] = 9  # so that the rows share a latent
    values, indices = kernels.largest(pre, 3)
    codes = Codes.from_rows(indices, values, LATENTS)
    dots = kernels.spread(codes, signal, grad, Block(), weight)
    assert dots is not None
    return {
        "selection": codes.to_dense(),
        "decoding": kernels.combine(codes, weight, Block()),
        "weight gradient": grad,
        "code gradient": Codes(codes.rows, codes.indices, dots, codes.shape).to_dense(),
    }


def _step(kernels: Kernels, device: torch.device, moments: torch.dtype) -> dict[str, Tensor]:
    generator = torch.Generator().manual_seed(0)
    weight, grad, mean, square = torch.randn(4, ROWS, LONG_ROW, generator=generator).to(device)
    source = torch.nn.Parameter(torch.nn.functional.normalize(weight))
    tensors = source.detach(), grad, mean.to(moments), square.abs().to(moments)
    p = Parameter(source, *tensors, True, True, torch.tensor(7, device=device))
    factors = torch.tensor([0.25, 0.5, 1e-2, 3.0, 1.0], device=device)
    with torch.autocast(device.type, torch.float16):
        kernels.operand(source)
        measured = kernels.measure(p, factors[0])
        kernels.update(p, measured, factors)
        copy = kernels.operand(source).detach().half()
    return {
        "gradient norm": measured,
        "update": p.weight,
        "cleared gradient": p.grad,
        "moments": torch.stack([p.mean, p.square]),
        "half-precision copy": copy,
    }


def first_difference(kernels: Kernels, device: torch.device) -> str | None:
    """The name of the first result that these kernels get wrong on this device, if any."""
    cpu = torch.device("cpu")
    with torch.inference_mode(False), torch.no_grad(), torch.autocast(device.type, enabled=False):
        pairs = [(_products(kernels, device), _products(PLAIN, cpu))]
        for moments in (torch.float32, torch.bfloat16):
            pairs.append((_step(kernels, device, moments), _step(PLAIN, cpu, moments)))
    for results, expected in pairs:
        for name, result in results.items():
            # One unit in the last place of a 16-bit number, and room for TF32 in the others.
            tolerance = 1e-2 if result.dtype == torch.bfloat16 else 3e-3
            error = (result.cpu().float() - expected[name].float()).abs().max()
            if not error <= tolerance * expected[name].float().abs().max():
                return name
    return None
