"""One attempt at a time for work that many callers need."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Hashable
from typing import Any, TypeVar

from ..errors import ClosedError, PubSubError
from .failures import copied, guarded

T = TypeVar("T")


class Flights:
    """Runs work in a task of the bus. Callers with the same key share it, and cancelling one leaves it running.

    With `fresh`, only those who ask before it has begun share it, so each gets a result no older than its call.
    """

    def __init__(
        self, spawn: Callable[[Coroutine[Any, Any, Any]], asyncio.Task[Any]], action: str, *, fresh: bool = False
    ) -> None:
        self._spawn = spawn
        self._action = action
        self._fresh = fresh
        self._tasks: dict[Hashable, asyncio.Task[Any]] = {}

    async def join(self, key: Hashable, work: Callable[[], Awaitable[T]]) -> T:
        if key not in self._tasks:
            self._tasks[key] = self._spawn(self._fly(key, work))
        task: asyncio.Task[T | PubSubError] = self._tasks[key]
        await asyncio.wait([task])
        if task.cancelled():
            raise ClosedError("The bus was closed during this call.")
        outcome = task.result()
        if isinstance(outcome, PubSubError):
            raise copied(outcome)
        return outcome

    async def _fly(self, key: Hashable, work: Callable[[], Awaitable[T]]) -> T | PubSubError:
        if self._fresh:
            del self._tasks[key]
        try:
            return await guarded(work(), self._action)
        except PubSubError as error:  # the callers' to raise, not the bus's to report
            return error
        finally:
            if not self._fresh:
                del self._tasks[key]
