"""Remembers which cards have recently read how much of a prompt. It keeps hashes, never text."""

from collections import OrderedDict

from tokenroom_bridge.boxes.card import Card
from tokenroom_bridge.jobs.request import Prefixes

_MOST_PREFIXES = 16384
_CARDS_PER_PREFIX = 8
_KEPT_FOR_JOBS = 256  # on one card; a smaller cache in its engine shows in `cache_hit_rate`


class PrefixCache:
    def __init__(self) -> None:
        self._readers: OrderedDict[int, dict[Card, int]] = OrderedDict()
        """For each prefix: the cards that read it, each with its `started` at that time."""

    def __len__(self) -> int:
        return len(self._readers)

    def shares(self, prefixes: Prefixes) -> dict[Card, float]:
        """Return the share of this prompt that each card should have in its cache."""
        shares: dict[Card, float] = {}
        for prefix, length in reversed(prefixes):
            for card, read_at in self._readers.get(prefix, {}).items():
                if card not in shares and _still_has(card, read_at):
                    shares[card] = length / prefixes[-1][1]
        return shares

    def note(self, card: Card, prefixes: Prefixes) -> None:
        """Record that a card reads a prompt."""
        for prefix in worth_noting(prefixes):
            readers = self._readers.pop(prefix, {})
            readers.pop(card, None)
            readers[card] = card.started
            if len(readers) > _CARDS_PER_PREFIX:
                del readers[next(iter(readers))]
            self._readers[prefix] = readers
        while len(self) > _MOST_PREFIXES or self._oldest_is_stale():
            self._readers.popitem(last=False)

    def _oldest_is_stale(self) -> bool:
        readers = next(iter(self._readers.values()), None)
        return readers is not None and not any(map(_still_has, readers, readers.values()))


def worth_noting(prefixes: Prefixes) -> list[int]:
    """Return some of the hashes: the last, which a follow-up shares, and those at powers of two."""
    return [
        prefix
        for index, (prefix, _) in enumerate(prefixes)
        if index >= len(prefixes) - 3 or not index & (index - 1)
    ]


def _still_has(card: Card, read_at: int) -> bool:
    return read_at > max(card.started - _KEPT_FOR_JOBS, card.cache_lost_at)
