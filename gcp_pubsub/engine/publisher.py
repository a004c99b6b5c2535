"""Publishes on their way to a broker: gathered without a timer, retried, and kept in order."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Hashable, Iterable, Sequence
from operator import attrgetter
from time import monotonic
from typing import Any, Generic, TypeVar

from msgspec import Struct

from ..errors import ClosedError, InvalidEventError, PubSubError, UnavailableError
from ..options import check_seconds
from ..runtime.failures import as_pubsub_error, caused, copied, is_own_cancellation
from ..runtime.tasks import Runtime
from ..runtime.waiting import Budget, backoff
from ..transport import Unreachable

Item = TypeVar("Item")
Payload = TypeVar("Payload")
Result = TypeVar("Result")

Packed = tuple[Hashable, Hashable | None, Payload, int]
"""An item's destination and sequence, as `Transport.route` gives them; what is sent for it; and that thing's size."""

UNORDERED_REQUESTS = 4
"""How many requests a destination has in flight for what needs no order."""

PACE = 0.001
"""Each turn of the loop starts one request, and one more for each time that it took this many seconds."""

LONE_REQUESTS = 8
"""A turn starts this many instead of one while waiting gathers nothing, as when each event has a run of its own."""

MAX_REQUESTS = 256
"""Every request counts as at least this fraction of the byte cap, which so caps their number too."""

_size = attrgetter("size")


class _Parcel(Struct):
    """What the several items of one call to `send` have come to so far."""

    left: int
    results: list[Any]
    failures: dict[int, tuple[Any, PubSubError]] = {}


class _Ticket(Struct, gc=False):
    """One item on its way. The cycle collector does not see it, so it lets go of its future when it is over."""

    outcome: asyncio.Future[Any] | None
    item: Any
    pack: Callable[[Any], Packed[Any]]
    deadline: float
    sequence: Hashable | None
    payload: Any
    """`None` past the byte cap, to be packed again when its turn comes."""
    size: int
    parcel: _Parcel | None = None
    position: int = 0


class _Line:
    """The publishes for one destination. It exists only while there are any."""

    __slots__ = ("destination", "most_requests", "queue", "ready", "sending", "trouble")

    def __init__(self, destination: Hashable, most_requests: int) -> None:
        self.destination = destination
        self.most_requests = most_requests
        self.queue: deque[_Ticket] = deque()
        self.sending: dict[int, list[_Ticket]] = {}
        self.ready = False
        """Whether it waits for its turn to send."""
        self.trouble: UnavailableError | None = None

    def unsent(self) -> list[_Ticket]:
        return _wanted([*(ticket for batch in self.sending.values() for ticket in batch), *self.queue])


class Publisher(Generic[Payload, Result]):
    """Sends at once when a destination is idle, and gathers while its request is in flight.

    `write(destination, payloads)` makes one request, and returns a result for each payload, or `None`. It is tried
    again on `UnavailableError` until `timeout`, and in halves on `InvalidEventError`. `describe(payload)` names the
    resource in errors.
    """

    def __init__(
        self,
        runtime: Runtime,
        write: Callable[[Any, list[Payload]], Awaitable[Sequence[Result] | None]],
        describe: Callable[[Payload], str],
        *,
        timeout: float,
        request_items: int = 1000,
        request_bytes: int = 4 * 2**20,
        max_bytes: int = 64 * 2**20,
    ) -> None:
        check_seconds("publish_timeout", timeout)
        self._runtime = runtime
        self._write = write
        self._describe = describe
        self._timeout = timeout
        self._request_items = request_items
        self._request_bytes = request_bytes
        self._least_cost = max_bytes // MAX_REQUESTS
        self._in_flight = Budget(max_bytes)
        self._room = max_bytes
        """How many more bytes may wait in packed form."""
        self._ordered: dict[Hashable, _Line] = {}
        self._unordered: dict[Hashable, _Line] = {}
        self._ready: deque[_Line] = deque()
        self._starting = 0
        self._started_at = 0.0

    @property
    def trouble(self) -> str | None:
        """Why publishes are being tried again, if any are."""
        return next((str(line.trouble) for line in self._lines() if line.trouble), None)

    def send(
        self, items: Sequence[Item], pack: Callable[[Item], Packed[Payload]]
    ) -> asyncio.Future[list[Result | None] | None]:
        """Pack all the items, or raise and send none. Then queue each behind the others for its destination.

        The future has their results once all are over. Or it has the first failure, with those that failed as `unsent`.
        Cancelling it withdraws the items that are not yet in flight.
        """
        loop = self._runtime.loop
        outcome, deadline = loop.create_future(), loop.time() + self._timeout
        if len(items) == 1:
            destination, sequence, payload, size = pack(items[0])
            kept = payload if self._room > 0 else None
            self._queue(destination, _Ticket(outcome, items[0], pack, deadline, sequence, kept, size))
            return outcome
        parcel = _Parcel(len(items), [None] * len(items))
        tickets, room = [], self._room
        for position, item in enumerate(items):
            destination, sequence, payload, size = pack(item)
            kept = payload if room > 0 else None
            room -= size
            tickets.append(
                (destination, _Ticket(outcome, item, pack, deadline, sequence, kept, size, parcel, position))
            )
        for destination, ticket in tickets:
            self._queue(destination, ticket)
        if not items:
            outcome.set_result(None)
        return outcome

    async def flush(self) -> None:
        if outcomes := {ticket.outcome for line in self._lines() for ticket in line.unsent() if ticket.outcome}:
            await asyncio.wait(outcomes)

    async def close(self) -> None:
        for line in self._lines():
            if unsent := line.unsent():
                _fail(unsent, ClosedError(f"The bus closed before {self._name(unsent)} confirmed this publish."))

    def _lines(self) -> list[_Line]:
        return [*self._ordered.values(), *self._unordered.values()]

    def _queue(self, destination: Hashable, ticket: _Ticket) -> None:
        if ticket.payload is not None:
            self._room -= ticket.size
        lines = self._unordered if ticket.sequence is None else self._ordered
        line = lines.get(destination)
        if line is None:
            line = lines[destination] = _Line(destination, UNORDERED_REQUESTS if ticket.sequence is None else 1)
        line.queue.append(ticket)
        if not line.ready:
            self._line_up(line)

    def _line_up(self, line: _Line) -> None:
        """Have a line wait for its turn to send, if it has something to send and may."""
        if line.queue and not line.ready and len(line.sending) < line.most_requests:
            line.ready = True
            self._ready.append(line)
            if not self._starting:
                self._start(1)

    def _start(self, count: int) -> None:
        self._started_at = monotonic()
        for _ in range(min(count, len(self._ready))):
            self._starting += 1
            self._runtime.spawn(self._take_turn(self._ready.popleft()))

    async def _take_turn(self, line: _Line) -> None:
        """Send one request. The next lines start on the loop's next turn, so that a busy loop sends fuller requests."""
        self._starting -= 1
        if self._ready and not self._starting:
            least = LONE_REQUESTS if len(line.queue) == 1 else 1
            self._start(least + int((monotonic() - self._started_at) / PACE))
        batch = self._next_batch(line.queue)
        line.sending[id(batch)], line.ready = batch, False
        self._line_up(line)
        try:
            await self._deliver(line, _wanted(batch))
        except asyncio.CancelledError as error:
            if is_own_cancellation(error):  # the loop is ending, and no later turn will come
                batch += line.queue
                line.queue.clear()
            if cut := _wanted(batch):
                self._give_up(line, cut, UnavailableError(f"A publish to {self._name(cut)} was cut off. Try again."))
            raise
        finally:
            self._unpack(line.sending.pop(id(batch)))
            self._line_up(line)
            if not (line.ready or line.sending):
                del (self._ordered if line.most_requests == 1 else self._unordered)[line.destination]

    def _unpack(self, tickets: Iterable[_Ticket]) -> None:
        self._room += sum([ticket.size for ticket in tickets if ticket.payload is not None])

    def _next_batch(self, queue: deque[_Ticket]) -> list[_Ticket]:
        batch: list[_Ticket] = []
        room = self._request_bytes
        if len(queue) <= self._request_items and sum(map(_size, queue)) <= room:
            batch += queue
            queue.clear()
        for _ in range(min(len(queue), self._request_items)):
            room -= queue[0].size
            if room < 0 and batch:
                break
            batch.append(queue.popleft())
        return batch

    async def _deliver(self, line: _Line, batch: list[_Ticket]) -> None:
        pauses = None
        while batch:
            deadline = batch[0].deadline
            limit = asyncio.timeout_at(deadline)
            try:
                async with limit:
                    if pauses is not None:
                        await asyncio.sleep(next(pauses))
                    await self._request(line, batch)
                line.trouble = None
                return
            except Unreachable as error:
                self._give_up(line, batch, error)
            except UnavailableError as error:
                line.trouble, pauses = error, pauses or backoff()
            except InvalidEventError as error:
                await self._single_out(line, batch, error)
            except Exception as error:
                if limit.expired():
                    now = max(deadline, self._runtime.loop.time())
                    expired = [ticket for ticket in batch if ticket.deadline <= now]
                    self._give_up(line, expired, self._timed_out(expired, line.trouble))
                else:
                    self._give_up(line, batch, as_pubsub_error(error, f"Publishing to {self._name(batch)}"))
            batch = _wanted(batch)

    async def _single_out(self, line: _Line, batch: list[_Ticket], error: InvalidEventError) -> None:
        """Find the items for whose sake a whole request was refused."""
        if len(batch) == 1:
            self._give_up(line, batch, error)
            return
        await self._deliver(line, _wanted(batch[: len(batch) // 2]))
        await self._deliver(line, _wanted(batch[len(batch) // 2 :]))

    async def _request(self, line: _Line, batch: list[_Ticket]) -> None:
        cost = max(self._least_cost, sum(map(_size, batch)))
        await self._in_flight.take(cost)
        try:
            payloads = [_repacked(ticket) if ticket.payload is None else ticket.payload for ticket in batch]
            results = await self._write(line.destination, payloads)
        finally:
            payloads = []  # a failure's traceback keeps this frame
            self._in_flight.give(cost)
        _settle(batch, results)

    def _name(self, tickets: list[_Ticket]) -> str:
        try:
            return self._describe(_repacked(tickets[0]) if tickets[0].payload is None else tickets[0].payload)
        except PubSubError:  # its data has been changed meanwhile, and can no longer be packed
            return "the broker"

    def _timed_out(self, expired: list[_Ticket], last_error: UnavailableError | None) -> PubSubError:
        detail = last_error or "Check the broker and the network, or raise publish_timeout."
        message = f"A publish to {self._name(expired)} was not confirmed within {self._timeout:g} s. {detail}"
        return caused(UnavailableError(message), last_error)

    def _give_up(self, line: _Line, failed: list[_Ticket], error: PubSubError) -> None:
        _fail(failed, error)
        if sequences := {ticket.sequence for ticket in failed} - {None}:
            overtaking = copied(error)
            overtaking.args = (f"Not sent, so as not to overtake an earlier event of its run that failed: {error}",)
            _fail([ticket for ticket in line.unsent() if ticket.sequence in sequences], overtaking)


def _repacked(ticket: _Ticket) -> Any:
    return ticket.pack(ticket.item)[2]


def _wanted(tickets: list[_Ticket]) -> list[_Ticket]:
    return [ticket for ticket in tickets if ticket.outcome is not None and not ticket.outcome.done()]


def _settle(tickets: list[_Ticket], results: Sequence[object] | None) -> None:
    if results is not None and len(results) != len(tickets):
        raise PubSubError(f"The transport gave {len(results)} results for {len(tickets)} messages.")
    for place, ticket in enumerate(tickets):
        outcome, parcel, ticket.outcome = ticket.outcome, ticket.parcel, None
        if outcome is None or outcome.done():
            continue
        if parcel is None:
            outcome.set_result(None if results is None else [results[place]])
            continue
        if results is not None:
            parcel.results[ticket.position] = results[place]
        parcel.left -= 1
        if not parcel.left:
            _conclude(outcome, parcel)


def _fail(tickets: list[_Ticket], error: PubSubError) -> None:
    for ticket in _wanted(tickets):
        outcome, parcel = ticket.outcome, ticket.parcel or _Parcel(1, [])
        ticket.outcome = ticket.parcel = None
        parcel.failures[ticket.position] = ticket.item, error
        parcel.left -= 1
        if outcome is not None and not parcel.left:
            _conclude(outcome, parcel)


def _conclude(outcome: asyncio.Future[Any], parcel: _Parcel) -> None:
    if not parcel.failures:
        outcome.set_result(None if parcel.results.count(None) == len(parcel.results) else parcel.results)
        return
    failures = [parcel.failures[position] for position in sorted(parcel.failures)]
    parcel.failures.clear()
    error = copied(failures[0][1])
    error.unsent = [item for item, _ in failures]
    outcome.set_exception(error)
