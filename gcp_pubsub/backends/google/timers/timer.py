"""A timer as it is stored: the message to publish, with notes that say when and under which key."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from .. import parcels
from ..protos import Proto

DUE = "gcp_pubsub.timer.due"
"""In Unix seconds."""
NUMBER = "gcp_pubsub.timer.number"
"""Counts one publisher's timers, and so orders those that are due together."""
KEY = "gcp_pubsub.timer.key"


class Timer(NamedTuple):
    """Timers sort in the order in which they fire."""

    due: float
    published_at: int
    number: int
    id: str
    body: bytes
    attributes: dict[str, str]
    key: str | None


def write(
    body: bytes, attributes: Mapping[str, str], key: str, due: float, number: int
) -> tuple[bytes, Mapping[str, str]]:
    """Return the body and attributes to store."""
    notes = {DUE: repr(due), NUMBER: str(number)} | ({KEY: key} if key else {})
    return parcels.pack(body, {**attributes, **notes})


def read(message: Proto) -> Timer | None:
    """Return `None` for a message that is no timer."""
    body, attributes = parcels.unpack(message.data, message.attributes)
    try:
        due, number = float(attributes.pop(DUE)), int(attributes.pop(NUMBER))
    except (KeyError, ValueError):
        return None
    key = attributes.pop(KEY, None)
    timer = Timer(due, message.publish_time.ToNanoseconds(), number, message.message_id, body, attributes, key)
    return timer if math.isfinite(due) else None
