"""Firing: what is due soon is held here, and the rest is left with Google until shortly before its time."""

import asyncio
import heapq
import math
import random
import time
from collections import defaultdict

from ....errors import InvalidEventError, PubSubError, UnavailableError
from ....runtime.failures import caused
from ....runtime.tasks import Alarm
from ....runtime.waiting import Signal
from ....transport import Message
from .. import receipts
from ..connection import Connection
from ..deleting import delete
from ..protos import Proto
from ..sender import Verbatim
from . import timer as stored
from .timer import Timer

LEAD = 10
"""A timer comes back at least this many seconds early, since Google is not punctual."""
STEP = 5
"""Deadlines are multiples of this many seconds, so that many timers share a request."""
LONGEST = 600
SPREAD = 120
"""The longest deadline is cut by up to this many seconds, so that far timers do not all come back at once."""
GATHER = 0.05
"""For how many seconds a timer that arrives overdue waits for earlier ones, which come in any order."""
GROUP = 200
"""How many timers are acked together, once all have been published."""
OVERHEAD = 2000
"""About the bytes that a held timer takes beside its body."""

Deadlines = defaultdict[int, list[str]]
"""Ack ids, by the seconds from now at which their timers are to come again."""


class Clock:
    """Publishes each timer at its time, and only then acks it. Of those not yet due it holds `max_bytes` at most."""

    def __init__(self, connection: Connection, subscription: str, target: str) -> None:
        self._connection = connection
        self._host = connection.runtime
        self._subscription = subscription
        self._target = Verbatim(target)
        self._waiting: list[Timer] = []
        self._receipts: dict[str, str] = {}
        """The latest ack id of each timer that is waiting or firing, by its message's id."""
        self._firing: set[str] = set()
        self._renewing: asyncio.Task[None] | None = None
        self._waiting_bytes = self._firing_bytes = 0
        self._alarm: Alarm | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        self._progress = Signal()
        self._quiet_until = -math.inf
        self._stopped = False

    async def take(self, arrivals: list[Proto]) -> None:
        now = time.time()
        far = LONGEST - random.randrange(SPREAD)
        deadlines: Deadlines = defaultdict(list)
        for arrival in arrivals:
            timer = stored.read(arrival.message)
            if timer is None:
                self._report(f"Message {arrival.message.message_id} is no timer, and stays there until it expires.")
                deadlines[far].append(arrival.ack_id)
            else:
                deadlines[min(far, self._place(timer, arrival.ack_id, timer.due - now))].append(arrival.ack_id)
        self._set_alarm(GATHER)
        await self._leave(deadlines)

    async def room(self) -> None:
        """Wait while too many timers are being published, as after an outage."""
        await self._progress.until(lambda: self._firing_bytes + self._overflow < self._connection.config.max_bytes)

    def drop(self) -> list[str]:
        """Forget the timers that wait here, and return their ack ids."""
        waiting, self._waiting, self._waiting_bytes = self._waiting, [], 0
        return [self._receipts.pop(timer.id) for timer in waiting]

    async def stop(self) -> None:
        """Give back what waits, so that another process has it on time, and finish what is firing."""
        self._stopped = True
        if self._alarm is not None:
            self._alarm.cancel()
        await self._leave(defaultdict(list, {0: self.drop()}))
        if self._tasks:
            await asyncio.wait(self._tasks)
        if self._renewing is not None:
            self._renewing.cancel()

    @property
    def _overflow(self) -> int:
        return max(0, self._waiting_bytes - self._connection.config.max_bytes)

    def _place(self, timer: Timer, ack_id: str, left: float) -> int:
        """Hold a timer or not. Return the seconds after which Google is to send it again, if it is not acked."""
        if timer.id not in self._receipts:
            if left >= LEAD + STEP:
                return int((left - LEAD) // STEP) * STEP
            if left >= 1 and self._waiting_bytes >= self._connection.config.max_bytes:
                return int(left)
            heapq.heappush(self._waiting, timer)
            self._waiting_bytes += _size(timer)
        self._receipts[timer.id] = ack_id
        return math.ceil(max(0, left) / STEP) * STEP + LEAD

    def _set_alarm(self, least: float = 0) -> None:
        if not self._waiting or self._stopped:
            return
        when = self._host.loop.time() + max(least, self._waiting[0].due - time.time())
        if self._alarm is None or when < self._alarm.when:
            if self._alarm is not None:
                self._alarm.cancel()
            self._alarm = Alarm(when, self._host.loop.call_at(when, self._ring).cancel)

    def _ring(self) -> None:
        self._alarm = None
        now = time.time()  # not the loop's time, which stands still while a machine sleeps
        due = []
        while self._waiting and self._waiting[0].due <= now:
            due.append(heapq.heappop(self._waiting))
        for start in range(0, len(due), GROUP):
            group = due[start : start + GROUP]
            size = sum(map(_size, group))
            self._firing.update(timer.id for timer in group)
            self._waiting_bytes -= size
            self._firing_bytes += size
            task = self._host.spawn(self._fire(group, size))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        if due and self._renewing is None:
            self._renewing = self._host.spawn(self._renew())
        self._set_alarm(GATHER / 2)

    async def _renew(self) -> None:
        """Keep the timers whose publishes take long, or another worker would fire them too and add to the load."""
        while slow := set(self._firing):
            await asyncio.sleep(LEAD / 4)
            if slow := slow & self._firing:
                await self._leave(defaultdict(list, {LEAD: [self._receipts[i] for i in slow if i in self._receipts]}))
        self._renewing = None

    async def _fire(self, due: list[Timer], size: int) -> None:
        errors = await asyncio.gather(*map(self._publish, due))
        fired: list[str] = []
        deadlines: Deadlines = defaultdict(list)
        for timer, error in zip(due, errors, strict=True):
            if error is None:
                fired.append(timer.id)
                continue
            refused = isinstance(error, InvalidEventError)  # as by the topic's schema, which will not pass soon
            deadlines[0 if self._stopped else LONGEST if refused else LEAD].append(self._receipts.pop(timer.id))
            self._report(f"A timer could not be published, and will be tried again. {error}", error)
        await self._leave(deadlines)
        await self._acknowledge(fired)
        self._firing.difference_update(timer.id for timer in due)
        self._firing_bytes -= size
        self._progress.notify()

    async def _publish(self, timer: Timer) -> PubSubError | None:
        try:
            await self._host.send([Message(timer.body, timer.id, timer.attributes, timer.key, topic=self._target)])
        except PubSubError as error:
            return error
        return None

    async def _acknowledge(self, fired: list[str]) -> None:
        try:
            await delete(self._connection, self._subscription, fired, self._receipts)
        except PubSubError as error:
            self._report(f"Timers that have fired could not be acked, so they may fire again. {error}", error)
            for timer_id in fired:
                self._receipts.pop(timer_id, None)

    async def _leave(self, deadlines: Deadlines) -> None:
        """A failure is harmless, and not tried again: the timers come back when their present lease ends."""

        async def leave(seconds: int, ack_ids: list[str]) -> None:
            try:
                await receipts.set_deadline(self._connection, self._subscription, ack_ids, seconds)
            except UnavailableError:
                pass
            except PubSubError as error:
                self._report(f"Timers could not be put off, so they come back sooner. {error}", error)

        await asyncio.gather(*(leave(seconds, ack_ids) for seconds, ack_ids in deadlines.items()))

    def _report(self, text: str, cause: PubSubError | None = None) -> None:
        """Report at most once in `LEAD` seconds: one cause may fail thousands of timers."""
        if not self._stopped and self._host.loop.time() >= self._quiet_until:
            self._quiet_until = self._host.loop.time() + LEAD
            self._host.report(caused(PubSubError(f"{self._subscription}: {text}"), cause))


def _size(timer: Timer) -> int:
    return len(timer.body) + OVERHEAD
