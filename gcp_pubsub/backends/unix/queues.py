"""A group at the broker: which connection gets which event, and what is kept until it is acked."""

import itertools
import uuid
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Protocol

import msgspec
from msgspec.structs import replace

from ...delivery.intake import overflow_error
from ...errors import PubSubError
from ...stream import QUEUE_BYTES, QUEUE_EVENTS
from .frames import EVENT, PARK, PUT, Frame, dump

_next_place = itertools.count().__next__
_next_early_place = itertools.count(-(2**62)).__next__


class Peer(Protocol):
    """A client, as the broker sees it."""

    python: bool
    """Whether it has said hello, and so acks."""

    def send(self, line: bytes) -> None:
        """Queue a frame, whatever is queued already."""

    def offer(self, line: bytes, topic: str) -> None:
        """Queue an event that is not kept, unless the client is too far behind."""


class Head(msgspec.Struct):
    """What a broker needs to know of an event."""

    id: str | None = None
    run_id: str | None = msgspec.field(default=None, name="runId")


_decode_head = msgspec.json.Decoder(Head).decode


def head_of(event: msgspec.Raw) -> Head:
    try:
        return _decode_head(event)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return Head()  # its subscribers will report it


@dataclass(slots=True)
class _Entry:
    key: str
    run_id: str | None
    event: msgspec.Raw
    attempt: int
    place: int
    holder: Peer | None = None


@dataclass(slots=True)
class _Run:
    holder: Peer
    keys: set[str] = field(default_factory=set)


