"""Which arrivals are an event over again, and how many attempts each has had. No I/O, and no clock of its own."""

import math
from collections import OrderedDict, deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

import msgspec

from ..errors import InvalidEventError
from ..event import TRACE_KEY, Event
from ..transport import Message
from .held import DONE, TWIN, Held

MEMORY = 10_000
MOMENT = 120.0
"""An event is remembered until that many others or seconds have passed, and for at most twice as long."""

KEPT_BYTES = 2**19
"""How much of the latest messages is kept whole. Of older ones only an exact copy is recognised, by its hash."""

NAMESAKES = 8
"""How many different events with one id are remembered."""

SOUGHT = 5.0
"""A message that comes again this many seconds after its ack was confirmed has been sought back."""

_OVERHEAD = 500
"""About what a message takes beside its body."""
_NO_MESSAGE = Message(b"")
_canonical = msgspec.json.Encoder(order="sorted").encode


class Repeats:
    """Remembers events by id, in two generations. Content is compared only when an id matches."""

    def __init__(self, decode: Callable[[Message], Event]) -> None:
        self.recent: dict[str, Held] = {}
        self.older: dict[str, Held] = {}
        self._decode = decode
        self._count = 0
        self._kept: deque[Held] = deque()
        self._kept_bytes = 0
        self._began = 0.0
        self._rewound: dict[str | None, tuple[int, float]] = {}
        """By ordering key, the `seq` of a released message, and until when those after it are expected again."""

    def age(self, now: float, count: int = 0) -> None:
        """Note that so many events have arrived, and begin a new generation if this one is full or old."""
        self._count += count
        if self._count < MEMORY and now - self._began < MOMENT:
            return
        began = self._began
        lasting = {
            event_id: held
            for event_id, held in self.older.items()
            if (held.stage is not DONE or began < (held.acked_at or 0) < math.inf) and event_id not in self.recent
        }
        self.older, self.recent = self.recent, lasting
        self._rewound = {key: rewind for key, rewind in self._rewound.items() if rewind[1] > now}
        self._count, self._began = 0, now

    def retire(self, done: Sequence[Held]) -> None:
        """Keep these for a while, and shrink the oldest to a fingerprint."""
        kept, size = self._kept, self._kept_bytes
        for held in done:
            kept.append(held)
            size += held.size + _OVERHEAD
        while size > KEPT_BYTES and len(kept) > 1:
            held = kept.popleft()
            size -= held.size + _OVERHEAD
            message = held.message
            held.fingerprint = _fingerprint(message) if message.attributes else hash(message.body)
            held.message = _NO_MESSAGE if message.key is None else Message(b"", "", _NO_MESSAGE.attributes, message.key)
        self._kept_bytes = size

    def forget(self) -> None:
        self.recent, self.older = {}, {}
        self._kept, self._kept_bytes = deque(), 0

    def note_release(self, held: Held, until: float) -> None:
        """The broker will send the later messages of this one's key again, acked or not."""
        seq, expected = self._rewound.get(held.message.key, (held.seq, 0.0))
        self._rewound[held.message.key] = min(seq, held.seq), max(expected, until)

    def original_of(self, held: Held, event_id: str, now: float) -> Held | None:
        """Remember an event whose id is known, and return the record that it repeats, if any."""
        latest = self.recent[event_id]
        if latest is held:
            latest = self.older[event_id]
        known = (latest, *latest.namesakes)
        original = self._find(held, known, now)
        if original is None or held.message.receipt is not None:
            latest.namesakes, held.namesakes = (), known[: NAMESAKES - 1]
            latest = held
        self.recent[event_id] = latest
        return original

    def _find(self, held: Held, known: tuple[Held, ...], now: float) -> Held | None:
        for other in known:
            if other.key == held.key and other.acked_at is not None and _is_copy(held.message, other):
                return other if now - other.acked_at <= SOUGHT or self._follows_a_nack(other, now) else None
        for other in known:
            returned = other.stage is DONE and other.acked_at is None
            if not (returned or other.given_up or other.stage is TWIN) and self._alike(held.message, other):
                return other
        return None

    def _follows_a_nack(self, acked: Held, now: float) -> bool:
        seq, until = self._rewound.get(acked.message.key, (0, 0.0))
        return now < until and acked.seq > seq

    def _alike(self, message: Message, other: Held) -> bool:
        """When in doubt they differ: a duplicate is allowed, and a loss is not."""
        if _is_copy(message, other):
            return True
        try:
            return other.fingerprint is None and self._content(message) == self._content(other.message)
        except (InvalidEventError, TypeError, ValueError, RecursionError, msgspec.EncodeError):
            return False

    def _content(self, message: Message) -> bytes:
        """Read it afresh, since a callback may have changed its event's data."""
        event = self._decode(message)
        extra = {key: value for key, value in event.extra.items() if key not in (TRACE_KEY, "time")}
        attributes = {name: value for name, value in message.attributes.items() if name != "ce-time"}
        return _canonical((event.type, event.run_id, event.data, extra, attributes))


def _is_copy(message: Message, other: Held) -> bool:
    known = _fingerprint(other.message) if other.fingerprint is None else other.fingerprint
    return message.key == other.message.key and _fingerprint(message) == known


def _fingerprint(message: Message) -> int:
    return hash((message.body, frozenset(message.attributes.items())) if message.attributes else message.body)


class Tally(NamedTuple):
    """What is known of a message that is with the broker."""

    seq: int
    attempt: int
    miscounted: bool
    failed: bool

    @classmethod
    def of(cls, held: Held) -> "Tally":
        return cls(held.seq, held.attempt, held.miscounted, held.failed)

    def on_return(self, stated: int, *, withholds_runs: bool) -> tuple[int, bool]:
        """Return its attempt and whether it is miscounted, given the broker's count, which may be none.

        Once that count has included another event's attempts it is ignored, so that each event gets all its calls.
        """
        if withholds_runs and (self.miscounted or not self.failed):
            return self.attempt, self.miscounted or stated > self.attempt
        return max(self.attempt, stated), False


class Returns:
    """Messages that were given back, by serial, should they come again."""

    def __init__(self) -> None:
        self.tallies: OrderedDict[object, Tally] = OrderedDict()
        self.refusals: OrderedDict[object, int] = OrderedDict()
        """How often each has been sent back since it was given up, where that is all that can be done with it."""

    def note(self, held: Held) -> None:
        self.tallies[held.key] = Tally.of(held)
        if len(self.tallies) > MEMORY:
            self.tallies.popitem(last=False)

    def refuse(self, held: Held) -> int:
        count = self.refusals[held.key] = self.refusals.pop(held.key, 0) + 1
        if len(self.refusals) > 10 * MEMORY:
            self.refusals.popitem(last=False)
        return count

    def forget(self) -> None:
        self.tallies.clear()
        self.refusals.clear()
