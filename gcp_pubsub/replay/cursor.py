"""A reader's place in a log, without I/O: given a page, it says what to deliver and what is lost."""

from collections.abc import Sequence
from typing import NamedTuple

from .cache import PAGE_BYTES, Page


class Step(NamedTuple):
    lost: range = range(0)
    """Indices that the reader should have had before these entries, and never will."""
    entries: Sequence[tuple[int, bytes]] = ()


class Cursor:
    """Yields each index from `offset` on exactly once and in order, as an entry or as lost, but for holes.

    After a clear it starts again from 0.
    """

    def __init__(self, offset: int) -> None:
        self.position = offset
        """The offset of the next read."""
        self._offset = offset
        self.epoch = ""
        self.end = 0
        """The log's end at the last read."""

    @property
    def behind(self) -> bool:
        return self.position < self.end

    def advance(self, page: Page, announced: int = 0) -> Step:
        """Take the page that a read at `position` returned.

        `announced` is one more than the highest index that was seen live before that read began and after the one
        before it did. It only serves to tell that a clear took events with it.
        """
        if self.epoch and page.epoch != self.epoch:
            # An index that the new log has not reached was the old log's.
            old_end = max(self.end, announced if announced > page.end else 0)
            self._offset = 0
            return self._restart(page, 0, lost=range(self.position, old_end))
        if page.end < min(self.end, self.position):
            # The cache has forgotten its last writes, as after a failover, and will give their indices out again.
            position = max(page.end, self._offset)
            return self._restart(page, position, lost=range(position, self.end))
        self.epoch, self.end = page.epoch, page.end
        lost = range(self.position, page.start)
        self.position = max(self.position, page.start)
        entries, size = [], 0
        for entry in page.entries:
            if entry:
                entries.append((self.position, entry))
            self.position += 1
            size += len(entry)
            if size >= PAGE_BYTES:
                break
        return Step(lost, entries)

    def _restart(self, page: Page, position: int, lost: range) -> Step:
        self.epoch, self.end, self.position = page.epoch, page.end, position
        return Step(lost)
