"""Handing events to a wrapped bus, through the methods and with the keywords that its author knows."""

import inspect
from collections.abc import Iterable, Mapping
from typing import Any

from msgspec.structs import astuple, replace

from ..base import PubSub
from ..bus import Bus
from ..errors import ConfigurationError, InvalidEventError, PubSubError
from ..event import Event, LoggedEvent
from ..formats import resolve

_DEFAULTS = {"local_only": False, "format": "event", "attributes": None, "delay": None, "at": None}


def overrides(bus: PubSub, base: type, method: str) -> bool:
    """Whether a bus has another method of that name than `base`: from its class, or patched on it."""
    return getattr(getattr(bus, method), "__func__", None) is not getattr(base, method)


def given(inner: PubSub, options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keywords that ask for something, or raise if the bus's `publish` lacks one."""
    asked = {name: value for name, value in options.items() if (name, value) not in _DEFAULTS.items()}
    if asked and (overrides(inner, Bus, "publish") or asked.keys() - _DEFAULTS):
        try:
            inspect.signature(inner.publish).bind("topic", "event", **asked)
        except TypeError as error:
            raise ConfigurationError(f"{type(inner).__name__}.publish {error}. Drop it, or add it there.") from None
    return asked


def prepared(sources: Iterable[Event | Mapping[str, Any]], options: Mapping[str, Any]) -> list[Event]:
    """Stamp and check all the events of a `publish_many`."""
    codec, events = resolve(options.get("format", "event")), []
    for position, source in enumerate(sources):
        try:
            events.append(codec.prepare(source, options.get("attributes")))
            codec.encode(events[-1])
        except InvalidEventError as error:
            raise InvalidEventError(f"Nothing was sent, because of events[{position}]. {error}") from error.__cause__
    return events


async def forward_many(
    inner: PubSub, topic: str, sources: Iterable[Event | Mapping[str, Any]], options: Mapping[str, Any]
) -> list[Event]:
    """Publish in bulk, or one by one where `publish` is somebody's own. An event keeps its number either way."""
    if not overrides(inner, Bus, "publish"):
        return await inner.publish_many(topic, sources, **options)
    events = prepared(sources, options)
    for position, event in enumerate(events):
        try:
            events[position] = await inner.publish(topic, numbered(event), **options)
        except PubSubError as error:
            error.unsent = events[position:]
            raise
    return events


def numbered(event: Event) -> Event:
    """Return an event so that publishing it keeps its index."""
    return event if event.index is None else LoggedEvent(*astuple(event))


def unnumbered(event: Event) -> Event:
    return event if event.index is None else replace(event, index=None)
