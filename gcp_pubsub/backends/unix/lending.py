"""Which of a group's members gets which event next. No I/O."""

import heapq
import itertools
import math
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from .frames import UNLIMITED, Frame
from .peer import Peer

TURN = 16
"""How many of a run's events a member gets before it must settle them all, so that the run can move."""

MOMENT, MOST_AHEAD = 0.01, 64
"""Whatever its window and turn, a member gets as many events as it acks in that many seconds, up to so many.

With quick calls it would otherwise spend most of its time going to the broker and back.
"""

SUSPECT = 2
"""After this many of its workers have died, an event is tried alone."""

Later = Callable[[float, Callable[[], None]], object]
"""Has an action run after so many seconds."""

next_place = itertools.count(1).__next__


@dataclass(slots=True, eq=False)
class Entry:
    """An event that its group has yet to ack."""

    frame: Frame
    lane: "Lane"
    place: int
    holder: "Member | None" = None
    lent_as: int = 0
    """Its place in the order of lending."""


@dataclass(slots=True, eq=False)
class Lane:
    """One run's unacked events."""

    run_id: str | None
    waiting: list[tuple[int, Entry]] = field(default_factory=list)
    """A heap, by place."""
    lent: int = 0
    holder: "Member | None" = None
    """The member that has all the lent ones."""
    turn_left: float = 0
    in_line: Entry | None = None
    """The event with which it stands in a line, or sits out a delay. Any other place that it has there is void."""

    def has_turn_at(self, member: "Member") -> bool:
        return self.holder is member and self.turn_left > 0


@dataclass(slots=True, eq=False)
class Member:
    """A connection that is in the group, or still has events of it."""

    peer: Peer
    ordered: bool = True
    window: int = UNLIMITED
    """How many runs it takes at once. Mastra, earlier versions and members that batch set no limit."""
    lease: float = math.inf
    silence: float = 0.0
    joined_at: int | None = None
    """The place of the first event since it joined. `None` if it has left."""
    entries: dict[Entry, None] = field(default_factory=dict)
    runs: Counter[Lane] = field(default_factory=Counter)
    _acks: float = 0.0
    _acked_at: float = 0.0

    @property
    def pace(self) -> float:
        """About how many events it has acked in the last `MOMENT`."""
        return self._acks * math.exp((self._acked_at - time.monotonic()) / MOMENT)

    def count_acks(self, count: int) -> None:
        self._acks, self._acked_at = min(MOST_AHEAD, self.pace + count), time.monotonic()

    @property
    def available(self) -> bool:
        return self.joined_at is not None and self.silence <= self.lease


Line = list[tuple[int, int, Entry]]
"""A heap of runs' first events."""


