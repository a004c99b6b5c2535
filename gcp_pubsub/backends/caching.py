"""History and replay for any bus."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from datetime import datetime
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, Literal, Unpack, overload

from ..base import Mode, PubSub, check_events, check_history, check_replay, check_trim
from ..bus import Bus, quietly
from ..callback import Callback, logger
from ..errors import ConfigurationError, PubSubError
from ..event import Event
from ..formats import EVENT, resolve
from ..leases import InMemoryLeases, LeaseProvider
from ..options import ReplayOptions, SubscribeOptions, check_callable, check_name, check_seconds, check_type
from ..replay.cache import ServerCache
from ..replay.feed import flush_feeds
from ..replay.forwarding import forward_many, given, numbered, overrides, prepared, unnumbered
from ..replay.homes import BusHome, CustomHome
from ..replay.log import CachedLogs
from ..replay.watch import TopicWatches
from ..replay.writer import CacheWriter
from ..reports import DeadLetter, Health
from ..runtime.failures import about, concerning
from ..runtime.tasks import ErrorHook, Runtime

if TYPE_CHECKING:
    from typing_extensions import TypeVar

    Inner = TypeVar("Inner", bound=PubSub, covariant=True, default=Any)
else:
    from typing import TypeVar

    Inner = TypeVar("Inner", bound=PubSub, covariant=True)

Wrapped = TypeVar("Wrapped", bound=PubSub)
WrappedBus = TypeVar("WrappedBus", bound=Bus)

_BUS_MEMBERS = frozenset(name for name in vars(Bus) if not name.startswith("_"))
_PASSED_ON = frozenset({"push_app", "destroy", "fire_timers", "_until_stopped", "_transport"})
"""What backends add, and what `SyncBus` and `settle` ask of a user's subclass, which is no `Bus`."""


