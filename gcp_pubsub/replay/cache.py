"""What `CachingPubSub` asks of a cache."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol, runtime_checkable

PAGE_EVENTS = 256
PAGE_BYTES = 4 * 2**20
"""A page ends with the entry that brings it to this size."""


class Page(NamedTuple):
    """A log's state at one moment, with some of its entries. `Page()` stands for a log that does not exist."""

    epoch: str = ""
    """Tells this log from any that had its key before a `clear`."""
    start: int = 0
    """The index of the oldest entry that is kept, or `end` if none is."""
    end: int = 0
    """The index that the next entry will get."""
    entries: Sequence[bytes] = ()
    """Consecutive entries from the offset that was asked for, or from `start` if that is higher. A hole is empty."""


@runtime_checkable
class ServerCache(Protocol):
    """Append-only logs by key, numbered from 0. A method raises `UnavailableError` if trying again may work."""

    async def append(self, key: str, entries: Sequence[bytes], token: str) -> int:
        """Number and store entries in one atomic step, and return the index of the first.

        `token` is unique, except that a call which failed is repeated with the same one. If the failed call had taken
        effect, store nothing and return its result. Numbering goes on after entries have been trimmed or expired.
        """

    async def read(self, key: str, offset: int, limit: int) -> Page:
        """Return the log's state and up to `limit` entries: at least one if there is any, unless `limit` is 0."""

    async def clear(self, key: str) -> None:
        """Delete the entries and the counter. The next `append` starts a new epoch at index 0."""

    async def aclose(self) -> None:
        """Free connections, and keep the logs. Another bus may share the cache, so a later call connects again."""


@runtime_checkable
class DeduplicatingCache(Protocol):
    """A cache that knows a repeat, whichever process publishes it. Without it, each process knows only its own."""

    async def append_once(
        self, key: str, entries: Sequence[bytes], marks: Sequence[bytes], token: str
    ) -> Sequence[int]:
        """Like `append`, and return each entry's index.

        An entry with the mark of a recent one that is still stored, or of an earlier one in this call, is not stored,
        and gets that one's index.
        """


@runtime_checkable
class TrimmableCache(Protocol):
    """A cache that `trim_topic` works on."""

    async def remove(self, key: str, epoch: str, indices: Sequence[int]) -> None:
        """Turn these entries into holes, if the log still has that epoch. Its `start` and `end` stay."""
