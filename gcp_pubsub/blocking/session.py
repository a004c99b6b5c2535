"""A bus as one process has it: its hold on the loop, its callbacks' threads, and its end."""

import asyncio
import atexit
import contextvars
import os
import threading
import weakref
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from ..base import PubSub
from ..callback import Callback, Shape, logger, name_of
from ..errors import ConfigurationError
from ..options import check_callable, check_count, check_seconds, check_type
from ..reports import Health
from ..runtime.tasks import Runtime
from ..threads import InThread, Pool
from . import green
from .callbacks import OnItsOwnThreads, Threaded, is_async, working_for
from .portal import Portal, Stopped, borrowed, hold, keep_tokens_coming, refuse_on_a_loop

T = TypeVar("T")

CONCURRENCY = 8
"""The default in a group. Each call has a thread, and often a database connection."""


@dataclass(frozen=True, eq=False)
class Subscribed:
    topic: str
    function: Callback
    options: Mapping[str, Any]
    """As they were given."""
    callback: Callback
    hook: object


class Session:
    """Holds the loop from its first call until it is closed. Its coroutines run on the loop."""

    def __init__(self, bus: PubSub) -> None:
        self.bus = bus
        self.subscribed: dict[str, list[Subscribed]] = {}
        self.streams: dict[Callable[[], Awaitable[None]], int] = {}
        """What ends each open stream, and the thread that reads it."""
        self.closed = False
        self.inherited = False
        """Whether this is a forked child's copy, which must not be used."""
        self._over = asyncio.Event()
        self._portal: Portal | None = None
        self._closing: asyncio.Task[None] | None = None
        self._error_hooks: list[object] = []
        _all.add(self)

    @property
    def portal(self) -> Portal:
        if self._portal is None:
            if green.is_active():
                green.prepare_grpc()
            else:
                keep_tokens_coming()
            portal = hold(self)
            self._move_on_error(portal)
            self._portal = portal
            if self.closed:  # by another thread, whose release may have come before this hold
                portal.release(self)
        return self._portal

    def call(self, work: Callable[[], Awaitable[T]]) -> T:
        """Block until the loop has awaited `work()`. A closed bus still answers for itself, on a borrowed loop."""
        refuse_on_a_loop()
        if not self.closed:
            try:
                return self.portal.call(work)
            except Stopped:
                if not self.closed:
                    raise
        with borrowed() as portal:
            return portal.call(work)

    async def subscribe(
        self, subscribe: Callable[..., Awaitable[None]], topic: str, function: Callback, options: Mapping[str, Any]
    ) -> None:
        """Call `subscribe(callback, **options)` with the function and its hook moved to threads."""
        check_type("topic", topic, str)
        given, passed = options, dict(options)
        if given.get("concurrency") is None and given.get("group") is not None:
            passed["concurrency"] = CONCURRENCY
        check_count("concurrency", passed.get("concurrency"), optional=True)
        limit = passed.get("concurrency") or 1
        if (entry := self._find(topic, function, given)) is None:
            callback = self._callback(function, limit, given.get("timeout"))
            hook = self._hook("on_dead_letter", given.get("on_dead_letter"), self.portal, limit)
            entry = Subscribed(topic, function, given, callback, hook)
        if isinstance(entry.callback, Threaded):
            passed.pop("timeout", None)
        if entry.hook is not None:
            passed["on_dead_letter"] = entry.hook
        new = entry not in self.subscribed.setdefault(topic, [])
        if new:
            self.subscribed[topic].append(entry)
        try:
            await subscribe(entry.callback, **passed)
        except BaseException:
            if new:
                self._forget(topic, lambda other: other is entry)
            raise

    async def unsubscribe(self, topic: str, function: Callback) -> None:
        check_type("topic", topic, str)
        self._forget(topic, lambda entry: entry.function == function)
        await self.bus.unsubscribe(topic, self._on_threads(function))

    def close(self, timeout: float | None) -> None:
        """Closing goes on if the caller is interrupted. A callback only starts it, since it waits for callbacks."""
        check_seconds("timeout", timeout, zero=True, optional=True)
        refuse_on_a_loop()
        waits = working_for.get() is not self
        with suppress(Stopped):
            self.portal.call(partial(self._close_for, threading.get_ident(), timeout, waits))
        if waits:
            self.portal.join()

    def start_closing(self, timeout: float | None = None) -> asyncio.Task[None]:
        if self._closing is None:
            self._closing = self.portal.loop.create_task(self._close(timeout), context=contextvars.Context())
        return self._closing

    async def check_open(self) -> None:
        if self.closed:
            raise Stopped

    async def until_stopped(self) -> None:
        """Wait for a close, or raise the failure that ends a worker."""
        if self._closing is None:  # a signal may have come first
            await getattr(self.bus, "_until_stopped", self._over.wait)()

    async def health(self) -> Health:
        health: Health = self.member("health")()
        return health

    def member(self, name: str) -> Any:
        """Return a method that not every `PubSub` has."""
        if (method := getattr(self.bus, name, None)) is None:
            kind = "a GoogleCloudPubSub" if name in ("push_app", "destroy", "fire_timers") else "a built-in backend"
            raise ConfigurationError(f"{type(self.bus).__name__} has no {name}(). It takes {kind}.")
        return method

    async def _close_for(self, thread: int, timeout: float | None, waits: bool) -> None:
        for leave in [leave for leave, reader in self.streams.items() if reader == thread]:
            await leave()  # or closing would wait for the verdict of the very thread that waits for it
        closing = self.start_closing(timeout)
        if waits:
            await asyncio.shield(closing)

    async def _close(self, timeout: float | None) -> None:
        try:
            await self.bus.aclose(timeout)
        finally:
            self.closed = True
            entries = [entry for topic in self.subscribed.values() for entry in topic]
            self.subscribed.clear()
            for pool in _pools_of(entries, *self._error_hooks):
                pool.close()
                pool.join()
            self._over.set()
            self.portal.release(self)

    def _find(self, topic: str, function: Callback, options: Mapping[str, Any]) -> Subscribed | None:
        """Return what subscribing the same again should reuse. The engine compares the options that it gets."""
        for entry in self.subscribed.get(topic, ()):
            if entry.function == function and entry.options.get("group") == options.get("group"):
                if _stated(entry.options) == _stated(options):
                    return entry
                if entry.options.get("timeout") != options.get("timeout"):
                    raise ConfigurationError(
                        f"The callback {name_of(function)} is on {topic!r} with other options. Unsubscribe it first."
                    )
        return None

    def _forget(self, topic: str, chosen: Callable[[Subscribed], bool]) -> None:
        entries = self.subscribed.pop(topic, [])
        gone = [entry for entry in entries if chosen(entry)]
        if kept := [entry for entry in entries if entry not in gone]:
            self.subscribed[topic] = kept
        for pool in _pools_of(gone):
            pool.close()

    def _callback(self, function: Callback, limit: int, timeout: float | None) -> Callback:
        Shape.of(function)
        check_seconds("timeout", timeout, optional=True)
        if is_async(function) and not isinstance(function, InThread):
            raise ConfigurationError(
                f"A SyncBus calls blocking functions, and {name_of(function)} is async. "
                "Make it a plain `def`, or subscribe it on a bus from connect()."
            )
        return self._on_threads(function, limit, timeout)

    def _on_threads(self, function: Callback, limit: int = 1, timeout: float | None = None) -> Callback:
        if isinstance(function, InThread):
            return OnItsOwnThreads(function, self)
        return Threaded(function, self, self.portal, limit, timeout)

    def _hook(self, name: str, hook: Any, portal: Portal, limit: int) -> Any:
        check_callable(name, hook)
        return hook if hook is None or is_async(hook) else Threaded(hook, self, portal, limit)

    def _move_on_error(self, portal: Portal) -> None:
        """A blocking `on_error` gets one thread, which keeps reports in order."""
        bus: Any = self.bus
        while bus is not None:
            if isinstance(runtime := getattr(bus, "_runtime", None), Runtime):
                runtime.on_error = self._hook("on_error", runtime.on_error, portal, 1)
                self._error_hooks.append(runtime.on_error)
            bus = getattr(bus, "inner", None)