class CachingPubSub(PubSub, Generic[Inner]):
    """Numbers and stores each event in `cache`, then publishes it on `inner`. Closing it closes both.

    Over a `Bus` it is a `Bus`. Other formats than "event", and topics for which `should_cache(topic)` is false, go to
    `inner` unstored.

    `publish_timeout` bounds the storing. `on_error` is for a custom `inner`: a built-in's own hook gets every report.
    """

    def __new__(cls, inner: object = None, *arguments: Any, **options: Any) -> "CachingPubSub[Inner]":
        return super().__new__(CachingBus if cls is CachingPubSub and isinstance(inner, Bus) else cls)

    def __init__(
        self,
        inner: Inner,
        cache: ServerCache,
        *,
        key_prefix: str = "pubsub:",
        publish_timeout: float = 60.0,
        on_error: ErrorHook | None = None,
        should_cache: Callable[[str], object] | None = None,
    ) -> None:
        _check(inner, cache, key_prefix, on_error, should_cache)
        self._inner = inner
        self._should_cache = should_cache
        self._leases = _choose_leases(inner, cache)
        self._runtime = inner._runtime if isinstance(inner, Bus) else Runtime("custom", on_error)
        self._logs = CachedLogs(self._runtime, cache, key_prefix)
        self._writer = writer = CacheWriter(self._runtime, cache, key_prefix, publish_timeout, self._grew)
        self._home = BusHome(inner, writer) if isinstance(inner, Bus) else CustomHome(inner, writer, on_error)
        self._engine = self._home.engine
        self._watches = TopicWatches(self._engine.runtime, inner, self._logs)

    @property
    def inner(self) -> Inner:
        """The wrapped bus. What is published on it directly is not stored."""
        return self._inner

    @property
    def supported_modes(self) -> tuple[Mode, ...]:
        return self._inner.supported_modes

    @property
    def supports_native_batching(self) -> bool:
        return self._inner.supports_native_batching

    @property
    def supports_offsets(self) -> bool:
        return True

    @property
    def redelivers_unacked(self) -> bool:
        return self._inner.redelivers_unacked

    async def publish(
        self, topic: str, event: Event | Mapping[str, Any], *, local_only: bool = False, **options: Any
    ) -> Event:
        """Store an event, forward it, and return it with its index.

        If storing fails nothing is forwarded. If forwarding fails or is cancelled, the event stays in the history.
        """
        try:
            if options or local_only:
                options = given(self._inner, {"local_only": local_only, **options})
            if not self._takes(topic, options):
                return await self._inner.publish(topic, event, **options)
            event = unnumbered(EVENT.prepare(event, options.get("attributes")))
            [event] = await self._record(topic, [event], local_only)
            try:
                await self._inner.publish(topic, numbered(event), **options)
            except PubSubError as error:
                error.unsent = [event]
                raise
            return event
        except PubSubError as error:
            raise about(error, topic, None, event if isinstance(event, Event) else None)  # noqa: B904

    async def publish_many(
        self, topic: str, events: Iterable[Event | Mapping[str, Any]], **options: Any
    ) -> list[Event]:
        with concerning(topic):
            check_events(events)
            options = given(self._inner, options)
            if overrides(self, CachingPubSub, "publish"):
                return await PubSub.publish_many(self, topic, events, **options)
            if not self._takes(topic, options):
                return await forward_many(self._inner, topic, events, options)
            stamped = list(map(unnumbered, prepared(events, options)))
            recorded = await self._record(topic, stamped, bool(options.get("local_only")))
            await forward_many(self._inner, topic, map(numbered, recorded), options)
            return recorded

    async def subscribe(self, topic: str, callback: Callback, **options: Unpack[SubscribeOptions]) -> None:
        self._runtime.enter()
        await self._inner.subscribe(topic, callback, **options)

    async def subscribe_from_offset(
        self, topic: str, offset: int, callback: Callback, **options: Unpack[ReplayOptions]
    ) -> None:
        """Deliver the history from that index, then live events: no gap, no duplicate, in index order."""
        check_replay(offset, options)
        with concerning(topic):
            if self._stores(topic):
                _check_replayable(topic, options)
                attach = partial(self._watches.attach, offset=offset, batch=options.get("batch"))
                await self._engine.subscribe(topic, callback, options, attach, offset)
            elif self._inner.supports_offsets:
                await self._inner.subscribe_from_offset(topic, offset, callback, **options)
            else:
                logger.warning("should_cache leaves topic %r out, so only its live events arrive.", topic)
                await self._inner.subscribe(topic, callback, **options)

    async def unsubscribe(self, topic: str, callback: Callback) -> None:
        await self._engine.unsubscribe(topic, callback)
        await self._inner.unsubscribe(topic, callback)

    async def flush(self) -> None:
        if self._runtime.closed:
            return
        await self._home.flush_all()  # after which every live event that had arrived has woken its feeds
        if feeds := self._watches.feeds():
            await flush_feeds(feeds, self._engine.flush)

    async def get_history(self, topic: str, offset: int = 0, limit: int | None = None) -> list[Event]:
        """Return up to `limit` of the events that are still stored, from that index on."""
        with concerning(topic):
            check_history(topic, offset, limit)
            if self._stores(topic):
                return await self._logs.events(topic, offset, limit)
            if limit is None or "limit" not in inspect.signature(self._inner.get_history).parameters:
                return (await self._inner.get_history(topic, offset))[:limit]
            return await self._inner.get_history(topic, offset, limit=limit)

    async def init(self, topic: str, group: str | None = None) -> None:
        await self._inner.init(topic, group)

    async def clear_topic(self, topic: str) -> None:
        """Drop the history and its counter, then clear the inner bus's topic. Failures are logged, never raised."""
        await quietly(self._runtime, topic, "cleared", partial(self._clear, topic))

    async def trim_topic(self, topic: str, run_id: str, *, keep: Callable[[Event], object] | None = None) -> None:
        """Drop a run's events from the history and from the inner bus. Failures are logged, never raised."""
        await quietly(self._runtime, topic, "trimmed", partial(self._trim, topic, run_id, keep))

    async def aclose(self, timeout: float | None = None) -> None:
        """Let running callbacks finish, which may still publish; then close the inner bus and the cache."""
        check_seconds("timeout", timeout, zero=True, optional=True)
        await self._home.aclose(timeout)

    if TYPE_CHECKING:
        # A type checker takes the constructor at its word, so it is told here what a wrapped `Bus` adds.

        async def serve(self: "CachingPubSub[Bus]") -> None: ...
        def health(self: "CachingPubSub[Bus]") -> Health: ...
        async def pause(self: "CachingPubSub[Bus]", topic: str | None = None) -> None: ...
        async def resume(self: "CachingPubSub[Bus]", topic: str | None = None) -> None: ...
        async def seek(
            self: "CachingPubSub[Bus]", topic: str, group: str, to: datetime | Literal["earliest", "latest"]
        ) -> None: ...
        async def dead_letters(
            self: "CachingPubSub[Bus]", topic: str, group: str, limit: int = 100
        ) -> list[DeadLetter]: ...
        async def redrive(
            self: "CachingPubSub[Bus]", topic: str, group: str, ids: Iterable[str] | None = None
        ) -> int: ...
        async def discard(self: "CachingPubSub[Bus]", topic: str, group: str, ids: Iterable[str]) -> int: ...
        def push_app(self) -> Any: ...
        async def destroy(self, topic: str) -> None: ...

    else:

        def __getattr__(self, name: str) -> Any:
            """Have exactly the extras that the inner bus has."""
            if name not in _BUS_MEMBERS and name not in _PASSED_ON:
                raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
            return getattr(self._inner, name)

    def _stores(self, topic: str) -> bool:
        """Begin a call that concerns a topic, and return whether it has a history here."""
        check_name("topic", topic)
        self._runtime.enter()
        return self._should_cache is None or bool(self._should_cache(topic))

    def _takes(self, topic: str, options: Mapping[str, Any]) -> bool:
        """Return whether a publish concerns the history, or raise if it can neither be stored nor pass."""
        stored = self._stores(topic)
        if stored and ("delay" in options or "at" in options):
            raise ConfigurationError(
                f"The history of topic {topic!r} numbers each event as it is published, so it takes no delay. "
                "Leave the topic out with with_caching(..., should_cache=)."
            )
        return stored and "format" not in options

    async def _record(self, topic: str, events: list[Event], local_only: bool) -> list[Event]:
        """Store events and return them numbered, or if they are `local_only`, see that replays get them."""
        if local_only:
            if not isinstance(self._inner, Bus) and (watch := self._watches.by_topic.get(topic)):
                watch.put_local(events)
            return events
        if self._runtime.telemetry is not None:
            from ..runtime.telemetry import with_current_trace  # OpenTelemetry is slow to import

            events = list(map(with_current_trace, events))
        try:
            return await self._writer.store(topic, events)
        except PubSubError as error:
            if error.unsent:
                error.unsent = events  # none is forwarded, and publishing again stores none twice
            raise

    def _grew(self, topic: str, end: int) -> None:
        if watch := self._watches.by_topic.get(topic):
            watch.grew(end)

    async def _clear(self, topic: str) -> None:
        try:
            await self._watches.catch_up(topic)  # a run's last event is often published just before
            await self._logs.clear(topic)
            if watch := self._watches.by_topic.get(topic):
                watch.wake()
        finally:
            await self._home.clear(topic)

    async def _trim(self, topic: str, run_id: str, keep: Callable[[Event], object] | None) -> None:
        check_trim(run_id, keep)
        try:
            if self._stores(topic):
                await self._watches.catch_up(topic)
                await self._logs.trim(topic, run_id, keep)
        finally:
            await self._inner.trim_topic(topic, run_id, keep=keep)

    def _lease_provider(self) -> LeaseProvider:
        if self._leases is None:
            raise ConfigurationError(
                f"Neither {type(self._inner).__name__} nor {type(self._logs.cache).__name__} has leases. "
                "Use a RedisServerCache, or give the cache the five methods of LeaseProvider."
            )
        self._runtime.enter()
        return self._leases


