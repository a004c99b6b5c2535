"""A group's dead letters: a topic, and a subscription that holds what is published to it."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import Awaitable, Callable, Collection
from datetime import datetime
from typing import NamedTuple

from grpc import StatusCode

from ...delivery.runtime import backoff
from ...delivery.seam import Delivery
from ...errors import InvalidEventError, NotFoundError, UnavailableError
from ...event import UNDATED
from ...reports import DeadLetter
from . import messages, protos, receipts, status
from .connection import Connection
from .names import GroupPaths, bounded
from .protos import Message
from .resources import Resources
from .sender import Sender

HOLD = 300
"""For how many seconds a letter that has been looked at stays hidden, should the process die before releasing it."""

SILENCE = 5.0
"""For how many seconds Pull must bring nothing before a subscription counts as empty. One empty reply proves little."""

EMULATOR_SILENCE = 0.3
EMULATOR_PULL = 1.5
"""The deadline of a Pull on the emulator, which answers an empty one a second before that."""

ROUND_LETTERS = 10_000
ROUND_BYTES = 64 * 2**20
"""Pull brings letters in any order. This many are gathered and sorted, so that a redrive keeps each run's order."""

CLOCK_SKEW = 5.0
"""A letter parked this many seconds after a scan began does not prolong it, or a steady trickle would for ever."""

TRUST = 5.0
"""For how many seconds parking relies on having seen the holding subscription, which spares the admin quota."""

_SERVICE_COUNT = "CloudPubSubDeadLetterSourceDeliveryCount"


class _Held(NamedTuple):
    letter: DeadLetter
    message_id: str
    attributes: dict[str, str]
    parked_at: int

    @property
    def identity(self) -> tuple[str, int]:
        """What two copies of one letter share. An id alone is shared by an event and those forwarded from it."""
        return self.letter.id, hash(self.letter.raw)


Visit = Callable[[list[_Held]], Awaitable[list[_Held]]]
"""Looks at some letters, and returns those to delete."""


