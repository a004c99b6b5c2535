"""Events on their way into a cache: in order, retried, and stored once."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, cast

from msgspec.structs import replace

from ..codec import MAX_BYTES
from ..engine.publisher import Packed, Publisher
from ..event import Event, digest
from ..formats import EVENT
from ..ids import new_id
from ..runtime.tasks import Runtime
from .cache import DeduplicatingCache, ServerCache
from .entries import pack
from .recent import RecentEntries


class _Append(NamedTuple):
    entries: Sequence[bytes]
    marks: Sequence[bytes]
    token: str


@dataclass(slots=True)
class _Pending:
    event: Event
    append: _Append | None = None
    """The call that first carried it, until one has succeeded."""
    place: int = 0


class _Encoded(NamedTuple):
    topic: str
    pending: _Pending
    entry: bytes
    mark: bytes


class CacheWriter:
    """`on_growth(topic, end)` is told of every append, also if its publisher has stopped waiting."""

    def __init__(
        self,
        runtime: Runtime,
        cache: ServerCache,
        key_prefix: str,
        timeout: float,
        on_growth: Callable[[str, int], None],
    ) -> None:
        self.runtime = runtime
        self._cache = cache
        self._key_prefix = key_prefix
        self._on_growth = on_growth
        shared = isinstance(cache, DeduplicatingCache)
        self._append_once = (
            cast(DeduplicatingCache, cache).append_once if shared else partial(RecentEntries().append_once, cache)
        )
        self._publisher: Publisher[_Encoded, int] = Publisher(
            runtime, self._write, lambda encoded: f"the history of topic {encoded.topic!r}", timeout=timeout
        )

    @property
    def trouble(self) -> str | None:
        return self._publisher.trouble

    async def store(self, topic: str, events: Sequence[Event]) -> list[Event]:
        """Check all the events, store them behind those of earlier calls, and return them with their indices."""
        indices = await self._publisher.send([_Pending(event) for event in events], partial(_encode, topic))
        return [replace(event, index=index) for event, index in zip(events, indices or (), strict=True)]

    async def flush(self) -> None:
        await self._publisher.flush()
        await asyncio.sleep(0)  # publishers whose events have just been stored go on to forward them

    async def close(self) -> None:
        await self._publisher.close()
        await self._cache.aclose()

    async def _write(self, topic: str, batch: list[_Encoded]) -> list[int]:
        # A retry repeats the first call whole, even if some of its publishers have given up, so that the cache can tell
        # whether it has taken effect.
        append = batch[0].pending.append
        if append is None:
            append = _Append([encoded.entry for encoded in batch], [encoded.mark for encoded in batch], new_id())
            for place, encoded in enumerate(batch):
                encoded.pending.append, encoded.pending.place = append, place
        indices = await self._append_once(self._key_prefix + topic, *append)
        for encoded in batch:
            encoded.pending.append = None
        self._on_growth(topic, max(indices) + 1)
        return [indices[encoded.pending.place] for encoded in batch]


def _encode(topic: str, pending: _Pending) -> Packed[_Encoded]:
    event = pending.event if pending.event.index is None else replace(pending.event, index=None)
    entry = pack(EVENT.encode(event).body, event.attributes)
    if len(entry) > MAX_BYTES // 2:
        EVENT.encode(replace(event, index=2**63))  # raises now, not once it is stored, if an index makes it too large
    return topic, event.run_id, _Encoded(topic, pending, entry, digest(event)), len(entry)