class Sessions:
    """Gives each process a session of its own."""

    def __init__(self, make_bus: Callable[[], PubSub]) -> None:
        if not callable(make_bus):
            raise ConfigurationError(
                f"SyncBus takes a function that builds a bus, not a {type(make_bus).__qualname__}, so that a forked "
                "child can build its own: SyncBus(lambda: connect(url)), or connect_sync(url)."
            )
        self._make_bus = make_bus
        self._current = self._new()
        self._heirs: dict[Session, Session] = {}
        """Each ancestor's session, and the one that took its place."""

    def current(self) -> Session:
        while (session := self._current).inherited:
            heir = self._new()
            if session.closed:
                heir.close(None)
            self._current = self._heirs.setdefault(session, heir)  # of two threads, one wins
        return session

    def inherited_groups(self) -> list[Subscribed]:
        entries = [entry for session in self._heirs for topic in session.subscribed.values() for entry in topic]
        return [entry for entry in entries if entry.options.get("group") is not None]

    def _new(self) -> Session:
        bus = self._make_bus()
        check_type("What make_bus returns", bus, PubSub)
        return Session(bus)


def _pools_of(entries: list[Subscribed], *hooks: object) -> list[Pool]:
    parts = [*hooks, *(entry.callback for entry in entries), *(entry.hook for entry in entries)]
    return [part.pool for part in parts if isinstance(part, Threaded)]


def _stated(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


_all: weakref.WeakSet[Session] = weakref.WeakSet()


@atexit.register  # at import, so that the program's own exit handlers run first and may still publish
def _close_all() -> None:
    sessions = [session for session in list(_all) if session._portal is not None and not session.closed]
    for session in sessions:  # together, so that the exit takes one timeout and not their sum
        session.portal.post(session.start_closing)
    for session in sessions:
        try:
            session.close(None)
        except Exception:
            logger.exception("A bus could not be closed at exit.")


def _leave_to_parent() -> None:
    for session in _all:
        session.inherited = True
    _all.clear()


os.register_at_fork(after_in_child=_leave_to_parent)
