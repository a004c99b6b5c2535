"""A cache's logs by topic, as the engine reads and trims them."""

import math
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from typing import cast

from ..engine.history import History
from ..errors import ConfigurationError
from ..event import Event
from ..formats import Codec
from ..runtime.tasks import Runtime
from ..transport import Message
from .cache import PAGE_EVENTS, Page, ServerCache, TrimmableCache
from .cursor import Cursor
from .entries import unpack

_NO_OTHER_FORMATS: Mapping[str, Codec] = {}


class CachedLogs:
    def __init__(self, runtime: Runtime, cache: ServerCache, key_prefix: str) -> None:
        self.cache = cache
        self._runtime = runtime
        self._key_prefix = key_prefix

    async def read(self, topic: str, offset: int, limit: int = PAGE_EVENTS) -> Page:
        return await self.cache.read(self._key_prefix + topic, offset, limit)

    async def remove(self, topic: str, epoch: str, indices: Sequence[int]) -> None:
        await cast(TrimmableCache, self.cache).remove(self._key_prefix + topic, epoch, indices)

    async def clear(self, topic: str) -> None:
        await self.cache.clear(self._key_prefix + topic)

    async def events(self, topic: str, offset: int, limit: int | None) -> list[Event]:
        """Return what is kept from `offset` on. What was read before a loss is left out, so that no gap is hidden."""
        walk = _Walk(self)
        events = await History(self._runtime, walk, _NO_OTHER_FORMATS).read(topic, offset, limit)
        return [event for event in events if (event.index or 0) >= walk.unbroken_from]

    async def trim(self, topic: str, run_id: str, keep: Callable[[Event], object] | None) -> None:
        if not isinstance(self.cache, TrimmableCache):
            raise ConfigurationError(
                f"{type(self.cache).__name__} cannot drop single events. Give it the method "
                "remove(key, epoch, indices), or use clear_topic."
            )
        await History(self._runtime, _Walk(self), _NO_OTHER_FORMATS).trim(topic, run_id, keep)


class _Walk:
    """A `Log` for one pass over one topic, which stays within the epoch that it finds."""

    def __init__(self, logs: CachedLogs) -> None:
        self.unbroken_from: float = 0
        self._logs = logs
        self._epoch = ""

    async def history(self, topic: str, offset: int) -> AsyncIterator[Sequence[Message]]:
        cursor = Cursor(offset)
        page = first = await self._logs.read(topic, offset)
        self._epoch = first.epoch
        while page.epoch == first.epoch:
            lost, entries = cursor.advance(page)
            if lost:
                self.unbroken_from = lost.stop
            yield [unpack(entry, index) for index, entry in entries]
            if cursor.position >= min(first.end, page.end):
                return
            page = await self._logs.read(topic, cursor.position)
        self.unbroken_from = math.inf

    async def trim(self, topic: str, messages: Sequence[Message]) -> None:
        await self._logs.remove(topic, self._epoch, [cast(int, message.index) for message in messages])
