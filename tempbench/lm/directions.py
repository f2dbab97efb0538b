"""From a dictionary's feature to what steering writes (appendix F.10)."""

from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import normalize

from tempbench.dictionaries import Dictionary, DictionaryConfig
from tempbench.errors import require

Mode = Literal["V0", "V1", "V2", "V4"]
"""V0 the mean slab, V1 the slabs in turn, V2 the slabs as a trailing window, V4 the pre-image."""


def check_feature(config: DictionaryConfig, feature: int, name: str = "The dictionary") -> None:
    count = config.n_latents
    require(feature in range(count), f"{name} has features 0 to {count - 1}, not {feature}.")


def slab_count(window: int, mode: Mode) -> int:
    """How many vectors `feature_slabs` gives."""
    return window if mode in ("V1", "V2") else 1


def pre_image(encoder: Tensor, feature: int) -> Tensor:
    """The shortest x that minimises ‖encoder · x − e_feature‖, for an encoder (latents, width)."""
    from scipy.sparse.linalg import lsqr  # slow to import, and only V4 needs it

    target = torch.zeros(len(encoder))
    target[feature] = 1
    solution = lsqr(encoder.float().cpu().numpy(), target.numpy(), atol=1e-7, btol=1e-7)[0]
    return torch.from_numpy(solution).float()


def feature_slabs(dictionary: Dictionary, feature: int, mode: Mode = "V0") -> Tensor:
    """The vectors that steer with a feature: (T, d) in modes V1 and V2, and otherwise (1, d).

    Each has norm 1/√T, or 1 if it is alone. Of several layers, the centre one is taken.
    """
    c = dictionary.config
    if mode == "V4":
        slots = pre_image(dictionary.encoder_rows(), feature)
    else:
        slots = dictionary.slabs()[feature].float().cpu()
    slabs = slots.reshape(c.window, c.n_layers, c.d_in)[:, c.n_layers // 2]
    return _scaled(slabs if mode in ("V1", "V2") else slabs.mean(0, keepdim=True))


def random_slabs(count: int, d: int, seed: int) -> Tensor:
    """Random vectors (count, d) for the control, with the norms of `feature_slabs`."""
    return _scaled(torch.randn(count, d, generator=torch.Generator().manual_seed(seed)))


def _scaled(slabs: Tensor) -> Tensor:
    return normalize(slabs).div(len(slabs) ** 0.5)
