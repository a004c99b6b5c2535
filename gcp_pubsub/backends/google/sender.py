"""Publishing: which GCP topic, ordering key and attributes an event gets, and the Publish call."""

import asyncio
import zlib
from functools import lru_cache

from grpc import StatusCode

from ...callback import logger
from ...delivery.publisher import Publisher
from ...errors import NotFoundError, UnavailableError
from . import messages, protos, status
from .connection import Connection
from .names import Names, bounded
from .protos import Proto
from .resources import Resources

ATTEMPT_TIMEOUTS = (5.0, 20.0, 60.0)
"""The seconds for a Publish that gets no answer, and for its next attempts, in case it is only slow."""

Attributes = dict[str, str] | None
_ATTRIBUTE_BYTES = 1300
"""The most that an attribute or an ordering key adds to a request."""


_Line = tuple[str, str, bool]
"""A topic, the one ordering key that a request may hold, and whether the topic may be created."""


class Sender:
    def __init__(self, connection: Connection, resources: Resources, timeout: float) -> None:
        self._connection = connection
        self._resources = resources
        self._config = connection.config
        self._warned = False
        self.publisher: Publisher[_Line, tuple[bytes, Attributes]] = Publisher(
            connection.runtime, self._write, lambda line: f"topic {line[0]!r}", timeout=timeout
        )

    def send(self, topic: str, run_id: str, data: bytes, attributes: Attributes = None) -> asyncio.Future[int | None]:
        config = self._config
        sequence = run_id if config.ordering == "run" else topic if config.ordering == "topic" else None
        key = ""
        if sequence is not None:
            key = bounded(sequence)
            if config.buckets:
                key = f"bucket-{zlib.crc32(key.encode()) % config.buckets}"
        if config.shared_prefixes and (prefix := config.prefix_of(topic)) is not None:
            attributes = {messages.TOPIC: bounded(topic), **(attributes or {})}
            topic = prefix
        size = len(data) + _ATTRIBUTE_BYTES * len(attributes) if attributes else len(data)
        return self.publisher.send((topic, key, True), (data, attributes), size, sequence)

    def send_dead_letter(self, topic_path: str, data: bytes, attributes: dict[str, str]) -> asyncio.Future[int | None]:
        """Never creates its topic, which would have no subscription to keep the letter."""
        size = len(data) + _ATTRIBUTE_BYTES * len(attributes)
        return self.publisher.send((topic_path, "", False), (data, attributes), size, None)

    async def _write(self, line: _Line, items: list[tuple[bytes, Attributes]]) -> None:
        topic, key, may_create = line
        path = _topic_path(await self._connection.open(), topic)
        request = protos.PUBLISH.request(topic=path)
        add = request.messages.add
        for data, attributes in items:
            message = add()
            message.data = data
            if key:
                message.ordering_key = key
            if attributes:
                message.attributes.update(attributes)
        try:
            if path in self._connection.deleted:  # Google would take the publish, and drop it
                await self._connection.call(protos.GET_TOPIC, topic=path)
                self._connection.deleted.discard(path)
            await self._publish(request)
        except NotFoundError as error:
            if may_create and self._resources.may_create(path):
                await self._create(path)
            elif path not in self._connection.made:
                raise
            raise UnavailableError(f"{path} has been created, but Google does not know it yet.") from error

    async def _publish(self, request: Proto) -> None:
        for timeout in ATTEMPT_TIMEOUTS:
            try:
                await self._connection.send(protos.PUBLISH, request, timeout)
                return
            except UnavailableError as error:
                if timeout == ATTEMPT_TIMEOUTS[-1] or status.code_of(error) is not StatusCode.DEADLINE_EXCEEDED:
                    raise

    async def _create(self, path: str) -> None:
        known = path in self._connection.made
        if not (await self._resources.restore_topic(path) or known or self._warned):
            self._warned = True
            logger.warning(
                "A publish had to create %s, so it reaches no one. Call init(topic, group) first to keep early events.",
                path,
            )


_topic_path = lru_cache(maxsize=1024)(Names.topic)
