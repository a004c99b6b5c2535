"""The bus within one process."""

import asyncio
from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta
from typing import Any

from ...base import Mode
from ...bus import Bus
from ...engine.held import Direct, next_seq
from ...engine.inbox import hand_out
from ...engine.posting import Post
from ...errors import PubSubError
from ...event import Event
from ...formats import FormatChoice
from ...leases import InMemoryLeases
from ...runtime.failures import about
from ...runtime.tasks import ErrorHook
from .hub import Hub

__all__ = ["EventEmitterPubSub"]


class EventEmitterPubSub(Bus):
    """Delivers in process, with `data` by reference. Nothing outlives the process.

    A group's members take turns in subscription order, and a group keeps its backlog while it has no members.
    """

    _by_reference = True

    def __init__(
        self, *, close_timeout: float = 8.0, publish_timeout: float = 60.0, on_error: ErrorHook | None = None
    ) -> None:
        self._hub = Hub()
        super().__init__(self._hub, close_timeout=close_timeout, publish_timeout=publish_timeout, on_error=on_error)
        self._leases = InMemoryLeases()

    @property
    def supported_modes(self) -> tuple[Mode, ...]:
        return ("pull", "push")

    async def publish(
        self,
        topic: str,
        event: Event | Mapping[str, Any],
        *,
        local_only: bool = False,
        format: FormatChoice = "event",
        attributes: Mapping[str, str] | None = None,
        delay: float | timedelta | None = None,
        at: datetime | None = None,
    ) -> Event:
        """As `Bus.publish`, with a short way for a plain mapping to a topic that is in use."""
        self._runtime.enter()
        plain = type(event) is dict and format == "event" and attributes is None and delay is None and at is None
        if (
            local_only
            or not plain
            or self._runtime.telemetry
            or type(topic) is not str
            or topic not in self._hub.topics
        ):
            return await super().publish(
                topic, event, local_only=local_only, format=format, attributes=attributes, delay=delay, at=at
            )
        try:
            sent = Event.create(event)
            body = sent.to_json()
        except PubSubError as error:
            raise about(error, topic)  # noqa: B904
        if self._hub.deliver(
            Direct(
                body, sent.id, sent.attributes, sent.run_id, sent.created_at, serial=next_seq(), topic=topic, event=sent
            )
        ):
            await asyncio.sleep(0)
        return sent

    async def _send(self, post: Post, events: Sequence[Event]) -> None:
        """Nothing is ever on its way, so there is nothing to gather."""
        if post.local_only:
            await self._send_locally(post, events)
        elif post.due is not None:
            self._hub.timers.add([post.direct(event, by_reference=True) for event in events], post.due, post.delay)
        else:
            await hand_out([post.direct(event, by_reference=True) for event in events], self._hub.deliver)
