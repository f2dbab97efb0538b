"""A TopK training step in SAELens and in sparsify, with each one's own defaults.

Neither has a temporal crosscoder, so they get the window as one long vector.
"""

import os
from collections.abc import Callable

import torch
from torch import Tensor

from tempbench.devices import default_device

Maker = Callable[[int, int, int, torch.autocast], Callable[[Tensor], object]]


def saelens(width: int, d_sae: int, k: int, autocast: torch.autocast) -> Callable[[Tensor], object]:
    from sae_lens import TopKTrainingSAE, TopKTrainingSAEConfig
    from sae_lens.config import SAETrainerConfig
    from sae_lens.training.sae_trainer import SAETrainer

    device = str(default_device())
    sae = TopKTrainingSAE(TopKTrainingSAEConfig(d_in=width, d_sae=d_sae, k=k, device=device))
    half = autocast.fast_dtype != torch.float32
    config = SAETrainerConfig(
        total_training_samples=10**9,
        lr_end=0.0,
        train_batch_size_samples=1024,
        device=device,
        autocast=half,
    )
    step: Callable[[Tensor], object] = SAETrainer(cfg=config, sae=sae, data_provider=iter(())).step
    return step


def sparsify(
    width: int, d_sae: int, k: int, autocast: torch.autocast
) -> Callable[[Tensor], object]:
    """Its trainer runs the language model too, so this is the rest of that trainer's loop."""
    device = default_device()
    if device.type == "cpu":
        os.environ["SPARSIFY_DISABLE_TRITON"] = "1"
    from sparsify import SparseCoder, SparseCoderConfig

    sae = SparseCoder(width, SparseCoderConfig(num_latents=d_sae, k=k), device)
    adam = torch.optim.Adam(sae.parameters())

    def step(x: Tensor) -> None:
        sae.set_decoder_norm_to_unit_norm()
        with autocast:
            loss = sae(x).fvu
        loss.backward()
        sae.remove_gradient_parallel_to_decoder_directions()
        adam.step()
        adam.zero_grad()

    return step


PEERS: dict[str, tuple[str, Maker]] = {
    "SAELens": ("sae_lens", saelens),
    "sparsify": ("sparsify", sparsify),
}
