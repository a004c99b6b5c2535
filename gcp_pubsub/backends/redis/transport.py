"""Redis Streams under the engine."""

from collections.abc import AsyncIterator, Collection, Sequence
from datetime import datetime

from ...runtime.flights import Flights
from ...transport import Feed, Host, Letter, Message, Spec, Stored, Transport, Window
from . import groups, letters, observer, scripts
from .feed import PAGE, Context
from .keys import GROUP_STATE, PARKED, PUBLISHERS_STATE, Keyspace
from .news import News
from .peek import PeekFeed
from .sender import Sender
from .worker import WorkerFeed


class RedisTransport(Transport):
    name = "redis"
    delays = True

    def __init__(self, keys: Keyspace, sender: Sender, lease: float, window: Window, poll_interval: float) -> None:
        self._keys = keys
        self._sender = sender
        self._lease = lease
        self._window = window
        self._poll_interval = poll_interval

    def bind(self, host: Host) -> None:
        news = News(host, self._keys.client, self._poll_interval)
        self._context = Context(host, self._keys, news, self._lease, self._window)
        self._reads = Flights(host.spawn, "Reading from Redis", fresh=True)

    async def send(self, topic: str, batch: Sequence[Message]) -> Sequence[Stored]:
        return await self._sender.send(topic, batch)

    def attach(self, spec: Spec) -> Feed:
        if spec.group is None:
            return observer.ObserverFeed(self._context, spec, self._reads)
        if spec.peek:
            return PeekFeed(self._keys, spec, spec.group)
        return WorkerFeed(self._context, spec, spec.group)

    async def init(self, topic: str, group: str | None) -> None:
        if group is not None:
            await groups.create(self._keys, topic, group)

    async def clear(self, topic: str) -> None:
        state = [self._keys.key(topic, part) for part in GROUP_STATE]
        await self._keys.run(scripts.CLEAR, topic, (PARKED, *PUBLISHERS_STATE), state)

    def history(self, topic: str, offset: int) -> AsyncIterator[Sequence[Message]]:
        return observer.history(self._keys, topic, offset)

    async def trim(self, topic: str, messages: Sequence[Message]) -> None:
        for start in range(0, len(messages), PAGE.messages):
            ids = [str(message.serial) for message in messages[start : start + PAGE.messages]]
            await self._keys.run(scripts.DROP, topic, (), ids)

    async def seek(self, topic: str, group: str, to: datetime | str) -> None:
        await groups.seek(self._keys, topic, group, to)

    async def dead_letters(self, topic: str, group: str, limit: int) -> Sequence[Letter]:
        return await letters.read(self._keys, topic, group, limit)

    async def redrive(self, topic: str, group: str, ids: Collection[str] | None) -> int:
        return await letters.remove(self._keys, topic, group, ids, "redrive")

    async def discard(self, topic: str, group: str, ids: Collection[str]) -> int:
        return await letters.remove(self._keys, topic, group, ids, "discard")

    async def close(self) -> None:
        await self._context.news.close()
        await self._keys.client.close()