class CachingBus(CachingPubSub[Inner], Bus):
    """The wrapper over a `Bus`: a second face on the same engine."""

    def __init__(self, inner: Bus, cache: ServerCache, **options: Any) -> None:
        CachingPubSub.__init__(self, inner, cache, **options)
        self._transport, self._publisher = inner._transport, inner._publisher
        for name in _BUS_MEMBERS - vars(CachingPubSub).keys():
            if inspect.isfunction(getattr(Bus, name)) and overrides(inner, Bus, name):
                setattr(self, name, getattr(inner, name))

    if TYPE_CHECKING:  # with the keywords of a `Bus`, not any at all
        publish = Bus.publish  # type: ignore[assignment]
        publish_many = Bus.publish_many  # type: ignore[assignment]

    def health(self) -> Health:
        return self._engine.health(self._writer.trouble or self._publisher.trouble)


def _check(inner: object, cache: object, key_prefix: object, on_error: object, should_cache: object) -> None:
    check_type("inner", inner, PubSub)
    if isinstance(cache, type) or not isinstance(cache, ServerCache):
        raise ConfigurationError("cache must be a ServerCache, such as InMemoryServerCache() or RedisServerCache(url).")
    check_type("key_prefix", key_prefix, str)
    check_callable("should_cache", should_cache)
    if inspect.iscoroutinefunction(should_cache):
        raise ConfigurationError("should_cache must be a plain function, not an async one.")
    if isinstance(inner, CachingPubSub):
        raise ConfigurationError("This bus has a cache already. Wrap its `inner` instead.")
    if isinstance(inner, Bus) and on_error is not None:
        raise ConfigurationError(f"Give on_error to {type(inner).__name__}, whose hook gets replay's reports too.")


