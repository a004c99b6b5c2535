"""Holding a lease around blocking code."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager, contextmanager
from contextvars import Context, ContextVar
from functools import partial
from typing import TypeVar

from .portal import borrowed
from .session import Session

T = TypeVar("T")


class _Holding:
    """A task that stands in the lease's async block for a thread, which cannot be cancelled as that block is."""

    def __init__(self, lease: AbstractAsyncContextManager[str]) -> None:
        self._lease = lease
        self._left = asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    async def enter(self) -> str:
        loop = asyncio.get_running_loop()
        entered: asyncio.Future[str] = loop.create_future()
        self._task = loop.create_task(self._hold(entered), context=Context())
        await _first(entered, self._task)
        return entered.result()

    async def leave(self) -> None:
        """Release the lease, and raise if it was lost."""
        self._left.set()
        if self._task is not None:
            await self._task

    async def abandon(self) -> None:
        """Release the lease, or stop waiting for it, on the way out with another error."""
        self._left.set()
        if self._task is not None:
            self._task.cancel()
            await asyncio.gather(self._task, return_exceptions=True)

    async def guard(self, work: Callable[[], Awaitable[T]]) -> T:
        """Await `work()`, unless or until the lease is lost."""
        task = self._task
        if task is None or self._left.is_set() or task.get_loop() is not asyncio.get_running_loop():  # or forked
            return await work()
        if task.done():
            task.result()
        call = asyncio.ensure_future(work())
        try:
            await _first(call, task)
            return await call
        finally:
            call.cancel()

    async def _hold(self, entered: asyncio.Future[str]) -> None:
        async with self._lease as owner:
            entered.set_result(owner)
            await self._left.wait()


async def _first(wanted: asyncio.Future[T], holder: asyncio.Task[None]) -> None:
    """Wait for what is wanted, or raise the error that ends the lease's holder before that."""
    await asyncio.wait([wanted, holder], return_when=asyncio.FIRST_COMPLETED)  # type: ignore[type-var]
    if not wanted.done():
        holder.result()


_held: ContextVar[tuple[_Holding, ...]] = ContextVar("gcp_pubsub.held", default=())


def guarded(work: Callable[[], Awaitable[T]]) -> Callable[[], Awaitable[T]]:
    """Make `work` raise `LeaseLostError` if the caller loses a lease that it is holding."""
    for holding in _held.get():
        work = partial(holding.guard, work)
    return work


@contextmanager
def hold(lease: AbstractAsyncContextManager[str], session: Session) -> Iterator[str]:
    """Enter an async `hold_lease` for this thread. In a child that the block forks, the lease stays the parent's."""
    holding, outer = _Holding(lease), _held.get()
    with borrowed() as portal:  # the block may outlast the bus
        try:
            owner = session.call(guarded(holding.enter))
            _held.set((*outer, holding))
            yield owner
        except BaseException:
            if not portal.stopped:
                portal.call(holding.abandon)
            raise
        finally:
            _held.set(outer)
        if not portal.stopped:
            portal.call(holding.leave)
