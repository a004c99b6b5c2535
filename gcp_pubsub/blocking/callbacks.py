"""Blocking callbacks and hooks, as the engine sees them."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial

from ..callback import SETTLED, Callback, Settle, finish, logger, name_of
from ..event import Event
from ..threads import InThread, Pool, bind
from .portal import Portal, Stopped

working_for: ContextVar[object] = ContextVar("gcp_pubsub.working_for", default=None)
"""On a callback's thread, the session that called it."""


def is_async(function: object) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


@dataclass(frozen=True)
class OnItsOwnThreads:
    """An `in_thread` callback, whose threads must know their session too, or its `close()` would wait for itself."""

    __wrapped__: InThread
    session: object

    async def __call__(self, event: Event, *verdicts: Settle, **named: Settle) -> None:
        token = working_for.set(self.session)
        try:
            await self.__wrapped__(event, *verdicts, **named)
        finally:
            working_for.reset(token)


class Threaded:
    """Runs a function on reused threads, at most `limit` calls at once. It equals another of the same function.

    A call that was given up keeps its place until it returns. `timeout` is kept here and not by the engine, so that an
    event's time does not run out while it waits behind such a call.
    """

    def __init__(
        self, function: Callback, session: object, portal: Portal, limit: int, timeout: float | None = None
    ) -> None:
        self.__wrapped__ = function
        self.timeout = timeout
        self.pool = Pool(name_of(function))
        self._session = session
        self._portal = portal
        self._places = asyncio.Semaphore(limit)
        self._warned = False

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Threaded) and self.__wrapped__ == other.__wrapped__

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    async def __call__(self, event: object, *verdicts: Settle, **named: Settle) -> None:
        call = partial(self._run, bind(self.__wrapped__, event, verdicts, named, self._give))
        if self.timeout is not None and self._places.locked():
            self._warn_of_overdue_calls()
        await self._places.acquire()
        try:
            outcome = self.pool.run(call, self._places.release)
        except RuntimeError:  # no thread can be started
            self._places.release()
            raise
        result = await (outcome if self.timeout is None else self._in_time(outcome))
        if result is not None:
            await finish(result)

    async def _in_time(self, outcome: Awaitable[object]) -> object:
        try:
            async with asyncio.timeout(self.timeout) as limit:
                return await outcome
        except TimeoutError:
            if not limit.expired():
                raise
        raise TimeoutError(f"given up at its timeout of {self.timeout:g} s, though its thread runs on")

    def _warn_of_overdue_calls(self) -> None:
        if not self._warned:
            self._warned = True
            logger.warning(
                "Events for %s wait for threads whose calls are past their timeout, since Python cannot stop a thread. "
                "Give its own I/O a time limit.",
                name_of(self.__wrapped__),
            )

    def _run(self, call: Callable[[], object]) -> object:
        working_for.set(self._session)
        try:
            return call()
        except (SystemExit, KeyboardInterrupt) as error:  # which would stop the loop of every bus
            raise RuntimeError(
                f"{type(error).__name__} cannot end the program from a callback. Call close()."
            ) from error

    def _give(self, verdict: Settle) -> Awaitable[None]:
        """Give a verdict from any thread, and wait for it as `await ack()` would."""
        if asyncio._get_running_loop() is not None:
            self._portal.post(verdict)
        else:
            with suppress(Stopped):  # the event has long been returned
                self._portal.call(partial(self._confirm, verdict))
        return SETTLED

    async def _confirm(self, verdict: Settle) -> None:
        if (confirmation := verdict()) is not SETTLED:
            self._places.release()  # the broker may want the ack of an event that waits for this place first
            try:
                await confirmation
            finally:
                await self._places.acquire()