def _choose_leases(inner: PubSub, cache: ServerCache) -> LeaseProvider | None:
    """The bus's own come first, unless they hold only within it: others may share the cache."""
    if isinstance(inner, Bus):
        own = inner._leases
    else:
        own = None if type(inner).acquire_lease is PubSub.acquire_lease else inner
    return cache if isinstance(cache, LeaseProvider) and (own is None or isinstance(own, InMemoryLeases)) else own


def _check_replayable(topic: str, options: ReplayOptions) -> None:
    if resolve(options.get("format", "event")) is not EVENT:
        raise ConfigurationError(
            f"The history of topic {topic!r} holds only format='event'. Subscribe without an offset to read others."
        )


@overload
def with_caching(
    inner: WrappedBus,
    cache: ServerCache,
    *,
    key_prefix: str = ...,
    publish_timeout: float = ...,
    should_cache: Callable[[str], object] | None = ...,
) -> CachingBus[WrappedBus]: ...
@overload
def with_caching(
    inner: Wrapped,
    cache: ServerCache,
    *,
    key_prefix: str = ...,
    publish_timeout: float = ...,
    on_error: ErrorHook | None = ...,
    should_cache: Callable[[str], object] | None = ...,
) -> CachingPubSub[Wrapped]: ...
def with_caching(
    inner: PubSub,
    cache: ServerCache,
    *,
    key_prefix: str = "pubsub:",
    publish_timeout: float = 60.0,
    on_error: ErrorHook | None = None,
    should_cache: Callable[[str], object] | None = None,
) -> CachingPubSub[PubSub]:
    """Return `inner` with history and replay. See `CachingPubSub`."""
    return CachingPubSub(
        inner,
        cache,
        key_prefix=key_prefix,
        publish_timeout=publish_timeout,
        on_error=on_error,
        should_cache=should_cache,
    )
