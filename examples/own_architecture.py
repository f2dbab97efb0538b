"""Train an architecture of your own and put it on the leaderboard, with no edit to TempBench.

python examples/own_architecture.py [STEPS]
"""

import sys
from functools import partial
from typing import Any

import torch
from torch import Generator, Tensor, nn

import tempbench
from tempbench.sparse import Codes, ops, selection


class Smoother(tempbench.Dictionary):
    """A TopK SAE of a learned weighted mean of the window, which it writes back to every slot."""

    def __init__(self, config: tempbench.DictionaryConfig, generator: Generator) -> None:
        super().__init__()
        self.config = config
        atoms = nn.functional.normalize(torch.randn(config.d_sae, config.d_in, generator=generator))
        self.W_enc, self.W_dec = nn.Parameter(atoms.clone()), nn.Parameter(atoms)
        self.b_enc = nn.Parameter(torch.zeros(config.d_sae))
        self.b_dec = nn.Parameter(torch.zeros(config.d_in))
        self.mix = nn.Parameter(torch.zeros(config.slots))

    def encode_windows(self, windows: Tensor) -> Codes:
        mean = self.mix.softmax(0) @ windows - self.b_dec
        top_k = partial(selection.top_k, k=self.config.budget)
        return ops.encode(mean, self.W_enc, self.b_enc, top_k)[0]

    def decode_windows(self, codes: Codes) -> Tensor:
        decoded = ops.decode(codes, self.W_dec) + self.b_dec
        return decoded[:, None].expand(-1, self.config.slots, -1)

    def constraints(self) -> dict[Tensor, bool]:
        return {self.W_dec: True}  # the trainer keeps each atom at unit norm


steps = int(sys.argv[1]) if len(sys.argv) > 1 else 3000
bench = tempbench.Bench()
cache = bench.cache("denoising")
sizes: dict[str, Any] = {"k_win": 10, "window": 3, "steps": steps, "lr": 3e-3, "warmup_steps": 100}
mine = bench.train(Smoother, name="smoother", cache=cache, **sizes)
theirs = bench.train(["topk", "txc-base"], cache=cache, **sizes)
print(bench.eval("denoising", [mine, theirs]))
