"""The engine's transport over Google Cloud Pub/Sub."""

from collections.abc import Awaitable, Collection

from ...delivery.runtime import Runtime
from ...delivery.seam import Feed, Inbox, Transport
from ...errors import AccessError, ConfigurationError
from ...event import Event
from ...options import RetryPolicy
from ...reports import DeadLetter
from . import status
from .config import Config
from .connection import Connection
from .dead_letters import DeadLetters
from .pull import GroupFeed, PullFeed
from .push.feed import PushFeed
from .resources import Resources
from .sender import Sender
from .shared import SharedFeed, SharedPrefix
from .sources import Group, Private


class GoogleTransport(Transport):
    def __init__(self, runtime: Runtime, config: Config, publish_timeout: float) -> None:
        self.connection = Connection(runtime, config)
        self.resources = Resources(self.connection)
        self.push_feeds: dict[str, PushFeed] = {}
        self._config = config
        self._sender = Sender(self.connection, self.resources, publish_timeout)
        self._shared: dict[str, SharedPrefix] = {}

    def send(self, topic: str, event: Event, payload: bytes) -> Awaitable[int | None]:
        return self._sender.send(topic, event.run_id, payload)

    def attach(self, inbox: Inbox) -> Feed:
        if inbox.group is not None:
            dead = self._dead(inbox.topic, inbox.group)
            if self._config.push is not None:
                return PushFeed(self.connection, self.resources, inbox, dead, self.push_feeds)
            return GroupFeed(self.connection, inbox, Group(self.connection, self.resources, inbox, dead))
        if (prefix := self._config.carrier_of(inbox.topic)) is not None:
            return SharedFeed(lambda: self._shared_prefix(prefix), inbox)
        return PullFeed(self.connection, inbox, Private(self.connection, self.resources, inbox.topic, inbox))

    async def flush(self) -> None:
        await self._sender.publisher.flush()

    async def init(self, topic: str, group: str | None) -> None:
        if group is not None:
            self._check_group(topic)
        if not self._config.create:
            return
        names = await self.connection.open()
        if group is not None:
            await self.resources.ensure_group(names.group(topic, group), RetryPolicy(), reading=False)
        elif (prefix := self._config.carrier_of(topic)) not in self._shared:
            path = names.topic(prefix or topic)
            if self.resources.may_create(path):
                await self.resources.ensure_topic(path)

    async def clear(self, topic: str) -> None:
        if (prefix := self._config.carrier_of(topic)) is not None:
            if prefix in self._shared:
                self._shared[prefix].clear(topic)
            return
        path = (await self.connection.open()).topic(topic)
        try:
            await self.resources.remove(path, everything=False)
        except AccessError as error:
            if not status.lacks_grant(error):
                raise
            await self.resources.remove_own(path)
            raise AccessError(
                f"Clearing {path} lists and deletes its subscriptions, which was refused, so only this process's "
                "private ones are gone. Grant roles/pubsub.editor on the project, or do not clear provisioned topics."
            ) from error

    async def destroy(self, topic: str) -> None:
        if (prefix := self._config.carrier_of(topic)) is not None:
            raise ConfigurationError(
                f"Topic {topic!r} shares the GCP topic {prefix!r} with others. Use clear_topic, or destroy the prefix."
            )
        names = await self.connection.open()
        if not names.owns(path := names.topic(topic)):
            raise ConfigurationError(
                f"{path} is not in this bus's project, {names.project!r}, so it is not destroyed. "
                "clear_topic removes your own subscriptions to it."
            )
        await self.resources.remove(path, everything=True)

    async def dead_letters(self, topic: str, group: str, limit: int) -> list[DeadLetter]:
        return await self._dead(topic, group).peek(limit)

    async def redrive(self, topic: str, group: str, ids: Collection[str] | None) -> int:
        return await self._dead(topic, group).redrive(ids)

    async def discard(self, topic: str, group: str, ids: Collection[str]) -> int:
        return await self._dead(topic, group).discard(ids)

    async def close(self) -> None:
        self._sender.publisher.close()
        try:
            for shared in list(self._shared.values()):
                await shared.close()
        finally:
            await self.connection.close()

    def _dead(self, topic: str, group: str) -> DeadLetters:
        self._check_group(topic)
        return DeadLetters(self.connection, self.resources, self._sender, topic, group)

    def _check_group(self, topic: str) -> None:
        if (prefix := self._config.carrier_of(topic)) is not None:
            raise ConfigurationError(
                f"Topic {topic!r} cannot have a group: it is on the shared prefix {prefix!r}, and a group needs a "
                f"subscription of its own, which would get the whole prefix. Put the group on {prefix!r}, or drop it."
            )

    def _shared_prefix(self, prefix: str) -> SharedPrefix:
        if prefix not in self._shared:
            self._shared[prefix] = SharedPrefix(
                self.connection, self.resources, prefix, lambda: self._shared.pop(prefix)
            )
        return self._shared[prefix]
