"""Rules that turn pre-activations (rows, latents) into codes."""

from dataclasses import dataclass

from torch import Tensor

from tempbench.sparse.codes import Codes
from tempbench.sparse.kernels import kernels_for


def top_k(pre: Tensor, k: int) -> Codes:
    """Each row's k largest entries, then ReLU. The entries come k to a row, in order of rows."""
    values, indices = kernels_for(pre).largest(pre, k)
    return Codes.from_rows(indices, values, pre.shape[1])


def batch_top_k(pre: Tensor, k: int) -> Codes:
    """The k·rows largest entries of the whole batch, then ReLU."""
    values, places = kernels_for(pre).largest(pre.reshape(1, -1), k * len(pre))
    width = pre.shape[1]
    return Codes(places[0] // width, places[0] % width, values[0], tuple(pre.shape))


@dataclass(frozen=True)
class Largest:
    """`top_k`, or with `whole_batch` `batch_top_k`, as a rule to pass to `ops.encode`.

    Since this rule says what it will keep, a CPU can skip most of the fp32 product.
    """

    k: int
    whole_batch: bool = False

    def __call__(self, pre: Tensor) -> Codes:
        return batch_top_k(pre, self.k) if self.whole_batch else top_k(pre, self.k)


def above(pre: Tensor, threshold: Tensor) -> Codes:
    """The entries above a threshold of zero or more: a scalar, or one for each latent."""
    rows, indices = (pre.float() > threshold).nonzero(as_tuple=True)
    return Codes(rows, indices, pre[rows, indices], tuple(pre.shape))