class GroupQueue:
    """Connections take turns, but a run stays with the one that has unsettled events of it.

    If that one has unsubscribed, the run's later events wait until it has acked or released the earlier ones.
    """

    def __init__(self, topic: str, name: str, report: Callable[[PubSubError], None]) -> None:
        self.members: dict[Peer, bool] = {}
        """In the order of their turns, each with whether it wants its runs in order."""
        self.dead: dict[str, Frame] = {}
        self._topic = topic
        self._name = name
        self._report = report
        self._entries: dict[str, _Entry] = {}
        self._waiting: list[_Entry] = []
        self._runs: dict[str | None, _Run] = {}
        self._bytes = self._dead_bytes = 0
        self._overflowing = False
        self._unblocked = False

    @property
    def idle(self) -> bool:
        return not (self.members or self._entries)

    @property
    def keeps_anything(self) -> bool:
        return bool(self._waiting or self.dead)

    def join(self, peer: Peer, *, ordered: bool) -> None:
        self.members[peer] = ordered
        self._unblocked = True

    def leave(self, peer: Peer) -> None:
        self.members.pop(peer, None)

    def disconnect(self, peer: Peer, *, alive: bool) -> None:
        """Forget a connection. What it had comes again, unless it is `alive` to tell the next broker."""
        self.leave(peer)
        for entry in [entry for entry in self._entries.values() if entry.holder is peer]:
            if alive:
                self._forget(entry)
            else:
                self._take_back(entry, (entry.attempt or 1) + 1)

    def add(self, key: str, run_id: str | None, event: msgspec.Raw, attempt: int = 0) -> None:
        if key in self._entries:
            return
        if len(self._entries) >= QUEUE_EVENTS or self._bytes >= QUEUE_BYTES:
            if not self._overflowing:
                self._overflowing = True
                self._report(overflow_error(f"topic {self._topic!r} (group {self._name!r})"))
            return
        if len(self._entries) < QUEUE_EVENTS // 2 and self._bytes < QUEUE_BYTES // 2:
            self._overflowing = False
        self._dispatch(self._keep(_Entry(key, run_id, event, attempt, _next_place())), live=True)

    def hold(self, peer: Peer, key: str, frame: Frame) -> None:
        if key not in self._entries:
            entry = _Entry(key, head_of(frame.event).run_id, frame.event, frame.attempt, _next_early_place())
            self._lend(self._keep(entry), peer, ordered=frame.ordered)

    def put(self, peer: Peer | None, key: str, frame: Frame) -> None:
        """Take back an event, into the place that it had if it is known."""
        entry = self._entries.get(key)
        if entry is None:
            self.add(key, head_of(frame.event).run_id, frame.event, frame.attempt)
        elif peer is not None and entry.holder is peer:
            self._take_back(entry, frame.attempt)

    def ack(self, peer: Peer | None, keys: Collection[str]) -> None:
        for key in keys:
            if (entry := self._entries.get(key)) is not None and peer is not None and entry.holder is peer:
                self._forget(entry)

    def resume(self) -> None:
        """Send the waiting events that can go now. Call it after a change; once will do for several."""
        if self._unblocked and self.members:
            self._unblocked = False
            for entry in self._take_waiting():
                self._dispatch(entry, live=False)

    def take_backlog(self) -> list[Frame]:
        entries = self._take_waiting()
        for entry in entries:
            self._forget(entry)
        return [Frame(PUT, self._topic, self._name, e.event, key=e.key, attempt=e.attempt) for e in entries]

    def park(self, key: str, letter: Frame) -> None:
        if key in self.dead:
            return
        if len(self.dead) >= QUEUE_EVENTS or self._dead_bytes >= QUEUE_BYTES:
            raise PubSubError("The group's dead letters are at their cap. Redrive or discard some.")
        self.dead[key] = letter
        self._dead_bytes += len(letter.event)

    def discard(self, chosen: Callable[[Frame], object]) -> list[Frame]:
        letters = [self.dead.pop(key) for key, letter in list(self.dead.items()) if chosen(letter)]
        self._dead_bytes -= sum(len(letter.event) for letter in letters)
        return letters

    def redrive(self, ids: Collection[str] | None) -> int:
        letters = self.discard(lambda letter: letter.id is not None and (ids is None or letter.id in ids))
        for letter in letters:  # past the cap too, as they have no other place
            entry = _Entry(uuid.uuid4().hex, head_of(letter.event).run_id, letter.event, 1, _next_place())
            self._dispatch(self._keep(entry), live=False)
        return len(letters)

    def export(self) -> Iterator[Frame]:
        """Give up all that is kept, as the frames that make it again."""
        yield from self.take_backlog()
        yield from (replace(letter, type=PARK) for letter in self.discard(lambda _: True))

    def _dispatch(self, entry: _Entry, *, live: bool) -> None:
        run = self._runs.get(entry.run_id)
        peer = next(iter(self.members), None) if run is None else run.holder
        if peer is None or peer not in self.members or (live and self._unblocked and self._waiting):
            self._waiting.append(entry)
            return
        if run is None:
            self.members[peer] = self.members.pop(peer)  # to the end of the line
        line = dump(Frame(EVENT, self._topic, self._name, entry.event, key=entry.key, attempt=entry.attempt))
        if peer.python:
            self._lend(entry, peer, ordered=self.members[peer])
        else:
            self._forget(entry)
        if live and not peer.python:
            peer.offer(line, self._topic)
        else:
            peer.send(line)

    def _take_waiting(self) -> list[_Entry]:
        waiting, self._waiting = self._waiting, []
        return sorted(waiting, key=attrgetter("place"))

    def _keep(self, entry: _Entry) -> _Entry:
        self._entries[entry.key] = entry
        self._bytes += len(entry.event)
        return entry

    def _forget(self, entry: _Entry) -> None:
        self._unlend(entry)
        del self._entries[entry.key]
        self._bytes -= len(entry.event)

    def _take_back(self, entry: _Entry, attempt: int) -> None:
        self._unlend(entry)
        entry.attempt = attempt
        self._waiting.append(entry)
        self._unblocked = True

    def _lend(self, entry: _Entry, peer: Peer, *, ordered: bool) -> None:
        entry.holder = peer
        if ordered and entry.run_id is not None:
            run = self._runs.setdefault(entry.run_id, _Run(peer))
            if run.holder is peer:
                run.keys.add(entry.key)

    def _unlend(self, entry: _Entry) -> None:
        entry.holder = None
        if (run := self._runs.get(entry.run_id)) is not None:
            run.keys.discard(entry.key)
            if not run.keys:
                del self._runs[entry.run_id]
                self._unblocked |= bool(self._waiting)
