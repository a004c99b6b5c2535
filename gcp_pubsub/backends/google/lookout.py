"""Noticing a deleted topic. Its subscriptions stay, and their streams are told nothing."""

import asyncio
from collections.abc import Callable

from grpc import StatusCode

from ...errors import NotFoundError, PubSubError
from . import status
from .names import DELETED_TOPIC
from .resources import Resources

FIRST_LOOK = 30.0
LAST_LOOK = 3600.0
"""After this many seconds without a message the topic is looked for, and again each time that the silence doubles."""


class Lookout:
    """Calls `alarm` once. The streams stay open, since the subscription may still hold events."""

    def __init__(self, resources: Resources, path: str, topic: str, alarm: Callable[[PubSubError], None]) -> None:
        self.found: PubSubError | None = None
        self._resources = resources
        self._runtime = resources.connection.runtime
        self._path = path
        self._topic = topic
        self._alarm = alarm
        self._heard_at = self._runtime.loop.time()
        self._task: asyncio.Task[None] | None = None
        self._timer = self._runtime.loop.call_later(FIRST_LOOK, self._wake)

    def hear(self) -> None:
        self._heard_at = self._runtime.loop.time()

    def stop(self) -> None:
        self._timer.cancel()
        if self._task is not None:
            self._task.cancel()

    def _wake(self) -> None:
        silence = self._runtime.loop.time() - self._heard_at
        if silence < FIRST_LOOK:
            self._timer = self._runtime.loop.call_later(FIRST_LOOK - silence, self._wake)
        else:
            self._task = self._runtime.spawn(self._look(min(silence, LAST_LOOK)))

    async def _look(self, pause: float) -> None:
        try:
            subscription = await self._resources.find(self._path)
        except PubSubError as error:
            if status.code_of(error) is StatusCode.PERMISSION_DENIED:
                return  # the subscriber role cannot look
            subscription = None  # the stream tells of an outage, as of a subscription that is gone
        if subscription is None or subscription.topic != DELETED_TOPIC:
            self._timer = self._runtime.loop.call_later(pause, self._wake)
            return
        self.found = NotFoundError(
            f"The topic {self._topic} was deleted, so {self._path} gets nothing new, even from a new topic of "
            "that name. Delete the subscription once it is empty, and subscribe again."
        )
        self._alarm(self.found)
