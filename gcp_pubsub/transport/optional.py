"""What a transport may also be. Having the methods is enough."""

from collections.abc import AsyncIterator, Collection, Sequence
from datetime import datetime
from typing import Literal, Protocol, runtime_checkable

from .message import Letter, Message


@runtime_checkable
class DeadLetterStore(Protocol):
    """Gives access to what `Feed.park` has stored."""

    async def dead_letters(self, topic: str, group: str, limit: int) -> Sequence[Letter]:
        """Return up to `limit` letters, oldest first, and keep them."""

    async def redrive(self, topic: str, group: str, ids: Collection[str] | None) -> int:
        """Send those readable letters, or all, to that group alone as first attempts. Then delete and count them."""

    async def discard(self, topic: str, group: str, ids: Collection[str]) -> int:
        """Delete those letters, and return how many."""


@runtime_checkable
class Log(Protocol):
    """Numbers and keeps each topic's messages. Its feeds without a group can start at an index."""

    def history(self, topic: str, offset: int) -> AsyncIterator[Sequence[Message]]:
        """Yield what is kept from that index on, a page at a time. It ends under steady traffic."""

    async def trim(self, topic: str, messages: Sequence[Message]) -> None:
        """Delete these, which `history` gave. The other indices stay, and the holes are no gap."""


@runtime_checkable
class Seeker(Protocol):
    async def seek(self, topic: str, group: str, to: datetime | Literal["earliest", "latest"]) -> None:
        """Make all that was published from then on unacked for a group, and all before it acked."""
