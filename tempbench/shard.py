"""One process's share of a dictionary's latents, and the exchanges that make up for the rest.

Every process sees the same batch and computes the same loss. It encodes with its own latents,
keeps those that win against all the others' (`largest`), and decodes them into a part of the
reconstruction (`sum`). Backward, its own weights then get their whole gradient with no exchange.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Generator, Tensor, distributed
from torch.nn.functional import pad

from tempbench.files import PIECE_BYTES
from tempbench.processes import connect, talking
from tempbench.sparse import Codes, ops, selection


class _Shared(ops.Op):
    @staticmethod
    def forward(ctx: Any, x: Tensor, shard: "Shard") -> Tensor:
        ctx.shard = shard
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.shard.sum(grads[0].clone()), None


@dataclass(frozen=True)
class Shard:
    """The latents index, index + count, index + 2·count and so on, which it numbers from 0.

    They interleave so that a Matryoshka group, or any other range of latents, is shared evenly.
    A method that exchanges something must be called by every process. With a count of 1, none does.
    """

    index: int = 0
    count: int = 1

    @property
    def leads(self) -> bool:
        """Whether this is the first process, which alone writes files."""
        return self.index == 0

    def size(self, latents: int) -> int:
        """How many of the dictionary's first `latents` latents this process holds."""
        return len(range(self.index, latents, self.count))

    def own(self, whole: Tensor) -> Tensor:
        """This process's rows of a tensor (latents, ...)."""
        return whole[self.index :: self.count]

    def pieces(self, latents: int, latent_bytes: int) -> list[slice]:
        """Cut the latents into ranges of bounded size, each of which starts with process 0."""
        step = self.count * max(1, PIECE_BYTES // (self.count * latent_bytes))
        return [slice(a, min(a + step, latents)) for a in range(0, latents, step)]

    def within(self, latents: slice) -> slice:
        """This process's part of a range of the dictionary's latents, in its own numbers."""
        return slice(self.size(latents.start), self.size(latents.stop))

    def uniform(self, latents: int, width: int, bound: float, generator: Generator) -> Tensor:
        """This process's rows of one draw (latents, width) on ±bound, which is never held whole."""
        own = torch.empty(self.size(latents), width)
        if self.count == 1:
            return own.uniform_(-bound, bound, generator=generator)
        for piece in self.pieces(latents, 4 * width):
            draw = torch.empty(piece.stop - piece.start, width)
            own[self.within(piece)] = self.own(draw.uniform_(-bound, bound, generator=generator))
        return own

    def sum(self, part: Tensor) -> Tensor:
        """The sum of every process's `part`, which it overwrites, for a use that they all share."""
        if self.count > 1:
            part = (part.float() if part.is_floating_point() else part).contiguous()
            with talking():
                distributed.all_reduce(part.detach())  # each part's gradient is that of the sum
        return part

    def shared(self, x: Tensor) -> Tensor:
        """Mark an x that is alike in all processes, where each uses it with its own latents.

        Its gradient from that use is then summed over the processes.
        """
        result: Tensor = _Shared.apply(x, self) if self.count > 1 else x
        return result

    def gather(self, x: Tensor) -> Tensor:
        """Every process's x, as (count, ...), with no gradient."""
        if self.count == 1:
            return x.detach()[None]
        everyone = x.new_empty(self.count, *x.shape)
        with talking():
            distributed.all_gather(list(everyone), x.detach().contiguous())
        return everyone

    def join(self, own: Tensor, latents: int) -> Tensor:
        """A value for each of the dictionary's latents (latents,), from each process's own."""
        most = -(-latents // self.count)
        return self.gather(pad(own, (0, most - len(own)))).T.flatten()[:latents]

    def largest(self, candidates: Codes, k: int, whole_batch: bool = False) -> Codes:
        """Zero the candidates that are not among the k largest of their row in all processes.

        `candidates` are this process's own k largest of each row, or all if it has fewer latents.
        With `whole_batch`, they and the result are the k·rows largest of the batch instead.
        """
        if self.count == 1:
            return candidates
        rows, k = (1, k * candidates.n_rows) if whole_batch else (candidates.n_rows, k)
        own = candidates.values.detach().float().view(rows, -1)
        everyone = self.gather(pad(own, (0, k - own.shape[1]))).transpose(0, 1).flatten(1)
        # Every process ranks the same values in the same order, so they settle ties alike.
        winners = everyone.topk(k, sorted=False).indices
        won = torch.zeros_like(everyone, dtype=torch.bool).scatter_(1, winners, True)
        kept = won[:, self.index * k :][:, : own.shape[1]]
        return replace(candidates, values=candidates.values * kept.flatten())

    def top_k(self, pre: Tensor, k: int) -> Codes:
        """This process's part of `selection.top_k`, from pre-activations (rows, own latents)."""
        return self.largest(selection.top_k(pre, min(k, pre.shape[1])), k)

    def totals(self, *numbers: int) -> list[int]:
        """Each number summed over the processes. They travel between hosts, so no GPU waits."""
        if self.count == 1:
            return list(numbers)
        sums = torch.tensor(numbers, dtype=torch.long)
        with talking():
            distributed.all_reduce(sums, group=connect().host)
        return sums.tolist()

    def any(self, flag: bool) -> bool:
        """Whether the flag is true in any process."""
        return self.totals(flag)[0] > 0

    def broadcast(self, x: Tensor, source: int) -> None:
        """Overwrite a contiguous CPU tensor with that of the process `source`."""
        if self.count > 1:
            with talking():
                distributed.broadcast(x.view(torch.uint8), source, connect().host)

    def collect(self, own: Tensor, latents: int) -> Tensor:
        """Send rows (own latents, n) to the first process, which gets (latents, n) on its CPU.

        The others get a tensor with no rows.
        """
        most = -(-latents // self.count)
        sent = pad(own.cpu(), (0, 0, 0, most - len(own))).view(torch.uint8)
        parts = sent.new_empty(self.count, most if self.leads else 0, sent.shape[1])
        with talking():
            distributed.gather(sent, list(parts) if self.leads else None, 0, connect().host)
        return parts.transpose(0, 1).flatten(0, 1)[:latents].view(own.dtype)


ALONE = Shard()
"""The share of a process that holds every latent."""
