"""Finding the event that kills its workers, among all that they held.

An event that was held at two deaths is a suspect. A worker takes nothing after a suspect until that is settled or has
had its time, so a death meanwhile is a strike against that one event. lua/group.lua does the counting.
"""

from collections.abc import Iterable

from msgspec.structs import replace

from ...options import RetryPolicy
from ...transport import Message

SHORTEST, LONGEST = 1.0, 256.0
"""The seconds of a trial, which grow fourfold with each further death, since an event may take long to kill."""

ENOUGH_STRIKES = 3
"""An event with this many is parked. One fewer suffices once its attempts are spent."""


class Trials:
    def __init__(self, retry: RetryPolicy) -> None:
        self._max_attempts = retry.max_attempts
        self.suspects: set[str] = set()
        """The ids of those that this worker holds."""
        self._latest = ""
        self._ends_at = 0.0

    def begin(self, message: Message, now: float, deaths: int, strikes: int) -> Message:
        """Put a suspect on trial, and return it with a `fault` if it is proven to kill."""
        self.suspects.add(message.receipt)
        self._latest = message.receipt
        if self._max_attempts is None:  # nothing is ever given up, so there is nothing to prove
            self._ends_at = now + SHORTEST
            return message
        self._ends_at = now + min(SHORTEST * 4.0 ** min(deaths - 2, 16), LONGEST)
        if strikes + (message.attempt > self._max_attempts) < ENOUGH_STRIKES:
            return message
        fault = f"its worker died {deaths} times while holding it, {strikes} of them while trying it alone"
        return replace(message, fault=fault)

    def settled(self, ids: Iterable[str]) -> None:
        if self.suspects:
            self.suspects.difference_update(ids)

    def time_left(self, now: float) -> float:
        """Return for how many more seconds the worker must take nothing."""
        return self._ends_at - now if self._latest in self.suspects else 0.0
