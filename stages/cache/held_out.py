"""Which documents of a corpus are held out. Copies and near-copies fall on the same side."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from tempbench.metrics.copies import LONG, linked, near_copy_keys, oversized_last, wording

CHARACTERS_PER_TOKEN = 16


def opening(text: str, context: int) -> str:
    """The part of a document that is compared with others: well over `context` tokens."""
    return text[: max(CHARACTERS_PER_TOKEN * context, 8 * LONG)]


def _head(text: str) -> int:
    """A hash that near-copies share. It differs between processes, so it is never stored."""
    return hash(wording(text[: 4 * LONG])[:LONG])


def copy_sets(digests: Sequence[int], openings: Callable[[], Iterable[str]]) -> list[int]:
    """For each document, the first one that has the same first tokens or is its near-copy.

    Only the openings that start like another are held in memory.
    """
    heads = [_head(text) for text in openings()]
    counts = Counter(heads)
    alike = {i: text for i, text in enumerate(openings()) if counts[heads[i]] > 1}
    keys = dict(zip(alike, near_copy_keys(alike.values()), strict=True))
    return linked(digests, [keys.get(i) for i in range(len(digests))])


def may_move(texts: Iterable[str], context: int, share: float) -> bool:
    """Whether copies may change the split from that by hashes alone. Nothing is tokenised.

    That takes near-copies that are not exact, or too many documents that start alike.
    """
    spellings: dict[int, int] = {}
    starts: Counter[int] = Counter()
    for text in texts:
        if spellings.setdefault(_head(text), hash(text)) != hash(text):
            return True
        starts[hash(text[: context // 4])] += 1
    return max(starts.values(), default=0) > max(1, share * starts.total())


def _lowest(order: Sequence[int], share: float) -> set[int]:
    return set(order[: min(max(round(share * len(order)), 1), len(order) - 1)])


def by_hashes(digests: Sequence[int], share: float) -> list[bool]:
    """Whether each document is among the `share` whose first tokens have the lowest hashes."""
    chosen = _lowest(sorted(set(digests)), share)
    return [digest in chosen for digest in digests]


def by_copies(digests: Sequence[int], copies: Sequence[int], share: float) -> list[bool]:
    """The same for whole sets of copies. `copies` gives the first document of each one's set."""
    sizes = Counter(copies)
    chosen = _lowest(oversized_last(sorted(sizes, key=digests.__getitem__), sizes, share), share)
    return [first in chosen for first in copies]
