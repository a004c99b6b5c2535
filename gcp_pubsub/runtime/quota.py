"""The cap on a queue that only memory holds."""

from collections.abc import Callable

from ..errors import GapError, PubSubError
from ..stream import QUEUE_BYTES, QUEUE_EVENTS


class Quota:
    """Counts what is in a queue, which `name` describes."""

    def __init__(self, name: object, report: Callable[[PubSubError], None]) -> None:
        self._name = name
        self._report = report
        self._count = self._bytes = 0
        self._overflowing = False

    @property
    def full(self) -> bool:
        return self._count >= QUEUE_EVENTS or self._bytes >= QUEUE_BYTES

    def add(self, size: int) -> None:
        self._count += 1
        self._bytes += size

    def remove(self, size: int) -> None:
        self._count -= 1
        self._bytes -= size
        if self._count < QUEUE_EVENTS // 2 and self._bytes < QUEUE_BYTES // 2:
            self._overflowing = False

    def admits(self) -> bool:
        """Whether there is room for one more. The first refusal of each overflow is reported."""
        if self.full and not self._overflowing:
            self._overflowing = True
            self._report(overflow_error(self._name))
        return not self.full


def overflow_error(queue: object) -> GapError:
    return GapError(
        f"The queue of {queue} is at its cap of {QUEUE_EVENTS:,} events or {QUEUE_BYTES // 2**20} MiB, so new events "
        "are dropped until it has room. Handle them faster, or use a group on a broker."
    )
