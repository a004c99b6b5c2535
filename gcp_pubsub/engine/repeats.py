"""Which arrivals are an event over again, and how many attempts each has had. No I/O, and no clock of its own."""

import math
import struct
from collections import OrderedDict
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

KEPT_BYTES = 2**18
"""How much of the latest messages is kept whole. Of older ones only an exact copy is recognised, by its hash."""

NAMESAKES = 8
"""How many different events with one id are remembered."""

SOUGHT = 5.0
"""A message that comes again this many seconds after its ack was confirmed has been sought back."""

_OVERHEAD = 500
"""About what a message takes beside its body."""
_NO_MESSAGE = Message(b"")
_NO_SERIAL = -1
"""No hash has this value."""
_PACKED = struct.Struct("qqqd")
"""The fingerprint, key, `seq` and `acked_at` of a record that was simply handled, in a quarter of its memory."""
_canonical = msgspec.json.Encoder(order="sorted").encode


class Repeats:
    """Remembers events by id, in two generations. Content is compared only when an id matches."""

    def __init__(self, decode: Callable[[Message], Event]) -> None:
        self.recent: dict[str, Held | bytes] = {}
        self.older: dict[str, Held | bytes] = {}
        self._decode = decode
        self.most = MEMORY
        """The size of `recent` at which it is full."""
        self._kept: list[list[Held]] = [[], []]
        self._kept_bytes = 0
        self._began = 0.0
        self._rewound: dict[str | None, tuple[int, float]] = {}
        """By ordering key, the `seq` of a released message, and until when those after it are expected again."""

    def age(self, now: float) -> None:
        """Begin a new generation if this one is full or old. What is still held, or was lately, is carried over."""
        if len(self.recent) < self.most and now - self._began < MOMENT:
            return
        began = self._began
        lasting: dict[str, Held | bytes] = {
            event_id: held
            for event_id, held in self.older.items()
            if type(held) is Held  # a packed one is already in the generation of its ack
            and (held.stage is not DONE or began < (held.acked_at or 0) < math.inf)
            and event_id not in self.recent
        }
        self.older, self.recent = self.recent, lasting
        if not (self.older or self.recent):
            self.forget()
        self._rewound = {key: rewind for key, rewind in self._rewound.items() if rewind[1] > now}
        self.most, self._began = len(lasting) + MEMORY, now

    def retire(self, done: Sequence[Held], size: int) -> None:
        """Keep the messages of these, of that size together, for a while. The oldest shrink to a fingerprint."""
        if not self.recent and not self.older:
            return
        self._kept[-1] += done
        self._kept_bytes += size + _OVERHEAD * len(done)
        if self._kept_bytes > KEPT_BYTES:
            older, latest = self._kept
            cut = _start_of_tail(latest) if size > KEPT_BYTES else 0
            self._shrink(older + latest[:cut])
            self._kept, self._kept_bytes = [latest[cut:], []], 0

    def forget(self) -> None:
        self.recent, self.older = {}, {}
        self._kept, self._kept_bytes = [[], []], 0

    def note_release(self, held: Held, until: float) -> None:
        """The broker will send the later messages of this one's key again, acked or not."""
        seq, expected = self._rewound.get(held.message.key, (held.seq, 0.0))
        self._rewound[held.message.key] = min(seq, held.seq), max(expected, until)

    def original_of(self, held: Held, event_id: str, now: float) -> Held | None:
        """Remember an event whose id is known, and return the record that it repeats, if any."""
        entry = self.recent[event_id]
        latest = _unpacked(self.older[event_id] if entry is held else entry)
        known = (latest, *latest.namesakes)
        original = self._find(held, known, now)
        if original is None or held.message.receipt is not None:
            held.repeat = original is not None
            latest.namesakes, held.namesakes = (), known if len(known) < NAMESAKES else _thinned(known)
            latest = held
        self.recent[event_id] = latest
        return original

    def _shrink(self, done: list[Held]) -> None:
        recent, older, pack = self.recent, self.older, _PACKED.pack
        for held in done:
            message, event_id, acked_at = held.message, held.event_id, held.acked_at
            key = _NO_SERIAL if message.receipt is None else hash(held.key)
            home = recent if event_id in recent else older
            if acked_at is None or held.given_up or held.repeat or held.namesakes or home.get(event_id) is not held:
                held.fingerprint, held.key, held.message = _fingerprint(message), key, _NO_MESSAGE
                continue
            if home is older and self._began < acked_at < math.inf:  # `age` would carry it over
                del older[event_id]
                home = recent
            home[event_id] = pack(_fingerprint(message), key, held.seq, acked_at)

    def _find(self, held: Held, known: tuple[Held, ...], now: float) -> Held | None:
        for other in known:
            serial = held.key if other.fingerprint is None else hash(held.key)
            if other.key == serial and other.acked_at is not None and _is_copy(held.message, other):
                return other if now - other.acked_at <= SOUGHT or self._follows_a_nack(held, other, now) else None
        for other in known:
            returned = other.stage is DONE and other.acked_at is None
            if not (returned or other.given_up or other.stage is TWIN) and self._alike(held.message, other):
                return other
        return None

    def _follows_a_nack(self, held: Held, acked: Held, now: float) -> bool:
        seq, until = self._rewound.get(held.message.key, (0, 0.0))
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


def _unpacked(entry: Held | bytes) -> Held:
    if isinstance(entry, Held):
        return entry
    fingerprint, key, seq, acked_at = _PACKED.unpack(entry)
    return Held(_NO_MESSAGE, key, 0, seq, math.inf, math.inf, stage=DONE, fingerprint=fingerprint, acked_at=acked_at)


def _start_of_tail(done: list[Held]) -> int:
    """Return from where on they fit `KEPT_BYTES`, but for the one that passes it."""
    room = KEPT_BYTES
    for cut in range(len(done) - 1, 0, -1):
        room -= done[cut].size
        if room < 0:
            return cut
    return 0


def _thinned(known: tuple[Held, ...]) -> tuple[Held, ...]:
    """Forget the oldest, but a copy before an original, which may still be running or be sought back."""
    least = next((other for other in reversed(known) if other.repeat), known[-1])
    return tuple(other for other in known if other is not least)


def _is_copy(message: Message, other: Held) -> bool:
    return _fingerprint(message) == (_fingerprint(other.message) if other.fingerprint is None else other.fingerprint)


def _fingerprint(message: Message) -> int:
    if message.attributes:
        return hash((message.body, message.key, frozenset(message.attributes.items())))
    return hash((message.body, message.key))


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
