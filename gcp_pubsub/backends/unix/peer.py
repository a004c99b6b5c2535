"""A client, as the broker sees it."""

from typing import Protocol


class Peer(Protocol):
    version: int
    """That of the frames it knows: 0 for Mastra's, which has no acks."""

    @property
    def behind(self) -> bool:
        """Whether it has stopped keeping up with what is offered to it."""

    def send(self, line: bytes) -> None:
        """Queue a frame, whatever is queued already."""

    def offer(self, line: bytes, topic: str) -> None:
        """Queue an event that is not kept, unless the client is too far behind."""
