"""The seam between the engine and a backend: a transport moves bytes and receipts.

`Bus(transport)` adds the rest: order, retries, batching, formats, filters, repeats and draining. The one thing that it
cannot add is a run's order across processes: a transport must not give a group's message to one feed while another has
an unsettled earlier message with the same `key`.

A method raises `UnavailableError` where trying again may work. The engine then repeats a send, an ack, a release, a
renewal or a feed's restart; a first `start`, `init`, `seek` and the like raise to their caller. Every method that does
I/O ends by itself, and may be cancelled.
"""

from .feed import Feed, Inbox, Spec, Terms, Window
from .message import Letter, Message, Stored
from .optional import DeadLetterStore, Log, Seeker
from .polling import PollingFeed
from .sending import Host, Transport, Unreachable

__all__ = [
    "DeadLetterStore",
    "Feed",
    "Host",
    "Inbox",
    "Letter",
    "Log",
    "Message",
    "PollingFeed",
    "Seeker",
    "Spec",
    "Stored",
    "Terms",
    "Transport",
    "Unreachable",
    "Window",
]
