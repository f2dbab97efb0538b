"""What dictionaries with one encoder matrix and one decoder matrix share."""

from abc import abstractmethod

from torch import Tensor

from tempbench.dictionaries.base import Dictionary
from tempbench.sparse import Codes, ops


class LinearDictionary(Dictionary):
    """With the slots of a window concatenated into x,

        z = select(x · W_encᵀ + b_enc)      x̂ = z · W_dec + b_dec

    Both matrices are (d_sae, slots · d_in), so an atom is a row.
    """

    W_enc: Tensor
    W_dec: Tensor
    b_enc: Tensor
    b_dec: Tensor

    @abstractmethod
    def _input(self, windows: Tensor) -> Tensor:
        """What the encoder matrix reads (n, slots · d_in), from windows (n, slots, d_in)."""

    @abstractmethod
    def _select(self, pre: Tensor) -> Codes:
        """The codes at inference, from pre-activations (n, latents)."""

    def encode_windows(self, windows: Tensor) -> Codes:
        return ops.encode(self._input(windows), self.W_enc, self.b_enc, self._select)[0]

    def decode_windows(self, codes: Codes) -> Tensor:
        x_hat = self.shard.sum(ops.decode(codes, self.W_dec)) + self.b_dec.flatten()
        return x_hat.view(-1, self.config.slots, self.config.d_in)

    def slabs(self) -> Tensor:
        return self.W_dec.detach().view(-1, self.config.slots, self.config.d_in)
