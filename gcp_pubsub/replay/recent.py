"""Storing a repeat once, in a cache that can only `append`."""

from collections import OrderedDict
from collections.abc import Sequence

from .cache import ServerCache

RECENT = 10_000
"""How many entries are remembered, of all topics together."""


class RecentEntries:
    """Remembers where this process has stored its latest entries."""

    def __init__(self) -> None:
        self._stored: OrderedDict[tuple[str, bytes], tuple[int, int]] = OrderedDict()
        """By key and mark: the entry's index and hash."""

    async def append_once(
        self, cache: ServerCache, key: str, entries: Sequence[bytes], marks: Sequence[bytes], token: str
    ) -> list[int]:
        """Do what `DeduplicatingCache.append_once` does."""
        indices: dict[bytes, int] = {}
        fresh: dict[bytes, bytes] = {}
        for mark, entry in zip(marks, entries, strict=True):
            known = self._stored.get((key, mark))
            if known is not None and await _still_holds(cache, key, *known):
                indices[mark] = known[0]
            else:
                fresh.setdefault(mark, entry)
        if fresh:
            first = await cache.append(key, list(fresh.values()), token)
            for index, (mark, entry) in enumerate(fresh.items(), first):
                indices[mark] = index
                self._stored.pop((key, mark), None)
                self._stored[key, mark] = index, hash(entry)
            while len(self._stored) > RECENT:
                self._stored.popitem(last=False)
        return [indices[mark] for mark in marks]


async def _still_holds(cache: ServerCache, key: str, index: int, entry_hash: int) -> bool:
    """The entry may have been trimmed, or its log cleared and filled again."""
    page = await cache.read(key, index, 1)
    return page.start <= index and bool(page.entries) and hash(bytes(page.entries[0])) == entry_hash
