"""Filling the blanks of a reply with whichever allowed text the model finds likeliest."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from tempbench.errors import require
from tempbench.lm.generation import forward
from tempbench.lm.model import LanguageModel


class Chooser:
    """Scores continuations of one prompt, which it reads only once."""

    def __init__(self, lm: LanguageModel, prompt: Sequence[int]) -> None:
        self._lm = lm
        self.length = 0
        self._cache: Any = None
        self._read(prompt)

    def _ids(self, text: str) -> list[int]:
        return list(self._lm.tokenizer(text, add_special_tokens=False)["input_ids"])

    @torch.no_grad()
    def _read(self, ids: Sequence[int]) -> None:
        if ids:
            batch = torch.tensor([ids], device=self._lm.device)
            logits, self._cache = forward(self._lm, batch, self._cache, logits_to_keep=1)
            self._next = logits[:, -1:]
            self.length += len(ids)

    @torch.no_grad()
    def log_likelihoods(self, options: Sequence[Sequence[int]]) -> Tensor:
        """The log-probability (options,) that each sequence of token ids comes next."""
        cache = deepcopy(self._cache)
        ids = pad_sequence([torch.tensor(o) for o in options], True, -1).to(self._lm.device)
        cache.batch_repeat_interleave(len(options))
        later = forward(self._lm, ids.clamp(min=0), cache)[0][:, :-1]
        logits = torch.cat([self._next.expand(len(options), -1, -1), later], 1).float()
        chosen = logits.log_softmax(-1).gather(2, ids.clamp(min=0)[..., None])[..., 0]
        return chosen.where(ids >= 0, 0).sum(1)

    def fill(self, texts: Sequence[str], options: Sequence[Sequence[str]]) -> str:
        """Build the reply: `texts[0]`, a choice from `options[0]`, `texts[1]`, and so on.

        An option is scored with the text after it, or the end of the turn. Otherwise 100 could
        never beat 10, which it starts with.
        """
        reply = texts[0].rstrip(" ")
        eos = self._lm.tokenizer.eos_token_id
        self._read(self._ids(reply))
        for i, own in enumerate(options):
            # A tokenizer joins a space to the word that follows it.
            space = " " if texts[i].endswith(" ") else ""
            pieces = [space + option + texts[i + 1].rstrip(" ") for option in own]
            ending = [eos] if i == len(options) - 1 and not texts[-1] else []
            scores = self.log_likelihoods([self._ids(piece) + ending for piece in pieces])
            require(scores.isfinite().any(), f"{self._lm.source.name} gave NaN or infinity.")
            best = pieces[int(scores.argmax())]
            self._read(self._ids(best))
            reply += best
        return reply
