"""The blocking face of a bus."""

import threading
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from datetime import datetime, timedelta
from functools import partial
from types import TracebackType
from typing import Any, Literal, Self, TypeVar, Unpack
from wsgiref.types import WSGIApplication

from ..base import Mode, PubSub
from ..callback import Callback
from ..errors import ConfigurationError
from ..event import Event
from ..filters import FilterChoice
from ..formats import FormatChoice
from ..leases import LeaseResult
from ..options import ReplayOptions, SubscribeOptions, check_callable
from ..reports import DeadLetter, Health
from ..runtime import signals
from ..url import connect
from . import lease
from .session import Session, Sessions
from .stream import SyncStream
from .wsgi import App, WsgiApp

T = TypeVar("T")


def connect_sync(url: str, **options: Any) -> "SyncBus":
    """Like `connect`, for blocking code. It does no I/O and starts no thread, so it may be called at import."""
    return SyncBus(partial(connect, url, **options))


class SyncBus:
    """`Bus`'s methods, blocking, for any number of threads. Ctrl-C interrupts a call, and at exit it closes by itself.

    `make_bus` builds the `PubSub` behind it: at once, and again in each forked child that uses it. Subscriptions stay
    with the parent.
    """

    def __init__(self, make_bus: Callable[[], PubSub]) -> None:
        self._sessions = Sessions(make_bus)

    @property
    def supported_modes(self) -> tuple[Mode, ...]:
        return self._sessions.current().bus.supported_modes

    @property
    def supports_native_batching(self) -> bool:
        return self._sessions.current().bus.supports_native_batching

    @property
    def supports_offsets(self) -> bool:
        return self._sessions.current().bus.supports_offsets

    @property
    def redelivers_unacked(self) -> bool:
        return self._sessions.current().bus.redelivers_unacked

    def publish(
        self,
        topic: str,
        event: Event | Mapping[str, Any],
        *,
        local_only: bool = False,
        format: FormatChoice = "event",
        attributes: Mapping[str, str] | None = None,
        delay: float | timedelta | None = None,
        at: datetime | None = None,
    ) -> Event:
        """Send an event and return it, stamped, once the broker has it. If interrupted, it may still have been sent."""
        session = self._sessions.current()
        work = partial(session.bus.publish, topic, event)
        if local_only or format != "event" or (attributes, delay, at) != (None, None, None):
            work = partial(
                work, **_given(local_only=local_only, format=format, attributes=attributes, delay=delay, at=at)
            )
        return session.call(lease.guarded(work))

    def publish_many(
        self,
        topic: str,
        events: Iterable[Event | Mapping[str, Any]],
        *,
        local_only: bool = False,
        format: FormatChoice = "event",
        attributes: Mapping[str, str] | None = None,
        delay: float | timedelta | None = None,
        at: datetime | None = None,
    ) -> list[Event]:
        """Check all, send them in order, and return them stamped. An error has those not confirmed in `.unsent`."""
        options = _given(local_only=local_only, format=format, attributes=attributes, delay=delay, at=at)
        return self._call(lambda bus: bus.publish_many, topic, _drawn(events), **options)

    def subscribe(self, topic: str, callback: Callback, **options: Unpack[SubscribeOptions]) -> None:
        """Call a blocking function with the topic's events, and return once later publishes are sure to arrive.

        It runs on reused threads, at most `concurrency` at once: by default 8 in a group, and 1 without.
        """
        self._subscribe(lambda bus: partial(bus.subscribe, topic), topic, callback, options)

    def subscribe_with_replay(self, topic: str, callback: Callback, **options: Unpack[ReplayOptions]) -> None:
        """Deliver the history, then live events: no gap, no duplicate, in index order."""
        self._subscribe(lambda bus: partial(bus.subscribe_with_replay, topic), topic, callback, options)

    def subscribe_from_offset(
        self, topic: str, offset: int, callback: Callback, **options: Unpack[ReplayOptions]
    ) -> None:
        """Like `subscribe_with_replay`, from that index on."""
        self._subscribe(lambda bus: partial(bus.subscribe_from_offset, topic, offset), topic, callback, options)

    def unsubscribe(self, topic: str, callback: Callback) -> None:
        """Start no new call, and return unstarted events to their group. Running calls go on."""
        session = self._sessions.current()
        session.call(partial(session.unsubscribe, topic, callback))

    def stream(
        self,
        topic: str,
        *,
        group: str | None = None,
        offset: int | None = None,
        format: FormatChoice = "event",
        filter: FilterChoice | None = None,
    ) -> SyncStream:
        """Read events one at a time: `with bus.stream(topic) as events: for event in events`."""
        session = self._sessions.current()
        options = _given(group=group, offset=offset, format=format, filter=filter)
        return SyncStream(session.bus.stream(topic, **options), session)

    def flush(self) -> None:
        """Wait for publishes in progress, and for the callbacks and acks of events already received."""
        self._call(lambda bus: bus.flush)

    def init(self, topic: str, group: str | None = None) -> None:
        """Create a topic and group ahead of any worker, so that early events are kept."""
        self._call(lambda bus: bus.init, topic, group)

    def clear_topic(self, topic: str) -> None:
        """Delete all that is retained for a finished topic. Failures are logged, never raised."""
        self._call(lambda bus: bus.clear_topic, topic)

    def trim_topic(self, topic: str, run_id: str, *, keep: Callable[[Event], object] | None = None) -> None:
        """Drop one run's stored events, but for those to `keep`, which must not block. Failures are logged."""
        self._call(lambda bus: bus.trim_topic, topic, run_id, keep=keep)

    def get_history(self, topic: str, offset: int = 0, limit: int | None = None) -> list[Event]:
        """Return the stored events from that index, inclusive."""
        return self._call(lambda bus: bus.get_history, topic, offset, **_given(limit=limit))

    def seek(self, topic: str, group: str, to: datetime | Literal["earliest", "latest"]) -> None:
        """Move a group to a time, to the start of what is kept, or past its backlog."""
        self._forward("seek", topic, group, to)

    def pause(self, topic: str | None = None) -> None:
        """Stop intake, on one topic or all, and return unstarted events. Running calls finish."""
        self._forward("pause", topic)

    def resume(self, topic: str | None = None) -> None:
        self._forward("resume", topic)

    def dead_letters(self, topic: str, group: str, limit: int = 100) -> list[DeadLetter]:
        """Return up to `limit` of a group's dead letters, without removing them."""
        return list(self._forward("dead_letters", topic, group, limit))

    def redrive(self, topic: str, group: str, ids: Iterable[str] | None = None) -> int:
        """Send dead letters, all by default, to that group again. Return how many."""
        return int(self._forward("redrive", topic, group, _drawn(ids)))

    def discard(self, topic: str, group: str, ids: Iterable[str]) -> int:
        """Delete those dead letters. Return how many."""
        return int(self._forward("discard", topic, group, _drawn(ids)))

    def acquire_lease(self, key: str, owner: str, ttl: float) -> LeaseResult:
        """Take a lease that is free. Its holder may acquire it again, which renews it."""
        return self._call(lambda bus: bus.acquire_lease, key, owner, ttl)

    def get_lease_owner(self, key: str) -> str | None:
        return self._call(lambda bus: bus.get_lease_owner, key)

    def release_lease(self, key: str, owner: str) -> None:
        """Free a lease. If `owner` does not hold it, do nothing."""
        self._call(lambda bus: bus.release_lease, key, owner)

    def renew_lease(self, key: str, owner: str, ttl: float) -> bool:
        """Keep a lease for `ttl` from now. False if `owner` has lost it."""
        return self._call(lambda bus: bus.renew_lease, key, owner, ttl)

    def transfer_lease(self, key: str, from_owner: str, to_owner: str, ttl: float) -> bool:
        """Hand a lease over with no moment at which it is free. False if `from_owner` has lost it."""
        return self._call(lambda bus: bus.transfer_lease, key, from_owner, to_owner, ttl)

    def hold_lease(self, key: str, ttl: float = 30.0) -> AbstractContextManager[str]:
        """Wait for a lease, renew it while the `with` block runs, and release it. The block is given the owner's name.

        Python cannot stop a thread, so a loss raises `LeaseLostError` from the block's calls on a bus, and at its end.
        """
        session = self._sessions.current()
        return lease.hold(session.bus.hold_lease(key, ttl), session)

    def destroy(self, topic: str) -> None:
        """On Google, delete a topic with all its subscriptions, whoever made them."""
        self._forward("destroy", topic)

    def fire_timers(self, topic: str) -> None:
        """On Google, fire a topic's delayed events without subscribing to it."""
        self._forward("fire_timers", topic)

    def wsgi_app(self, *, startup: Callable[[], object] | None = None) -> WSGIApplication:
        """Return the WSGI app that receives this bus's push subscriptions, on any path.

        Each process calls `startup()`, which should subscribe, before its first request. A forked worker also takes
        over the groups that its parent had subscribed, since it is the one that gets their requests.
        """
        check_callable("startup", startup)
        self._sessions.current().member("push_app")()  # which refuses a bus that is not set up for push

        def prepare(session: Session) -> App:
            for entry in self._sessions.inherited_groups():
                self.subscribe(entry.topic, entry.function, **entry.options)
            if startup is not None:
                startup()
            app: App = session.member("push_app")()
            return app

        return WsgiApp(self._sessions.current, prepare)

    def health(self) -> Health:
        """Return each subscription's state and counters, without I/O."""
        session = self._sessions.current()
        return session.call(session.health)

    def serve(self) -> None:
        """Run until SIGTERM or SIGINT, then close. Raise if a subscription fails for good or the last is deleted."""
        if threading.current_thread() is not threading.main_thread():
            raise ConfigurationError("serve() waits for signals, which only the main thread gets. Call it there.")
        session = self._sessions.current()
        session.call(session.check_open)
        # The handlers stay while draining, so that a second signal cannot cut it short.
        with signals.handled(partial(session.portal.post, session.start_closing)):
            try:
                session.call(lease.guarded(session.until_stopped))
            finally:
                session.close(None)

    def close(self, timeout: float | None = None) -> None:
        """Stop intake, return unstarted events, and let running callbacks finish; they may still publish.

        At `timeout` the events of the rest are returned, and their threads are left to run on. Inside a callback this
        starts the close and returns.
        """
        self._sessions.current().close(timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.close()

    def _call(self, method: Callable[[PubSub], Callable[..., Awaitable[T]]], *arguments: Any, **options: Any) -> T:
        session = self._sessions.current()
        return session.call(lease.guarded(partial(method(session.bus), *arguments, **options)))

    def _forward(self, name: str, *arguments: Any) -> Any:
        """Call a method that not every `PubSub` has."""
        session = self._sessions.current()
        return session.call(lease.guarded(partial(session.member(name), *arguments)))

    def _subscribe(
        self,
        method: Callable[[PubSub], Callable[..., Awaitable[None]]],
        topic: str,
        callback: Callback,
        options: Mapping[str, Any],
    ) -> None:
        session = self._sessions.current()
        session.call(lease.guarded(partial(session.subscribe, method(session.bus), topic, callback, options)))


def _given(**options: Any) -> dict[str, Any]:
    """Leave out the keywords that have their defaults, which a custom backend may not know."""
    defaults = {"local_only": False, "format": "event"}
    return {name: value for name, value in options.items() if value != defaults.get(name)}


def _drawn(items: Any) -> Any:
    """Run a generator or a query on the caller's thread. What is no list of items is left for the bus to refuse."""
    return list(items) if isinstance(items, Iterable) and not isinstance(items, str | bytes | Mapping) else items
