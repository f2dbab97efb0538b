"""The contrastive loss that T-SAE and TXC-pro share."""

from dataclasses import replace

import torch
from torch import Tensor

from tempbench.sparse import Codes, ops


def unit_rows(codes: Codes) -> Codes:
    squares = codes.values.new_zeros(codes.n_rows).index_add(0, codes.rows, codes.values.square())
    norms = squares.clamp(min=1e-16).sqrt()
    return replace(codes, values=codes.values / norms.index_select(0, codes.rows))


def info_nce(anchors: Codes, partners: Codes) -> Tensor:
    """Symmetric InfoNCE at temperature 1: row i of each side should pick row i of the other."""
    transposed = Codes(partners.indices, partners.rows, partners.values, partners.shape[::-1])
    logits = ops.decode(anchors, transposed.to_dense())
    matched = torch.arange(len(logits), device=logits.device)
    by_row = torch.nn.functional.cross_entropy(logits, matched)
    by_column = -logits.log_softmax(0).diagonal().mean()
    return (by_row + by_column) / 2