class DeadLetters:
    def __init__(self, connection: Connection, resources: Resources, sender: Sender, topic: str, group: str) -> None:
        self._connection = connection
        self._resources = resources
        self._sender = sender
        self._topic = topic
        self._group = group
        self._trusted_until = 0.0

    async def park(self, delivery: Delivery, error: str) -> None:
        paths = await self._paths()
        now = self._connection.runtime.loop.time
        if self._connection.config.create and now() >= self._trusted_until:
            await self._resources.ensure_dead_letters(paths)  # a topic without a subscription keeps nothing
            self._trusted_until = now() + TRUST
        attributes = messages.dead_letter_attributes(delivery, error)
        await self._sender.send_dead_letter(paths.dead_topic, delivery.raw, attributes)

    async def peek(self, limit: int) -> list[DeadLetter]:
        found: dict[tuple[str, int], _Held] = {}

        async def note(page: list[_Held]) -> list[_Held]:
            found.update((held.identity, held) for held in page)
            return []

        await self._scan(note, lambda: limit - len(found))
        return [held.letter for held in sorted(found.values(), key=_in_order)][:limit]

    async def redrive(self, ids: Collection[str] | None) -> int:
        stamp = {messages.REDRIVE_GROUP: bounded(self._group), messages.REDRIVE_ID: secrets.token_hex(8)}
        sent: set[tuple[str, int]] = set()

        async def resend(page: list[_Held]) -> list[_Held]:
            chosen, publishes = [], []
            for held in page:
                letter, attributes = held.letter, messages.carried_over(held.attributes)
                failed_again = attributes.get(messages.REDRIVE_ID) == stamp[messages.REDRIVE_ID]
                if letter.event is None or failed_again or not (ids is None or letter.id in ids):
                    continue
                chosen.append(held)
                if held.identity not in sent:
                    sent.add(held.identity)
                    attributes |= messages.known_by(letter.event) | stamp
                    publishes.append(self._sender.send(self._topic, letter.event.run_id, letter.raw, attributes))
            await asyncio.gather(*publishes)
            return chosen

        await self._scan(resend)
        return len(sent)

    async def discard(self, ids: Collection[str]) -> int:
        deleted: set[tuple[str, int]] = set()

        async def choose(page: list[_Held]) -> list[_Held]:
            chosen = [held for held in page if held.letter.id in ids]
            deleted.update(held.identity for held in chosen)
            return chosen

        await self._scan(choose)
        return len(deleted)

    async def _paths(self) -> GroupPaths:
        return (await self._connection.open()).group(self._topic, self._group)

    async def _scan(self, visit: Visit, wanted: Callable[[], int] = lambda: ROUND_LETTERS) -> None:
        """Show `visit` every letter once. Those that it leaves stay leased until the end, so that Pull moves on."""
        connection = self._connection
        path = (await self._paths()).dead_subscription
        leased: dict[str, str] = {}
        horizon = (time.time() + CLOCK_SKEW) * 1e9
        more = True
        try:
            while more and wanted() > 0:
                fresh, more = await self._gather(path, wanted(), leased, horizon)
                done = [held.message_id for held in await visit(sorted(fresh, key=_in_order))]
                await connection.persist(self._delete, path, done, leased)
        except NotFoundError:
            if leased or not connection.config.create:
                raise
        finally:
            with contextlib.suppress(UnavailableError):
                await connection.runtime.shielded(receipts.set_deadline(connection, path, list(leased.values()), 0))

    async def _delete(self, path: str, message_ids: list[str], leased: dict[str, str]) -> None:
        """Ack those of the letters that are still in `leased`, and take them out. Raise if any is left."""
        ack_ids = {message_id: leased[message_id] for message_id in message_ids if message_id in leased}
        refused = await receipts.acknowledge(self._connection, path, list(ack_ids.values()))
        for message_id, ack_id in ack_ids.items():
            if ack_id not in refused:
                del leased[message_id]
        if refused:
            raise next(iter(refused.values()))

    async def _gather(self, path: str, count: int, leased: dict[str, str], horizon: float) -> tuple[list[_Held], bool]:
        """Lease a round of letters not yet in `leased`. Return them, and whether there may be more."""
        connection = self._connection
        now = connection.runtime.loop.time
        silence = EMULATOR_SILENCE if connection.config.emulator else SILENCE
        fresh: list[_Held] = []
        size = fruitless = 0
        began = progressed = now()
        pauses = backoff(silence / 20, silence / 5)
        while len(fresh) < count and size < ROUND_BYTES and now() < began + HOLD / 2:
            received = await connection.persist(self._pull, path, min(count - len(fresh), 1000))
            new = {one.message.message_id: _read(one) for one in received if one.message.message_id not in leased}
            leased |= {one.message.message_id: one.ack_id for one in received}
            await connection.persist(receipts.set_deadline, connection, path, [one.ack_id for one in received], HOLD)
            fresh += new.values()
            size += sum(len(held.letter.raw) for held in new.values())
            if any(held.parked_at < horizon for held in new.values()):
                progressed, fruitless = now(), 0
            elif fruitless and now() >= progressed + silence:
                return fresh, False
            else:
                fruitless += 1
                await asyncio.sleep(next(pauses))
        return fresh, True

    async def _pull(self, path: str, count: int) -> list[Message]:
        """Wait for some messages, and return them or none. A Pull that may not wait can miss those that are there."""
        request = protos.PULL.request(subscription=path, max_messages=count)
        patience = EMULATOR_PULL if self._connection.config.emulator else SILENCE
        try:
            response = await self._connection.send(protos.PULL, request, patience)
        except UnavailableError as error:
            if status.code_of(error) is not StatusCode.DEADLINE_EXCEEDED:
                raise
            request.return_immediately = True  # only an answer tells an empty subscription from a dead connection
            response = await self._connection.send(protos.PULL, request, SILENCE)
        return list(response.received_messages)


def _read(received: Message) -> _Held:
    message = received.message
    attributes = dict(message.attributes)
    count = attributes.get(messages.ATTEMPT) or attributes.get(_SERVICE_COUNT, "")
    error = attributes.get(messages.ERROR)
    if error is None:
        error = f"Pub/Sub gave up after {count or 'too many'} deliveries. Did the event crash its workers?"
    try:
        event = messages.read(message, message.data, int(count) if count.isdecimal() else 1)
    except InvalidEventError:
        event = None
    letter = DeadLetter(message.message_id if event is None else event.id, event, error, message.data)
    return _Held(letter, message.message_id, attributes, message.publish_time.ToNanoseconds())


def _in_order(held: _Held) -> tuple[int, datetime]:
    """Publish times are whole milliseconds, so they can tie."""
    return held.parked_at, UNDATED if held.letter.event is None else held.letter.event.created_at
