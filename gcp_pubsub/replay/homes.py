"""Where a wrapper's replays run, and how its writer joins in flushing and closing."""

import asyncio
from contextvars import Context, copy_context

from ..base import PubSub
from ..bus import Bus
from ..engine.engine import Engine
from ..runtime.tasks import ErrorHook, Runtime
from .forwarding import overrides
from .writer import CacheWriter

CLOSE_TIMEOUT = 8.0
"""Over a custom backend. A built-in has its own."""


class BusHome:
    """Runs replays on the bus's own engine, so that its health, `serve`, `on_error` and draining cover them."""

    def __init__(self, inner: Bus, writer: CacheWriter) -> None:
        self.engine = inner._engine
        self.engine.add_outlet(writer)
        self._inner = inner

    async def flush_all(self) -> None:
        await self._inner.flush()

    async def clear(self, topic: str) -> None:
        inner = self._inner
        await (inner.clear_topic if overrides(inner, Bus, "clear_topic") else inner._clear)(topic)

    async def aclose(self, timeout: float | None) -> None:
        await self._inner.aclose(timeout)


class CustomHome:
    """Runs replays on an engine of its own, whose outlet it is.

    Callbacks may publish while they drain, so replays close first, then the backend, and the cache last.
    """

    def __init__(self, inner: PubSub, writer: CacheWriter, on_error: ErrorHook | None) -> None:
        self.engine = Engine(Runtime("custom", on_error), [self], CLOSE_TIMEOUT)
        self._inner = inner
        self._writer = writer
        self._deadline: float | None = None
        self._closer: Context | None = None

    async def flush_all(self) -> None:
        await self.engine.flush()
        await self._inner.flush()

    async def clear(self, topic: str) -> None:
        await self._inner.clear_topic(topic)

    async def aclose(self, timeout: float | None) -> None:
        if self._closer is None:
            self.engine.runtime.enter()  # an engine that was never used would not close its outlet
            self._closer = copy_context()  # by which the backend can tell that one of its callbacks is closing it
            self._deadline = None if timeout is None else self.engine.runtime.loop.time() + timeout
        await self.engine.aclose(timeout)

    async def flush(self) -> None:
        await self._writer.flush()

    async def close(self) -> None:
        left = None if self._deadline is None else max(0.0, self._deadline - self.engine.runtime.loop.time())
        try:
            await asyncio.create_task(self._inner.aclose(left), context=self._closer)
        finally:
            self._writer.runtime.closed = True
            await self._writer.close()
            if self._writer.runtime.at_home:
                await self._writer.runtime.stop(1.0)
