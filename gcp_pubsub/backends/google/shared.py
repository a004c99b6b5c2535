"""Shared prefixes: many topics on one GCP topic, watched through one private subscription."""

import asyncio
from collections import defaultdict
from collections.abc import Callable

import msgspec

from ...delivery.seam import Feed, Inbox
from ...errors import InvalidEventError, NotFoundError, PubSubError
from ...event import Event
from . import messages
from .connection import Connection
from .names import bounded
from .protos import Proto
from .resources import Resources
from .sources import Private
from .stream import PullStream

LINGER = 60.0
"""For how many seconds the subscription outlives its last watcher, so that runs can come and go without admin calls."""

LEASE = 10
"""The shortest that Google allows. All is acked on arrival, so it is only the wait for what a dying stream lost."""


class _Addressed(msgspec.Struct):
    run_id: str = msgspec.field(name="runId")


_read_address = msgspec.json.Decoder(_Addressed).decode


def _run_id_of(data: bytes) -> str:
    """Most of a prefix's traffic is for other processes, so only this much of it is decoded if possible."""
    try:
        return _read_address(data).run_id
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return Event.from_json(data).run_id


class SharedPrefix:
    """Reads a prefix's whole traffic, acks it on arrival, and hands each topic's part to its watchers.

    It never waits for a watcher: each has its own capped queue, so a stuck one cannot hold up the rest.
    """

    def __init__(self, connection: Connection, resources: Resources, prefix: str, gone: Callable[[], object]) -> None:
        self._connection = connection
        self._prefix = prefix
        self._gone = gone
        self._watchers: dict[str, list[Inbox]] = {}
        self._stream: PullStream | None = None
        self._idle_timer: asyncio.TimerHandle | None = None
        self._over = False
        self._private = Private(connection, resources, prefix, self)

    async def watch(self, inbox: Inbox) -> None:
        if self._idle_timer is not None:
            self._idle_timer.cancel()
        self._watchers.setdefault(bounded(inbox.topic), []).append(inbox)
        if self._stream is None:
            await self._connection.flights.join(self, self._open)

    def unwatch(self, inbox: Inbox) -> None:
        key = bounded(inbox.topic)
        self._watchers[key].remove(inbox)
        if not self._watchers[key]:
            del self._watchers[key]
        if not (self._watchers or self._over):
            self._idle_timer = self._connection.runtime.loop.call_later(LINGER, self._retire)

    def clear(self, topic: str) -> None:
        for inbox in list(self._watchers.get(bounded(topic), ())):
            inbox.end(NotFoundError(f"Topic {topic!r} was cleared, so its subscribers end."), deleted=True)

    async def close(self) -> None:
        self._over = True
        if self._idle_timer is not None:
            self._idle_timer.cancel()
        if self._stream is not None:
            await self._stream.stop(gently=False)
        await self._private.close()

    # The stream's Listener

    async def receive(self, response: Proto) -> None:
        assert self._stream is not None
        by_topic: defaultdict[str, list[tuple[Proto, int, None]]] = defaultdict(list)
        ack_ids = []
        for received in response.received_messages:
            ack_ids.append(received.ack_id)
            message = received.message
            topic = message.attributes.get(messages.TOPIC) or self._mastras_topic(message)
            if topic in self._watchers:
                by_topic[topic].append((message, 1, None))
        for topic, arrivals in by_topic.items():
            for inbox in self._watchers[topic]:
                messages.deliver(inbox, arrivals)
        self._stream.acknowledge(ack_ids)

    async def room(self) -> None:
        """There always is."""

    def trouble(self, error: PubSubError | None) -> None:
        """One stream has one outage, however many watch it."""
        for position, inbox in enumerate(self._inboxes()):
            inbox.trouble(error, quietly=position > 0)

    def end(self, error: PubSubError, *, deleted: bool = False) -> None:
        self._retire()
        for inbox in self._inboxes():
            inbox.end(error, deleted=deleted)

    def _inboxes(self) -> list[Inbox]:
        return [inbox for inboxes in self._watchers.values() for inbox in inboxes]

    def _retire(self) -> None:
        if not self._over:
            self._over = True
            self._gone()
            self._connection.runtime.spawn(self.close())

    def _mastras_topic(self, message: Proto) -> str:
        try:
            return bounded(f"{self._prefix}.{_run_id_of(message.data)}")
        except InvalidEventError:
            problem = f"A message on the shared prefix {self._prefix!r} is no event, and is dropped."
            self._connection.runtime.report(InvalidEventError(problem))
            return ""

    async def _open(self) -> None:
        await self._private.provide()
        self._stream = PullStream(self._connection, self._private, self, LEASE)


class SharedFeed(Feed):
    def __init__(self, prefix: Callable[[], SharedPrefix], inbox: Inbox) -> None:
        self._find_prefix = prefix
        self._prefix: SharedPrefix | None = None
        self._inbox = inbox

    async def start(self) -> None:
        self._prefix = self._find_prefix()
        await self._prefix.watch(self._inbox)

    async def stop(self) -> None:
        prefix, self._prefix = self._prefix, None
        if prefix is not None:
            prefix.unwatch(self._inbox)

    async def close(self) -> None:
        await self.stop()
