"""Storing a repeat once, in a cache that can only `append`."""

from collections import OrderedDict
from collections.abc import Sequence

from ..errors import InvalidEventError
from ..event import digest
from ..formats import EVENT
from .cache import ServerCache
from .entries import unpack

RECENT = 10_000
"""How many entries are remembered, of all topics together."""

_Name = tuple[str, str | bytes]
"""A log's key, and an event's id. Further events with that id go by their digest."""


class RecentEntries:
    """Remembers where this process has stored its latest entries. It compares content only when an id matches."""

    def __init__(self) -> None:
        self._indices: OrderedDict[_Name, int] = OrderedDict()

    async def append_once(
        self, cache: ServerCache, key: str, entries: Sequence[bytes], ids: Sequence[str], token: str
    ) -> list[int]:
        """Do what `DeduplicatingCache.append_once` does."""
        if len(ids) == 1 and (key, ids[0]) not in self._indices:  # the usual case, in short
            index = await cache.append(key, entries, token)
            self._remember((key, ids[0]), index)
            return [index]
        names: list[_Name] = []
        found: dict[_Name, int] = {}
        fresh: dict[_Name, bytes] = {}
        for event_id, entry in zip(ids, entries, strict=True):
            name: _Name = key, event_id
            if name in self._indices or name in fresh:
                content = _digest(entry)
                for name in ((key, event_id), (key, content)):
                    if name in fresh:
                        if _digest(fresh[name]) == content:
                            break
                    elif (held_at := await self._holding(cache, name, content)) is not None:
                        found[name] = held_at
                        break
            if name not in found:
                fresh.setdefault(name, entry)
            names.append(name)
        if fresh:
            first = await cache.append(key, list(fresh.values()), token)
            for index, name in enumerate(fresh, first):
                found[name] = index
                self._remember(name, index)
        return [found[name] for name in names]

    def _remember(self, name: _Name, index: int) -> None:
        self._indices[name] = index
        if len(self._indices) > RECENT:
            self._indices.popitem(last=False)

    async def _holding(self, cache: ServerCache, name: _Name, content: bytes) -> int | None:
        """Return a name's index if that content is there. It may have been trimmed, or its log cleared and refilled."""
        if (index := self._indices.get(name)) is None:
            return None
        self._indices.move_to_end(name)
        page = await cache.read(name[0], index, 1)
        return index if page.start <= index and page.entries and _digest(page.entries[0]) == content else None


def _digest(entry: bytes) -> bytes:
    try:
        return digest(EVENT.decode(unpack(bytes(entry), 0)))
    except InvalidEventError:  # a hole
        return b""
