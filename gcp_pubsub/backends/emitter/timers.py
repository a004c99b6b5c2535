"""Delayed publishes, in memory."""

import asyncio
import heapq
import itertools
from collections.abc import Callable, Sequence
from contextvars import Context
from typing import NamedTuple

from ...errors import PubSubError
from ...stream import QUEUE_BYTES
from ...transport import Host, Message

SLACK = 0.001
"""uvloop rounds to milliseconds, and a timer must never be early."""


class _Timer(NamedTuple):
    when: float
    serial: int
    due: float
    messages: list[Message]
    handle: asyncio.TimerHandle


class Timers:
    def __init__(self, host: Host, deliver: Callable[[Message], object]) -> None:
        self._host = host
        self._deliver = deliver
        self._heap: list[_Timer] = []
        self._by_due: dict[float, _Timer] = {}
        """Those set for one moment share a timer, which keeps them in order."""
        self._by_topic: dict[str, set[float]] = {}
        """When each topic has something due, so that clearing it need not look at the others."""
        self._serials = itertools.count()
        self._bytes = 0
        self._skipped = 0.0

    def __len__(self) -> int:
        return sum(len(timer.messages) for timer in self._heap)

    def add(self, messages: Sequence[Message], due: float, delay: float) -> None:
        """Delay messages of one topic."""
        if not messages:
            return
        size = sum(len(message.body) for message in messages)
        if self._bytes + size > QUEUE_BYTES:
            raise PubSubError(f"Delayed events are at their cap of {QUEUE_BYTES // 2**20} MiB. Use Redis or Google.")
        self._bytes += size
        if due not in self._by_due:
            when = self._now() + delay
            handle = self._host.loop.call_later(delay + SLACK, self._fire, when, context=Context())
            self._by_due[due] = _Timer(when, next(self._serials), due, [], handle)
            heapq.heappush(self._heap, self._by_due[due])
        self._by_due[due].messages.extend(messages)
        self._by_topic.setdefault(messages[0].topic, set()).add(due)

    def next_in(self) -> float | None:
        """Return the seconds until the next is due."""
        while self._heap and not self._heap[0].messages:
            heapq.heappop(self._heap)
        return max(0.0, self._heap[0].when - self._now()) if self._heap else None

    def skip(self, seconds: float) -> None:
        """Put the clock forward, and fire what that makes due."""
        self._skipped += seconds
        self._fire(self._now() + SLACK)

    def clear(self, topic: str | None = None) -> None:
        """Forget a topic's, or all."""
        for due in list(self._by_due) if topic is None else self._by_topic.get(topic, ()):
            timer = self._by_due[due]
            self._bytes -= sum(len(message.body) for message in timer.messages if topic in (None, message.topic))
            timer.messages[:] = [message for message in timer.messages if topic not in (None, message.topic)]
            if not timer.messages:
                timer.handle.cancel()
                del self._by_due[due]
        if topic is None:
            self._by_topic.clear()
        else:
            self._by_topic.pop(topic, None)
        if len(self._heap) > 2 * len(self._by_due):  # until then, those that were emptied are passed over
            self._heap = sorted(self._by_due.values())

    def _now(self) -> float:
        return self._host.loop.time() + self._skipped

    def _fire(self, until: float) -> None:
        while self._heap and self._heap[0].when <= until:
            timer = heapq.heappop(self._heap)
            if not timer.messages:
                continue
            timer.handle.cancel()
            del self._by_due[timer.due]
            for topic in {message.topic for message in timer.messages}:
                self._by_topic[topic].remove(timer.due)
                if not self._by_topic[topic]:
                    del self._by_topic[topic]
            for message in timer.messages:
                self._bytes -= len(message.body)
                self._deliver(message)
