"""The Unix socket behind the engine's seam."""

import asyncio
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from ...callback import logger
from ...errors import GapError
from ...transport import Feed, Host, Letter, Message, Spec, Transport
from . import codec, frames
from .client import Client
from .feeds import Feeds, SocketFeed
from .frames import Frame, dump

CATCH_UP = 1.0
"""For how many seconds a flush with nothing to confirm waits for events that the broker has sent this way."""


class SocketTransport(Transport):
    name = "unix_socket"
    redelivers_unacked = False  # the worker that dies may be the broker

    def __init__(self, path: Path, mode: int, max_queued_bytes: int, timeout: float) -> None:
        self._options = (path, mode, max_queued_bytes, timeout)

    def bind(self, host: Host) -> None:
        self._host = host
        self._client = Client(host, *self._options)
        self._feeds = self._client.listener = Feeds(self._client)

    def route(self, message: Message) -> tuple[str, str]:
        """All topics share the connection, so publishes reach the broker in the order of the calls."""
        frames.check_names(message.topic)
        return self._client.name, message.id if message.key is None else message.key

    async def send(self, topic: object, batch: Sequence[Message]) -> None:
        events = [
            Frame(frames.PUBLISH, message.topic, event=msgspec.Raw(codec.write(message.body))) for message in batch
        ]
        await self._client.publish(list(map(dump, events)))

    def attach(self, spec: Spec) -> Feed:
        return SocketFeed(self._feeds, spec)

    async def flush(self) -> None:
        """Go to the broker and back, so that our own events have reached our own subscribers."""
        if self._client.unconfirmed:
            await self._client.ask()
        elif self._client.link is not None:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._client.link.sync(), CATCH_UP)

    async def init(self, topic: str, group: str | None) -> None:
        await self._client.ask(Frame(frames.INIT, topic, group))
        if group is not None and self._client.link is not None and not self._client.link.python:
            logger.warning(
                "The broker at %s is Mastra's, which keeps no events for group %r while it has no members.",
                self._client.name,
                group,
            )

    async def clear(self, topic: str) -> None:
        await self._client.ask(Frame(frames.CLEAR, topic))

    async def dead_letters(self, topic: str, group: str, limit: int) -> list[Letter]:
        return list(map(_letter, await self._client.ask(Frame(frames.LIST, topic, group, count=min(limit, 2**31)))))

    async def redrive(self, topic: str, group: str, ids: Collection[str] | None) -> int:
        replies = await self._client.ask(Frame(frames.REDRIVE, topic, group, names=None if ids is None else list(ids)))
        self._feeds.deliver_kept(topic, group)
        return sum(reply.count for reply in replies)

    async def discard(self, topic: str, group: str, ids: Collection[str]) -> int:
        return sum(
            reply.count for reply in await self._client.ask(Frame(frames.DISCARD, topic, group, names=list(ids)))
        )

    async def close(self) -> None:
        try:
            await self._client.leave()
            await self._publish_backlog()
        finally:
            self._report_losses()
            await self._client.close()

    async def _publish_backlog(self) -> None:
        """A Node broker takes nothing back, so publish again what would be lost, marked for its group."""
        link, exchange = self._client.link, self._client.exchange
        if link is None or link.python:
            return
        count = 0
        for frame in exchange.export():
            if frame.type == frames.PUT and (event := codec.for_group(bytes(frame.event), frame.group)):
                link.send(Frame(frames.PUBLISH, frame.topic, event=msgspec.Raw(event)))
                count += 1
            else:
                exchange.serve(frame)
        if count:
            logger.warning(
                "%d unhandled event(s) are published again on %s, because Mastra's broker takes none back. They are "
                "lost if their group has no other member, and Mastra's other subscribers see them twice.",
                count,
                self._client.name,
            )
            await link.sync()

    def _report_losses(self) -> None:
        name = self._client.name
        if count := len(self._client.unconfirmed):
            self._host.report(GapError(f"The bus closed before the broker at {name} had read {count} event(s)."))
        kinds = [frame.type for frame in self._client.exchange.export()]
        events, letters = kinds.count(frames.PUT), kinds.count(frames.PARK)
        if events or letters:
            logger.warning(
                "%d unhandled event(s) and %d dead letter(s) end with this bus: no Python process on %s took them.",
                events,
                letters,
                name,
            )


def _letter(frame: Frame) -> Letter:
    message = Message(codec.read(bytes(frame.event))[0], frame.id or frame.key or "", attempt=frame.attempt)
    return Letter(message.id, message, frame.error or "", readable=frame.id is not None)
