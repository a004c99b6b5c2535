"""Turning what went wrong into errors that say where."""

import asyncio
import copy
from collections.abc import Awaitable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from ..errors import PubSubError
from ..event import Event

T = TypeVar("T")
Error = TypeVar("Error", bound=PubSubError)


def as_pubsub_error(error: BaseException, action: str) -> PubSubError:
    """Wrap an error that no transport has translated."""
    if isinstance(error, PubSubError):
        return error
    return caused(PubSubError(f"{action} failed with {type(error).__name__}; its cause has the details."), error)


async def guarded(call: Awaitable[T], action: str) -> T:
    """Await another's code so that it raises only `PubSubError`, or the cancellation of this very task."""
    try:
        return await call
    except PubSubError:
        raise
    except (Exception, asyncio.CancelledError) as error:
        if is_own_cancellation(error):
            raise
        raise as_pubsub_error(error, action) from error


def is_own_cancellation(error: BaseException) -> bool:
    """Any other `CancelledError` has leaked from a future that someone else cancelled."""
    task = asyncio.current_task()
    return isinstance(error, asyncio.CancelledError) and task is not None and task.cancelling() > 0


def caused(error: Error, cause: BaseException | None) -> Error:
    """Chain a cause to an error that is reported rather than raised."""
    error.__cause__ = cause
    return error


def copied(error: Error) -> Error:
    """Return a copy for one of several waiters, or every `raise` would lengthen one shared traceback."""
    try:
        return caused(copy.copy(error), error.__cause__)
    except TypeError:  # a custom backend's class, whose constructor takes other arguments than it keeps
        return error


def about(error: Error, topic: object, group: object = None, event: Event | None = None) -> Error:
    """Say what an error concerns, unless it says so already."""
    if error.topic is None and isinstance(topic, str):
        error.topic, error.group = topic, group if isinstance(group, str) else None
    if event is not None and error.event_id is None:
        error.event_id, error.run_id, error.attempt = event.id, event.run_id, event.delivery_attempt
    return error


@contextmanager
def concerning(topic: object, group: object = None) -> Iterator[None]:
    """Have the errors of a block say which topic and group they concern."""
    try:
        yield
    except PubSubError as error:
        about(error, topic, group)
        raise
