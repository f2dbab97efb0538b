"""Which latents are alive: the one measure behind `status` and `eval core`."""

import torch
from torch import Tensor

from tempbench.activations.cache import Cache
from tempbench.dictionaries import Dictionary


@torch.no_grad()
def live_latents(dictionary: Dictionary, cache: Cache) -> Tensor:
    """(latents,): whether each fires on any window of the held-out sequences."""
    c = dictionary.config
    fired = torch.zeros(c.n_latents, dtype=torch.bool, device=dictionary.device)
    for row in cache.rows(held_out=True):
        if len(row.x) >= c.window:
            codes = dictionary.encode(row.x)
            real = ~row.is_bos.unfold(0, c.window, 1).any(1).to(fired.device)
            fired |= dictionary.shard.join(codes.where(real[codes.rows]).fired(), c.n_latents)
            if fired.all():
                break
    return fired
