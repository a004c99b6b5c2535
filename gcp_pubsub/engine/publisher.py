"""Publishes on their way to a broker: gathered without a timer, retried, and kept in order."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Hashable, Iterable, Sequence
from typing import Any, Generic, TypeVar

from msgspec import Struct

from ..errors import ClosedError, InvalidEventError, PubSubError, UnavailableError
from ..options import check_seconds
from ..runtime.failures import as_pubsub_error, caused, copied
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

MAX_REQUESTS = 256
"""Every request counts as at least this fraction of the byte cap, which so caps their number too."""


class _Parcel(Struct):
    """The items of one call to `send`, which share a future."""

    outcome: asyncio.Future[Any]
    items: Sequence[Any]
    pack: Callable[[Any], Packed[Any]]
    deadline: float
    left: int
    results: list[Any] | None = None
    failures: dict[int, PubSubError] | None = None


class _Ticket(Struct):
    parcel: _Parcel
    position: int
    destination: Hashable
    sequence: Hashable | None
    payload: Any
    """`None` past the byte cap, to be packed again when its turn comes."""
    size: int
    over: bool = False


class _Line:
    """The publishes for one destination. It exists only while there are any."""

    __slots__ = ("queue", "senders", "sending", "starting", "trouble")

    def __init__(self) -> None:
        self.queue: deque[_Ticket] = deque()
        self.sending: dict[int, list[_Ticket]] = {}
        self.senders = 0
        self.starting = False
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
        parcel = _Parcel(loop.create_future(), items, pack, loop.time() + self._timeout, len(items))
        tickets: list[_Ticket] = []
        room = self._room
        for item in items:
            destination, sequence, payload, size = pack(item)
            if room > 0:
                room -= size
                tickets.append(_Ticket(parcel, len(tickets), destination, sequence, payload, size))
            else:
                tickets.append(_Ticket(parcel, len(tickets), destination, sequence, None, size))
        self._room = room
        for ticket in tickets:
            lines = self._unordered if ticket.sequence is None else self._ordered
            line = lines.get(ticket.destination)
            if line is None:
                line = lines[ticket.destination] = _Line()
            line.queue.append(ticket)
            if not line.starting and line.senders < (UNORDERED_REQUESTS if ticket.sequence is None else 1):
                self._add_sender(lines, ticket.destination, line)
        if not tickets:
            parcel.outcome.set_result(None)
        return parcel.outcome

    async def flush(self) -> None:
        if outcomes := {ticket.parcel.outcome for line in self._lines() for ticket in line.unsent()}:
            await asyncio.wait(outcomes)

    async def close(self) -> None:
        for line in self._lines():
            if unsent := line.unsent():
                _fail(unsent, ClosedError(f"The bus closed before {self._name(unsent)} confirmed this publish."))

    def _lines(self) -> list[_Line]:
        return [*self._ordered.values(), *self._unordered.values()]

    def _add_sender(self, lines: dict[Hashable, _Line], destination: Hashable, line: _Line) -> None:
        line.starting = True
        line.senders += 1
        self._runtime.spawn(self._drain(lines, destination, line))

    async def _drain(self, lines: dict[Hashable, _Line], destination: Hashable, line: _Line) -> None:
        line.starting = False
        try:
            while line.queue:
                batch = self._next_batch(line.queue)
                if lines is self._unordered and line.queue and not line.starting and line.senders < UNORDERED_REQUESTS:
                    self._add_sender(lines, destination, line)
                line.sending[id(batch)] = batch
                await self._deliver(line, _wanted(batch))
                self._unpack(line.sending.pop(id(batch)))
                await asyncio.sleep(0)  # the callers just woken often publish again, and can share the next request
        finally:
            line.senders -= 1
            if not line.senders:
                del lines[destination]
                if line.queue or line.sending:  # cancelled, and no one else is left to send them
                    self._cut_off(line)

    def _cut_off(self, line: _Line) -> None:
        if unsent := line.unsent():
            _fail(unsent, UnavailableError(f"A publish to {self._name(unsent)} was cut off. Try again."))
        for tickets in (line.queue, *line.sending.values()):
            self._unpack(tickets)

    def _unpack(self, tickets: Iterable[_Ticket]) -> None:
        self._room += sum([ticket.size for ticket in tickets if ticket.payload is not None])

    def _next_batch(self, queue: deque[_Ticket]) -> list[_Ticket]:
        batch: list[_Ticket] = []
        room = self._request_bytes
        for _ in range(min(len(queue), self._request_items)):
            room -= queue[0].size
            if room < 0 and batch:
                break
            batch.append(queue.popleft())
        return batch

    async def _deliver(self, line: _Line, batch: list[_Ticket]) -> None:
        pauses = None
        while batch:
            deadline = batch[0].parcel.deadline
            limit = asyncio.timeout_at(deadline)
            try:
                async with limit:
                    if pauses is not None:
                        await asyncio.sleep(next(pauses))
                    await self._request(batch)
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
                    expired = [ticket for ticket in batch if ticket.parcel.deadline <= now]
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

    async def _request(self, batch: list[_Ticket]) -> None:
        cost = max(self._least_cost, sum([ticket.size for ticket in batch]))
        await self._in_flight.take(cost)
        try:
            payloads = [_repacked(ticket) if ticket.payload is None else ticket.payload for ticket in batch]
            results = await self._write(batch[0].destination, payloads)
        finally:
            payloads = []  # a failure's traceback keeps this frame
            self._in_flight.give(cost)
        if results is not None:
            for ticket, result in zip(batch, results, strict=True):
                parcel = ticket.parcel
                if parcel.results is None:
                    parcel.results = [None] * len(parcel.items)
                parcel.results[ticket.position] = result
        _settle(batch)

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
    return ticket.parcel.pack(ticket.parcel.items[ticket.position])[2]


def _wanted(tickets: list[_Ticket]) -> list[_Ticket]:
    return [ticket for ticket in tickets if not (ticket.over or ticket.parcel.outcome.done())]


def _fail(tickets: list[_Ticket], error: PubSubError) -> None:
    for ticket in tickets:
        if not ticket.over:
            parcel = ticket.parcel
            parcel.failures = parcel.failures or {}
            parcel.failures[ticket.position] = error
    _settle(tickets)


def _settle(tickets: list[_Ticket]) -> None:
    for ticket in tickets:
        if ticket.over:
            continue
        ticket.over = True
        parcel = ticket.parcel
        parcel.left -= 1
        if parcel.left or parcel.outcome.done():
            continue
        if parcel.failures is None:
            parcel.outcome.set_result(parcel.results)
        else:
            error = copied(parcel.failures[min(parcel.failures)])
            error.unsent = [parcel.items[position] for position in sorted(parcel.failures)]
            parcel.outcome.set_exception(error)
