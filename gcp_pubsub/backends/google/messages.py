"""Events as Pub/Sub messages. The data is the event's JSON, as Mastra has it; attributes are for the unusual cases."""

from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from typing import Any, NamedTuple

from ... import codec
from ...delivery.seam import NO_EVENT, Delivery, Inbox
from ...errors import InvalidEventError
from ...event import UNDATED, Event, parse, stamp
from .names import bounded
from .protos import Proto

TOPIC = "gcp_pubsub.topic"
"""On a shared prefix, the topic that the message is for."""
REDRIVE_GROUP = "gcp_pubsub.redrive_group"
"""The one group that a redriven message is for."""
REDRIVE_ID = "gcp_pubsub.redrive_id"
"""Tells a redrive from a repeat of the original."""
ERROR = "gcp_pubsub.error"
ATTEMPT = "gcp_pubsub.attempt"
"""With `ERROR`, why and at which attempt a dead letter was parked."""
ID = "gcp_pubsub.id"
CREATED_AT = "gcp_pubsub.created_at"
"""With `ID`, what a dead letter was known by, for a body that has neither of its own."""

_NOT_COPIED = ("gcp_pubsub.", "goog", "cloudpubsubdeadletter")

_ROOM_FOR_OTHERS = 90
"""Of a message's 100 attributes."""


class Origin(NamedTuple):
    """The `source` of a delivery whose message has attributes, which its dead letter keeps."""

    message_id: str
    attributes: dict[str, str]


def read(message: Proto, data: bytes, attempt: int = 1) -> Event:
    """Return a message's event, or raise `InvalidEventError`."""
    event = parse(codec.decode(data), attempt)
    if event.id and event.created_at is not UNDATED:
        return event
    return stamp(event, message.attributes.get(ID) or message.message_id, _created_at(message))


def deliver(inbox: Inbox, arrivals: Iterable[tuple[Proto, int, Any]]) -> list[Delivery]:
    """Put messages in an inbox, and return the events among them. Each comes with its attempt and its receipt."""
    deliveries: list[Delivery] = []
    for message, attempt, receipt in arrivals:
        data = message.data
        source = message_id = message.message_id
        redrive = None
        if attributes := message.attributes:
            source = Origin(message_id, dict(attributes))
            redrive = attributes.get(REDRIVE_ID)
            if REDRIVE_GROUP in attributes and (
                inbox.group is None or attributes[REDRIVE_GROUP] != bounded(inbox.group)
            ):
                inbox.skip(Delivery(NO_EVENT, len(data), receipt))
                continue
        try:
            event = read(message, data, attempt or 1)
        except InvalidEventError as error:
            inbox.put_invalid(Delivery(NO_EVENT, len(data), receipt, _identity(message), source, data), error)
            continue
        key = _identity(message) if event.id == message_id else event.id
        deliveries.append(Delivery(event, len(data), receipt, (key, redrive) if redrive else key, source, data))
    inbox.put(deliveries)
    return deliveries


def dead_letter_attributes(delivery: Delivery, error: str) -> dict[str, str]:
    attributes = carried_over(delivery.source.attributes if isinstance(delivery.source, Origin) else {})
    attributes[ERROR] = error
    if (event := delivery.event) is not NO_EVENT:
        attributes |= known_by(event) | {ATTEMPT: str(event.delivery_attempt)}
    return attributes


def known_by(event: Event) -> dict[str, str]:
    return {ID: bounded(event.id), CREATED_AT: event.created_at.isoformat()}


def carried_over(attributes: Mapping[str, str]) -> dict[str, str]:
    """Return the attributes that a copy of a message keeps. Keys that start with `goog` cannot be published."""
    ours = {key: attributes[key] for key in (TOPIC, REDRIVE_ID) if key in attributes}
    others = sorted(key for key in attributes if not key.lower().startswith(_NOT_COPIED))
    return {key: attributes[key] for key in others[:_ROOM_FOR_OTHERS]} | ours


def _identity(message: Proto) -> tuple[str, int]:
    """Message ids alone repeat: a restarted emulator counts from 1 again."""
    return message.message_id, message.publish_time.ToNanoseconds()


def _created_at(message: Proto) -> datetime:
    try:
        return datetime.fromisoformat(message.attributes.get(CREATED_AT, "")).astimezone(UTC)
    except (ValueError, OverflowError):
        published: datetime = message.publish_time.ToDatetime(UTC)
        return published
