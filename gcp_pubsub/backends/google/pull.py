"""Feeds that read a subscription by streaming pull."""

import asyncio
from collections.abc import Mapping, Sequence

from ...delivery.seam import Delivery, Feed, Inbox
from ...errors import PubSubError
from . import messages, receipts
from .connection import ADMIN_PATIENCE, Connection
from .emulation import Rewinder
from .protos import Proto
from .sources import Group, Source
from .stream import PullStream

EXACTLY_ONCE_LEASE = 60
"""The least that Google's own client uses: a lease that lapses voids its ack."""

SLICE = 50
"""A response is decoded this many messages at a time, so that quick callbacks free each part before the next."""


class PullFeed(Feed):
    """Also its stream's `Listener`."""

    durable = True
    ack_spacing = 0.02

    def __init__(self, connection: Connection, inbox: Inbox, source: Source) -> None:
        config = connection.config
        self.max_messages, self.max_bytes = config.max_messages, config.max_bytes
        self.lease = self._lease = config.ack_deadline
        self._connection = connection
        self._inbox = inbox
        self._source = source
        self._stream: PullStream | None = None
        self._rewinds = receipts.Rewinds()
        self._rewinder: Rewinder | None = None

    async def start(self) -> None:
        if (found := await self._source.provide()) is not None:
            self._learn(found.enable_message_ordering, found.enable_exactly_once_delivery)
        self._stream = PullStream(self._connection, self._source, self, self._lease)

    async def stop(self) -> None:
        stream, self._stream = self._stream, None
        if stream is not None:
            await stream.stop(gently=self._inbox.group is not None)

    async def close(self) -> None:
        await self.stop()
        await self._source.close()

    async def ack(self, deliveries: Sequence[Delivery]) -> Mapping[Delivery, PubSubError]:
        ack_ids = [delivery.receipt for delivery in deliveries]
        refused = await receipts.acknowledge(self._connection, self._source.path, ack_ids)
        if self._rewinder is not None:
            self._rewinder.acked(ack_ids, refused)
        if not refused:
            return {}
        self._rewinds.soften(refused, self._connection.runtime.loop.time())
        return {d: refused[i] for d, i in zip(deliveries, ack_ids, strict=True) if i in refused}

    async def release(self, deliveries: Sequence[Delivery]) -> None:
        ack_ids = [delivery.receipt for delivery in deliveries]
        await self._release(ack_ids if self._rewinder is None else self._rewinder.with_followers(ack_ids))

    async def extend(self, deliveries: Sequence[Delivery]) -> None:
        await receipts.set_deadline(self._connection, self._source.path, [d.receipt for d in deliveries], self._lease)

    async def receive(self, response: Proto) -> None:
        if response.HasField("subscription_properties"):
            properties = response.subscription_properties
            self._learn(properties.message_ordering_enabled, properties.exactly_once_delivery_enabled)
        received = response.received_messages
        if self._rewinder is not None:
            received, disordered = self._rewinder.sort_out(received)
            if disordered:
                self._connection.runtime.spawn(self._connection.persist(self._release, disordered))
        for start in range(0, len(received), SLICE):
            if start:
                await asyncio.sleep(0)
            part = received[start : start + SLICE]
            messages.deliver(self._inbox, [(r.message, r.delivery_attempt, r.ack_id) for r in part])

    async def room(self) -> None:
        await self._inbox.room()

    def trouble(self, error: PubSubError | None) -> None:
        self._inbox.trouble(error)

    async def _release(self, ack_ids: Sequence[str]) -> None:
        if self.ordered and self.confirms:
            self._rewinds.note_release(self._connection.runtime.loop.time())
        await receipts.set_deadline(self._connection, self._source.path, ack_ids, 0)

    def _learn(self, ordered: bool, exactly_once: bool) -> None:
        """Follow the subscription as it is, whoever made it."""
        self.ordered, self.confirms = ordered, exactly_once
        if not exactly_once:
            return
        if ordered and self._rewinder is None and not self._connection.config.quirks.rewinds_keys:
            self._rewinder = Rewinder()
        if self._lease < EXACTLY_ONCE_LEASE:
            self.lease = self._lease = EXACTLY_ONCE_LEASE
            if self._stream is not None:
                self._stream.set_lease(self._lease)


class GroupFeed(PullFeed):
    def __init__(self, connection: Connection, inbox: Inbox, group: Group) -> None:
        super().__init__(connection, inbox, group)
        self._group = group
        self._learn(connection.config.ordering != "none", connection.config.exactly_once)

    async def start(self) -> None:
        await super().start()
        assert self._stream is not None
        if not self._group.seen:
            await self._stream.accepted(ADMIN_PATIENCE)
            self._group.seen = True

    async def park(self, delivery: Delivery, error: str) -> None:
        await self._group.park(delivery, error)
