"""Delayed publishes. They wait in the broker's process, or in their publisher's if the broker cannot keep them."""

import asyncio
import heapq
import time
from collections.abc import Callable

from msgspec.structs import replace

from ...errors import PubSubError
from ...runtime.quota import Quota
from .frames import PUBLISH, Frame
from .lending import next_place

LONGEST_NAP = 1.0
"""The loop's clock stands still while the host sleeps, and ignores a change of the time."""


class Timers:
    def __init__(self, publish: Callable[[Frame], None], quota: Quota) -> None:
        self._publish = publish
        self._heap: list[tuple[float, int, Frame]] = []
        self._quota = quota
        self._alarm: asyncio.TimerHandle | None = None
        self._stopped = False

    def __len__(self) -> int:
        return len(self._heap)

    def add(self, timer: Frame) -> None:
        """Publish this when it is due, or raise."""
        if self._quota.full and not timer.accepted:
            raise PubSubError("The delayed events are at their cap. For so many, use Redis or Google.")
        heapq.heappush(self._heap, (timer.due, next_place(), timer))
        self._quota.add(len(timer.event))
        if self._heap[0][2] is timer:
            self._set_alarm()

    def take(self, topic: str | None = None) -> list[Frame]:
        """Give up those of one topic, or all, in the order in which they are due."""
        taken = [timer for *_, timer in sorted(item for item in self._heap if topic in (None, item[2].topic))]
        if taken:
            self._heap = sorted(item for item in self._heap if topic not in (None, item[2].topic))
            self._set_alarm()
        for timer in taken:
            self._quota.remove(len(timer.event))
        return taken

    def stop(self) -> None:
        """Publish no more, so that the rest can be handed on."""
        self._stopped = True
        self._set_alarm()

    def _set_alarm(self) -> None:
        if self._alarm is not None:
            self._alarm.cancel()
        if self._heap and not self._stopped:
            nap = min(LONGEST_NAP, self._heap[0][0] - time.time())
            self._alarm = asyncio.get_running_loop().call_later(nap, self._fire)

    def _fire(self) -> None:
        now = time.time()
        while self._heap and self._heap[0][0] <= now:
            *_, timer = heapq.heappop(self._heap)
            self._quota.remove(len(timer.event))
            self._publish(replace(timer, type=PUBLISH, due=0, accepted=False))
        self._set_alarm()
