"""Five labels that a tokenizer can compute for any text, so that `tokens` needs no file.

Each is a function of a sequence's tokens up to and including the labelled one. A sequence that
starts in the middle of a document is read as the model reads it, with nothing before it.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tempbench.activations.cache import Cache
from tempbench.errors import require
from tempbench.evals.labelled_tokens import LabelledTokens
from tempbench.lm.tokens import pieces
from tempbench.metrics.copies import joined_groups, near_copy_keys

VERSION = 1
TASKS = ("inside quotes", "inside brackets", "repeated pair", "word continues", "novelty")
NOVELTY_TOKENS = 16
OPENERS = {")": "(", "]": "[", "}": "{"}
BEFORE_CLOSING_QUOTE = ".,;!?…)]}%'’"


def inside_quotes(texts: Sequence[str]) -> Iterator[bool]:
    """For each token's text, whether a double quotation is open after its last character.

    So an opening mark is inside and a closing mark is outside. “ opens and ” closes. A straight "
    closes an open quotation. Otherwise it opens one, unless it directly follows a letter, a digit
    or one of . , ; ! ? … ) ] } % ' ’, where it is an inch mark or ends a quotation that began
    before the sequence. A line break closes a quotation. Single quotes and apostrophes never count.
    """
    is_open, previous = False, " "
    for text in texts:
        for character in text:
            if character == '"':
                is_open = not (is_open or previous.isalnum() or previous in BEFORE_CLOSING_QUOTE)
            elif character in "“”\n":
                is_open = character == "“"
            previous = character
        yield is_open


def inside_brackets(texts: Sequence[str]) -> Iterator[bool]:
    """For each token's text, whether a (, [ or { is open after its last character.

    Brackets nest. A closing one closes the latest open bracket of its kind and all opened since,
    and is ignored if there is none, as in "1)". One that is never closed stays open to the end.
    """
    stack: list[str] = []
    for text in texts:
        for character in text:
            if character in OPENERS.values():
                stack.append(character)
            elif OPENERS.get(character) in stack:
                while stack.pop() != OPENERS[character]:
                    pass
        yield bool(stack)


def repeated_pair(ids: Sequence[int]) -> Iterator[bool]:
    """For each token, whether it has followed the same token before, earlier in the sequence."""
    seen = set()
    for pair in pairwise([None, *ids]):
        yield pair in seen
        seen.add(pair)


def word_continues(texts: Sequence[str]) -> Iterator[bool]:
    """For each token's text, whether it starts with a letter or digit that directly follows one.

    The texts are decoded ones, so neither ▁ nor Ġ appears in them. A character of several bytes
    belongs to the token that completes it, and a token that completes none is negative.
    """
    previous = ""
    for text in texts:
        yield previous.isalnum() and text[:1].isalnum()
        previous = text[-1:] or previous


def novelty(sequences: Sequence[Sequence[int]]) -> list[NDArray[np.bool_]]:
    """For each token, whether more of the last 16 are new to the sequence than is usual there.

    A token is new if its id has not occurred before. The last 16 include the token itself, and
    are fewer at the start. The count must be strictly above its median at that position, over
    all the sequences that reach it, so that the position alone says little about the label.
    """
    counts = np.full((len(sequences), max(map(len, sequences))), np.nan)
    for row, ids in zip(counts, sequences, strict=True):
        is_new = np.zeros(len(ids))
        is_new[np.unique(ids, return_index=True)[1]] = 1
        row[: len(ids)] = np.convolve(is_new, np.ones(NOVELTY_TOKENS))[: len(ids)]
    above = counts > np.nanmedian(counts, axis=0)
    return [row[: len(ids)] for row, ids in zip(above, sequences, strict=True)]


def computed_labels(sequences: Sequence[Sequence[int]], tokenizer: Any) -> list[NDArray[np.bool_]]:
    """For each sequence of token ids, its labels (positions, 5) in the order of TASKS.

    A special token, such as BOS, is read as a line break.
    """
    special, labels = set(tokenizer.all_special_ids), []
    for ids, is_novel in zip(sequences, novelty(sequences), strict=True):
        spelled = zip(ids, pieces(tokenizer, ids), strict=True)
        texts = ["\n" if token in special else text for token, text in spelled]
        columns = (
            inside_quotes(texts),
            inside_brackets(texts),
            repeated_pair(ids),
            word_continues(texts),
            is_novel,
        )
        labels.append(np.array([list(column) for column in columns], bool).T)
    return labels


def label_held_out(cache: Cache, tokenizer: Any, name: str = "the held-out text") -> LabelledTokens:
    """The computed labels on a text cache's held-out sequences. It reads no activations.

    A document's sequences form one group, together with those of its near-copies.
    """
    sequences, rows = [], []
    openings: dict[int, tuple[int, ...]] = {}
    for shard in cache.each_shard():
        index = shard.index
        for i in index.held_out.nonzero()[:, 0].tolist():
            stored = index.token_ids[index.offsets[i] : index.offsets[i + 1]]
            ids, row = (int(index.first_ids[i]), *stored.tolist()), int(index.row_ids[i])
            openings.setdefault(row, ids)
            sequences.append(ids)
            rows.append(row)
    require(sequences, "The cache holds out no text. Make one with `tempbench cache`.")
    texts = (tokenizer.decode(list(ids), skip_special_tokens=True) for ids in openings.values())
    copies = near_copy_keys(texts)
    joined = dict(zip(openings, joined_groups(name, list(openings), copies), strict=True))
    groups = [joined[row] for row in rows]
    labels = [own[1:] for own in computed_labels(sequences, tokenizer)]  # position 0 is not stored
    return LabelledTokens(
        cache, labels, TASKS, groups, name, held_out_only=True, spell=partial(pieces, tokenizer)
    )