class Lender:
    """Lends the oldest event first: to the member that has its run, or else to the least busy one with room.

    A run stays with one member while that has unsettled events of it, unless every member has waived order.
    """

    def __init__(self, later: Later) -> None:
        self.turns: deque[Member] = deque()
        """The members that have joined. The first wins a tie."""
        self._later = later
        self._ordered = True
        self._lanes: dict[str | None, Lane] = {}
        self._line: Line = []
        self._suspects: Line = []
        self._tester: Member | None = None
        """It gets no other work while it finishes its own events for a suspect, or tries one."""
        self._patience_ends = 0.0

    def lane(self, run_id: str | None, *, delayed: bool = False) -> Lane:
        if run_id is None or (delayed and not self._ordered):
            return Lane(None)
        if run_id not in self._lanes:
            self._lanes[run_id] = Lane(run_id)
        return self._lanes[run_id]

    def review(self) -> None:
        """Look at every run again, after a change among the members."""
        if wishes := [member.ordered for member in self.turns if member.peer.version]:
            self._ordered = any(wishes)
        for lane in self._lanes.values():
            self._line_up(lane)

    def wait(self, entry: Entry) -> None:
        heapq.heappush(entry.lane.waiting, (entry.place, entry))
        self._line_up(entry.lane)

    def lend(self, entry: Entry, member: Member) -> None:
        lane = entry.lane
        if not lane.lent:
            lane.holder, lane.turn_left = member, math.inf if member.window == UNLIMITED else max(TURN, member.pace)
            if entry.frame.deaths and member.window != UNLIMITED:
                lane.turn_left = 1  # or the next death would count against its followers again
        elif lane.holder is not member:
            lane.holder = None
        lane.lent += 1
        lane.turn_left -= 1
        entry.holder, entry.lent_as = member, next_place()
        member.entries[entry] = None
        member.runs[lane] += 1

    def unlend(self, entry: Entry) -> None:
        lane, member, entry.holder = entry.lane, entry.holder, None
        assert member is not None
        del member.entries[entry]
        member.runs[lane] -= 1
        if not member.runs[lane]:
            del member.runs[lane]
        lane.lent -= 1
        if not lane.lent:
            self._line_up(lane)
            self._tidy(lane)

    def take_back(self, entry: Entry) -> None:
        self.unlend(entry)
        entry.lane.turn_left = 0  # the rest of its run may be on the way back too
        entry.lane = self.lane(entry.lane.run_id, delayed=bool(entry.frame.due))
        self.wait(entry)

    def forget_waiting(self, entries: Iterable[Entry]) -> None:
        """Forget all the waiting events, which are these."""
        self._line, self._suspects = [], []
        for entry in entries:
            entry.lane.waiting, entry.lane.in_line = [], None
            self._tidy(entry.lane)

    def loans(self, *, eager: bool) -> Iterator[tuple[Entry, Member]]:
        """Lend and yield all that can go now. `eager` sets windows and turns aside."""
        yield from self._try_suspects()
        while self.turns and (entry := _first(self._line)):
            if entry.lane.lent and self._ordered:
                member = self._holder_in_turn(entry, eager=eager)
            elif (member := self._least_busy(eager=eager)) is None:
                return
            heapq.heappop(self._line)
            entry.lane.in_line = None  # without a member, until its lent events are settled
            if member is not None:
                yield self._lend_first(entry.lane, member)

    def _try_suspects(self) -> Iterator[tuple[Entry, Member]]:
        """Run each suspect on a member that has nothing else, so that a death shows the culprit."""
        while True:
            tester = self._tester if self._tester and self._tester.available else None
            if tester and tester.entries and time.monotonic() < self._patience_ends:
                return
            entry = _first(self._suspects)
            candidates = [member for member in self.turns if member.available] if entry else []
            self._tester = tester or min(candidates, key=lambda member: len(member.entries), default=None)
            if entry is None or self._tester is None:
                self._tester = None
                return
            # From a second, doubling: a slow killer is found in the end, and a slow innocent holds up little.
            self._patience_ends = time.monotonic() + 2 ** min(10, entry.frame.deaths - SUSPECT)
            if tester or not self._tester.entries:
                heapq.heappop(self._suspects)
                entry.lane.in_line = None
                if not (entry.lane.lent and self._ordered) or entry.lane.has_turn_at(self._tester):
                    yield self._lend_first(entry.lane, self._tester)

    def _holder_in_turn(self, entry: Entry, *, eager: bool) -> Member | None:
        member = entry.lane.holder
        if member is None or not member.available or member is self._tester:
            return None
        return member if entry.lane.turn_left > 0 or (eager and not entry.frame.deaths) else None

    def _least_busy(self, *, eager: bool) -> Member | None:
        """Mastra's members do not ack, so they get plain turns, and what no other has room for."""
        best, least = None, math.inf
        for member in self.turns:
            if member.peer.version:
                load = len(member.runs if self._ordered else member.entries)
            elif member.peer.behind:
                load = UNLIMITED - 1
            else:
                load = -1 if member is self.turns[0] else UNLIMITED - 2
            has_room = eager or load < member.window or load + 1 < member.pace
            if load < least and has_room and member.available and member is not self._tester:
                best, least = member, load
        if best is not None:
            self.turns.rotate(-1)
        return best

    def _lend_first(self, lane: Lane, member: Member) -> tuple[Entry, Member]:
        _, entry = heapq.heappop(lane.waiting)
        self.lend(entry, member)
        self._line_up(lane)
        return entry, member

    def _line_up(self, lane: Lane) -> None:
        if not lane.waiting or lane.in_line is lane.waiting[0][1]:
            return
        entry = lane.in_line = lane.waiting[0][1]
        if entry.frame.due and (left := entry.frame.due - time.time()) > 0:
            self._later(left, lambda: self._wake(entry))
        elif entry.frame.deaths >= SUSPECT:
            # The last one lent goes first, or one that hangs would share in a killer's every death.
            heapq.heappush(self._suspects, (-entry.lent_as, next_place(), entry))
        else:
            heapq.heappush(self._line, (entry.place, next_place(), entry))

    def _wake(self, entry: Entry) -> None:
        if entry.lane.in_line is entry:
            entry.lane.in_line = None
            self._line_up(entry.lane)

    def _tidy(self, lane: Lane) -> None:
        if not (lane.lent or lane.waiting) and self._lanes.get(lane.run_id) is lane:
            del self._lanes[lane.run_id]


def _first(line: Line) -> Entry | None:
    while line and line[0][2].lane.in_line is not line[0][2]:
        heapq.heappop(line)
    return line[0][2] if line else None
