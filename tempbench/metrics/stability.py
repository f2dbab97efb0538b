"""How many of a dictionary's atoms another dictionary also finds."""

import torch
from scipy import sparse
from scipy.sparse.csgraph import maximum_bipartite_matching
from torch import Tensor
from torch.nn.functional import normalize

COSINE = 0.7
"""Two atoms are the same from this cosine on."""
CHUNK_ATOMS = 2048


def _unit(atoms: Tensor) -> Tensor:
    return normalize(atoms.float().flatten(1)).view(atoms.shape)


def _alike(first: Tensor, second: Tensor) -> sparse.csr_array:
    """(n, m): which pairs of unit atoms (n or m, positions, width) match at some shift."""
    positions = first.shape[1]
    alike = torch.zeros(len(first), len(second), dtype=torch.bool, device=first.device)
    for shift in range(1 - positions, positions):
        ours = first[:, max(shift, 0) : positions + min(shift, 0)]
        theirs = second[:, max(-shift, 0) : positions + min(-shift, 0)]
        alike |= ours.flatten(1) @ theirs.flatten(1).T >= COSINE
    return sparse.csr_array(alike.cpu().numpy())


def matched_share(atoms: Tensor, others: Tensor) -> float:
    """The share of `atoms` that a largest one-to-one matching pairs with one of `others`.

    Both are (atoms, positions, width). A pair may be shifted against each other along positions.
    What a shift moves out of the window still counts towards an atom's norm, so a fragment does
    not match the whole. With no atoms the share is NaN.
    """
    if not len(atoms):
        return float("nan")
    if not len(others):
        return 0.0
    blocks = [
        [_alike(ours, _unit(theirs)) for theirs in others.split(CHUNK_ATOMS)]
        for ours in map(_unit, atoms.split(CHUNK_ATOMS))
    ]
    partners = maximum_bipartite_matching(sparse.block_array(blocks, format="csr"), "column")
    return float((partners >= 0).mean())
