"""A group at the broker: its members, and what it keeps for them until that is acked."""

import heapq
import itertools
import math
import time
import uuid
from collections.abc import Callable, Collection, Iterator
from operator import attrgetter

from msgspec.structs import replace

from ...errors import PubSubError, UnavailableError
from ...runtime.failures import about
from ...runtime.quota import Quota
from . import codec, frames
from .frames import Frame, dump
from .lending import SUSPECT, Entry, Later, Lender, Member, next_place
from .letters import Letters
from .peer import Peer

TICK = 0.25
"""Silence is counted in ticks, so that a broker that was itself held up blames no member."""

_next_early_place = itertools.count(-(2**62)).__next__


class GroupQueue:
    """Follow a change with `resume`, which sends what can go. Once will do for several."""

    def __init__(self, topic: str, name: str, report: Callable[[PubSubError], None], later: Later) -> None:
        self.lending = True
        self.letters = Letters(Quota(self, self._report))
        self._topic = topic
        self._name = name
        self._report_to = report
        self._call_later = later
        self._lender = Lender(self._later)
        self._members: dict[Peer, Member] = {}
        self._entries: dict[str | None, Entry] = {}
        self._quota = Quota(self, self._report)
        self._repeats = 0
        self._ticking = False

    def __str__(self) -> str:
        return f"topic {self._topic!r} (group {self._name!r})"

    @property
    def idle(self) -> bool:
        return not (self._lender.turns or self._entries)

    @property
    def keeps_anything(self) -> bool:
        return bool(self.letters) or any(entry.holder is None for entry in self._entries.values())

    def join(self, peer: Peer, request: Frame) -> None:
        member = self._member(peer)
        if member.joined_at is None:
            member.joined_at = next_place()
            self._lender.turns.append(member)
        member.ordered, member.lease = request.ordered, request.lease or math.inf
        self.hear(peer, request.count)
        self._lender.review()

    def hear(self, peer: Peer, window: int = 0) -> None:
        """Note that a member is alive, and perhaps how many runs it has room for."""
        if member := self._members.get(peer):
            was_available, member.silence = member.available, 0.0
            if window > 0:
                member.window = min(window, frames.UNLIMITED)
            if not was_available:
                self._lender.review()

    def leave(self, peer: Peer) -> None:
        if (member := self._members.get(peer)) and member.joined_at is not None:
            member.joined_at = None
            self._lender.turns.remove(member)
            self._lender.review()

    def disconnect(self, peer: Peer, *, alive: bool) -> None:
        """Forget a connection. What it had comes again, unless it is `alive` to tell the next broker."""
        self.leave(peer)
        if member := self._members.pop(peer, None):
            if not alive:
                self._take_all_back(member)
            for entry in list(member.entries):
                self._forget(entry)

    def add(self, frame: Frame, run_id: str | None) -> None:
        """Take a publish, unless it repeats one that is still here or the backlog is full."""
        if (namesake := self._entries.get(frame.key)) is not None and namesake.frame.has_message_of(frame):
            self._repeats += 1
        elif self._quota.admits():
            self._lender.wait(self._keep(frame, run_id, next_place()))

    def hold(self, peer: Peer, frame: Frame) -> None:
        if frame.key not in self._entries:
            entry = self._keep(frame, codec.head_of(frame.event).run_id, _next_early_place())
            self._lender.lend(entry, self._member(peer))

    def put(self, peer: Peer | None, frame: Frame) -> None:
        """Take back an event, into the place that it had if it is known, and past the cap if need be."""
        entry = self._entries.get(frame.key)
        if entry is not None and entry.holder is not None and entry.holder.peer is peer:
            self._take_back(entry, attempt=frame.attempt, due=frame.due)
        elif entry is None and frame.lent_at and peer is not None:
            pass  # it was taken from that member, and another has acked it
        elif entry is None or entry.frame.event != frame.event:
            self._lender.wait(self._keep(frame, codec.head_of(frame.event).run_id, next_place()))

    def ack(self, peer: Peer | None, keys: Collection[str]) -> None:
        if peer in self._members:
            self._members[peer].count_acks(len(keys))
        for key in keys:
            if (entry := self._entries.get(key)) is not None and entry.holder is not None and entry.holder.peer is peer:
                self._forget(entry)

    def park(self, letter: Frame) -> None:
        entry = self._entries.get(letter.key)
        if entry is not None and letter.attributes is None and entry.frame.event == letter.event:
            letter = replace(letter, attributes=entry.frame.attributes)  # a member of version 1 knows of none
        self.letters.add(letter)

    def redrive(self, ids: Collection[str] | None) -> int:
        """Send letters again while the backlog has room. The rest stay."""

        def goes(letter: Frame) -> bool:
            return letter.id is not None and (ids is None or letter.id in ids) and not self._quota.full

        before = len(self.letters)
        for letter in self.letters.take(goes):
            fresh = Frame(frames.PUT, event=letter.event, attributes=letter.attributes, key=uuid.uuid4().hex, attempt=1)
            self.put(None, fresh)
        return before - len(self.letters)

    def peek(self, count: int) -> list[Frame]:
        """Return what members hold, and then what waits."""
        first = heapq.nsmallest(count, self._entries.values(), key=lambda entry: (entry.holder is None, entry.place))
        return [entry.frame for entry in first]

    def resume(self, *, flushing: Peer | None = None) -> None:
        """Send the waiting events that can go now: without regard to room, if a member is flushing."""
        if not self.lending:
            return
        if eager := any(member.peer is flushing for member in self._lender.turns):
            self._lender.review()
        for entry, member in self._lender.loans(eager=eager):
            if member.lease < math.inf and member.peer.version:
                member.peer.send(
                    dump(replace(entry.frame, serial=entry.frame.serial or entry.place, lent_at=time.time()))
                )
            elif member.peer.version:
                member.peer.send(dump(entry.frame))
            else:
                self._give_to_mastra(entry, member)
        if self._repeats and (counter := next((m for m in self._lender.turns if m.peer.version > 1), None)):
            counter.peer.send(dump(Frame(frames.SKIPPED, self._topic, self._name, count=self._repeats)))
            self._repeats = 0
        if not self._ticking and any(member.entries and member.lease < math.inf for member in self._members.values()):
            self._ticking = True
            self._later(TICK, self._tick)

    def take_backlog(self) -> list[Frame]:
        entries = sorted((entry for entry in self._entries.values() if entry.holder is None), key=attrgetter("place"))
        self._lender.forget_waiting(entries)
        for entry in entries:
            self._forget(entry)
        return [replace(entry.frame, type=frames.PUT) for entry in entries]

    def export(self) -> Iterator[Frame]:
        """Give up all that is kept, as the frames that make it again."""
        yield from self.take_backlog()
        yield from (replace(letter, type=frames.PARK, accepted=True) for letter in self.letters.take(lambda _: True))

    def _tick(self) -> None:
        """Take a silent member's events away, if another can have them."""
        self._ticking = False
        for member in self._members.values():
            member.silence += TICK * bool(member.entries)
            if member.silence > member.lease and member.entries and any(m.available for m in self._lender.turns):
                count = len(member.entries)
                self._take_all_back(member)
                problem = (
                    f"A member of {self} has been silent for over {member.lease:g} s, so its {count:,} event(s) go "
                    "to the others. Check whether its process is stopped or its event loop is blocked, or raise lease."
                )
                self._report(UnavailableError(problem))

    def _take_all_back(self, member: Member) -> None:
        """Count a death against all that it had, and an attempt against those that may have started."""
        if member.entries and member.peer.version > 1:
            keys = [entry.frame.key or "" for entry in member.entries]
            member.peer.send(dump(Frame(frames.LAPSED, self._topic, self._name, names=keys)))
        alone, runs_seen = len(member.entries) == 1, set()
        for entry in list(member.entries):
            frame = entry.frame
            started = not (member.ordered and entry.lane in runs_seen)
            runs_seen.add(entry.lane)
            error = frame.error
            if alone and frame.deaths >= SUSPECT:
                error = f"{frame.deaths + 1} workers died or fell silent with this event, which the last had alone."
            self._take_back(entry, attempt=(frame.attempt or 1) + started, deaths=frame.deaths + 1, error=error)

    def _take_back(self, entry: Entry, **changes: object) -> None:
        entry.frame = replace(entry.frame, **changes)
        self._lender.take_back(entry)

    def _give_to_mastra(self, entry: Entry, member: Member) -> None:
        self._forget(entry)
        frame = entry.frame
        if codec.is_foreign(frame.event):
            error = 'A member in Mastra was to have this message, but reads only format="event".'
            self.letters.add(replace(frame, id=codec.head_of(frame.event).id, error=error, accepted=True))
            self._report(PubSubError(f"A message of {self} is parked. {error} Give Mastra a group of its own."))
        elif entry.place > (member.joined_at or 0):
            member.peer.offer(dump(frame), self._topic)
        else:
            member.peer.send(dump(frame))  # a backlog is no sign that it is slow

    def _report(self, error: PubSubError) -> None:
        self._report_to(about(error, self._topic, self._name))

    def _member(self, peer: Peer) -> Member:
        if peer not in self._members:
            self._members[peer] = Member(peer)
        return self._members[peer]

    def _keep(self, frame: Frame, run_id: str | None, place: int) -> Entry:
        key = uuid.uuid4().hex if frame.key in self._entries else frame.key  # its id, but other content
        kept = replace(frame, type=frames.EVENT, topic=self._topic, group=self._name, key=key, ordered=True, lent_at=0)
        entry = self._entries[key] = Entry(kept, self._lender.lane(run_id, delayed=bool(frame.due)), place)
        self._quota.add(len(frame.event))
        return entry

    def _forget(self, entry: Entry) -> None:
        if entry.holder is not None:
            self._lender.unlend(entry)
        del self._entries[entry.frame.key]
        self._quota.remove(len(entry.frame.event))

    def _later(self, seconds: float, action: Callable[[], None]) -> None:
        def act() -> None:
            action()
            self.resume()

        self._call_later(seconds, act)
