"""What crosses the seam."""

from collections.abc import Hashable, Mapping
from datetime import datetime
from typing import Any

from msgspec import Struct


class Message(Struct, frozen=True, gc=False):
    """Bytes, and what a broker says of them. A `Format` deals in the first five fields, and a transport in all."""

    body: bytes
    id: str = ""
    """On its way out, the event's id, which a broker may replace with its own. A redrive keeps it."""
    attributes: Mapping[str, str] = {}
    key: str | None = None
    """The ordering key. Messages without one do not wait for each other."""
    published_at: datetime | None = None

    # Set by a feed.
    receipt: Any = None
    """What the feed needs to settle it. With `None` there is nothing to ack, and retries stay in process."""
    attempt: int = 0
    """Which delivery to its group this is, from 1, or 0 if the broker does not count."""
    index: int | None = None
    """Its place in the topic's log."""
    serial: Hashable = None
    """Equal for each delivery of one stored message, and for no other: a redrive has a new one. By default, `id`."""
    delay: float = 0.0
    """The seconds left of a retry's delay. `release` is told them. The engine sits out any that a feed passes on."""
    fault: str | None = None
    """A reason to give it up without a call, such as that it keeps killing its workers."""

    # Set by the engine.
    topic: str = ""
    format: str = "event"
    """The name of the format that wrote the body."""
    due: float | None = None
    """The Unix time at which a delayed publish joins its topic, and never before."""


class Stored(Struct, frozen=True, gc=False):
    """What a broker tells a publisher of a message."""

    index: int | None = None
    id: str | None = None
    """Its own id for it, where that replaces the message's."""


class Letter(Struct, frozen=True):
    """A dead letter. A store keeps the message's `body`, `id`, `attributes`, `key`, `attempt` and `format`.

    Different events may share an id, so two letters may too.
    """

    id: str
    """What `redrive` and `discard` know it by."""
    message: Message
    error: str
    readable: bool = True
    """False if its format could not read it. A redrive leaves such a letter where it is."""
