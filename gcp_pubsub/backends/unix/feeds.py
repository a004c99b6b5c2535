"""A bus's subscriptions, which share its one connection."""

import asyncio
import itertools
import uuid
from collections.abc import Sequence
from contextlib import suppress

import msgspec
from msgspec.structs import replace

from ...errors import GapError, PubSubError
from ...transport import Feed, Inbox, Letter, Message, Spec, Terms
from . import codec, frames
from .client import Client
from .frames import Frame
from .link import Link

STOP_PATIENCE = 2.0
"""For how many seconds a member waits to hear that it has left. An event that comes later is given back."""

Membership = tuple[str | None, str | None]

_next_serial = itertools.count().__next__


class Feeds:
    """Sorts arriving events to their feeds, and tells each new broker what the last one knew of this process."""

    def __init__(self, client: Client) -> None:
        self.client = client
        self._feeds: dict[Membership, list[SocketFeed]] = {}

    def add(self, feed: "SocketFeed") -> None:
        if feed not in self._feeds.setdefault(feed.membership, []):
            self._feeds[feed.membership].append(feed)

    def remove(self, feed: "SocketFeed") -> None:
        if others := [other for other in self._feeds.pop(feed.membership, ()) if other is not feed]:
            self._feeds[feed.membership] = others

    def wanted(self, membership: Membership) -> bool:
        return any(feed.wanted for feed in self._feeds.get(membership, ()))

    def deliver_kept(self, topic: str, group: str | None) -> None:
        """Under a Node broker, give a group's members here what this process has kept for them."""
        link = self.client.link
        if group is not None and link is not None and not link.python and self.wanted((topic, group)):
            self.receive(self.client.exchange.take_backlog(topic, group))

    def connected(self, link: Link) -> None:
        for feed in self._all():
            feed.rejoin(link)

    def settled(self, link: Link) -> None:
        for feed in self._all():
            feed.inbox.trouble(None)
            self.deliver_kept(*feed.membership)

    def receive(self, batch: list[Frame]) -> None:
        strays: list[Frame] = []
        for (topic, group), arrivals in itertools.groupby(batch, lambda frame: (frame.topic, frame.group)):
            feeds = [feed for feed in self._feeds.get((topic, group), ()) if feed.open]
            arrived = list(arrivals)
            if group is not None and not feeds:
                strays += [replace(frame, type=frames.PUT, key=frame.key or uuid.uuid4().hex) for frame in arrived]
            for feed in feeds if group is None else feeds[-1:]:
                feed.receive(arrived)
        if strays:
            self.client.host.spawn(self.client.ask(*strays))

    def trouble(self, error: PubSubError) -> None:
        for feed in self._all():
            if feed.open:
                feed.inbox.trouble(error)

    def _all(self) -> list["SocketFeed"]:
        return [feed for feeds in self._feeds.values() for feed in feeds]


class SocketFeed(Feed):
    """Takes events as fast as they come. A group's receipt is the frame, which goes back as it came."""

    terms = Terms(window=None, retries="here")
    inbox: Inbox

    def __init__(self, feeds: Feeds, spec: Spec) -> None:
        frames.check_names(spec.topic, spec.group)
        self.membership = (spec.topic, spec.group)
        self.wanted = False
        """Whether the broker should have this subscription."""
        self.open = False
        """Whether events are put."""
        self._spec = spec
        self._feeds = feeds
        self._client = feeds.client
        self._lent: dict[str | None, Frame] = {}
        """What a Python broker keeps until this feed settles it."""

    async def start(self, inbox: Inbox) -> None:
        self.inbox = inbox
        self._feeds.add(self)
        async with self._client.patience():
            while True:
                link = await self._client.ready()
                self.wanted = True
                # An observer opens at the confirmation: what comes before that was published before it subscribed.
                self.open = self._spec.group is not None
                if await link.request(self._subscription(), self._confirmed) is not None:
                    return

    async def stop(self) -> None:
        was_wanted, self.wanted = self.wanted, False
        link = self._client.link
        if was_wanted and link is not None and not self._feeds.wanted(self.membership):
            answer = link.request(Frame(frames.UNSUBSCRIBE, *self.membership))
            if self._spec.group is not None:
                with suppress(TimeoutError):
                    await asyncio.wait_for(answer, STOP_PATIENCE)
        self.open = False

    async def close(self) -> None:
        self.open = False
        try:
            await self.stop()
        finally:
            self._feeds.remove(self)

    async def ack(self, receipts: Sequence[Frame]) -> None:
        self._ack(receipts)

    async def release(self, messages: Sequence[Message]) -> None:
        await self._client.ask(*(replace(m.receipt, type=frames.PUT, attempt=m.attempt) for m in messages))
        for frame in (message.receipt for message in messages):
            if self._lent.get(frame.key) is frame:  # or else it has come back meanwhile
                del self._lent[frame.key]
        self._feeds.deliver_kept(*self.membership)

    async def park(self, letter: Letter) -> None:
        names = {"id": letter.id} if letter.readable else {"key": letter.id}
        dead = replace(letter.message.receipt, type=frames.PARK, attempt=letter.message.attempt, error=letter.error)
        for refusal in await self._client.ask(replace(dead, **names)):
            raise PubSubError(refusal.error)

    def rejoin(self, link: Link) -> None:
        for frame in self._lent.values():
            link.send(replace(frame, type=frames.HOLD, ordered=self._spec.ordered))
        if self.wanted:
            link.request(self._subscription())

    def receive(self, batch: list[Frame]) -> None:
        for frame in batch:
            if frame.type == frames.GAP:
                self.inbox.gap(GapError(frame.error))
                continue
            body, only_group = codec.read(bytes(frame.event) or b"null")
            key, receipt = frame.key or uuid.uuid4().hex, None
            if frame.group is not None:
                receipt = replace(frame, key=key, event=frame.event or msgspec.Raw(b"null"))
                if frame.type == frames.EVENT and frame.key is not None:
                    self._lent[key] = receipt
            if only_group in (None, frame.group):
                self.inbox.put([Message(body, key, receipt=receipt, attempt=frame.attempt, serial=_next_serial())])
            elif receipt is not None:
                self._ack([receipt])

    def _ack(self, receipts: Sequence[Frame]) -> None:
        keys = [frame.key for frame in receipts if frame.key is not None and self._lent.pop(frame.key, None)]
        if keys and self._client.link is not None:  # the next broker will not hear of these events at all
            self._client.link.send(Frame(frames.ACK, *self.membership, names=keys))

    def _subscription(self) -> Frame:
        return Frame(frames.SUBSCRIBE, *self.membership, ordered=self._spec.ordered)

    def _confirmed(self) -> None:
        self.open |= self.wanted
        self._feeds.deliver_kept(*self.membership)
