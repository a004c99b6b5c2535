"""Ways to wait."""

import asyncio
import random
from collections import deque
from collections.abc import Callable, Iterator


class Signal:
    """Wakes those who wait for a condition. Each has its own future, so cancelling one leaves the others."""

    __slots__ = ("waiters",)

    def __init__(self) -> None:
        self.waiters: list[asyncio.Future[None]] = []

    def notify(self) -> None:
        if self.waiters:
            waiters, self.waiters = self.waiters, []
            for waiter in waiters:
                if not waiter.done():
                    waiter.set_result(None)

    async def until(self, condition: Callable[[], object], timeout: float | None = None) -> bool:
        """Wait until `condition()` holds after a `notify`, or for `timeout` seconds. Return whether it holds."""
        loop = asyncio.get_running_loop()
        expired = False

        def expire() -> None:
            nonlocal expired
            expired = True
            self.notify()

        timer = None if timeout is None else loop.call_later(timeout, expire)
        try:
            while not (met := bool(condition())) and not expired:
                waiter = loop.create_future()
                self.waiters.append(waiter)
                await waiter
            return met
        finally:
            if timer is not None:
                timer.cancel()


def backoff(first: float = 0.1, longest: float = 5.0) -> Iterator[float]:
    """Yield growing, jittered pauses between attempts to reach a broker."""
    pause = first
    while True:
        yield pause * random.uniform(0.5, 1.0)
        pause = min(longest, pause * 2)


class Budget:
    """A semaphore of bytes that serves in order."""

    def __init__(self, total: int) -> None:
        self._free = total
        self._waiters: deque[tuple[asyncio.Future[None], int]] = deque()

    async def take(self, cost: int) -> None:
        if self._free > 0 and not self._waiters:
            self._free -= cost
            return
        turn = asyncio.get_running_loop().create_future()
        self._waiters.append((turn, cost))
        try:
            await turn
        except asyncio.CancelledError:
            self.give(0 if turn.cancelled() else cost)
            raise

    def give(self, cost: int) -> None:
        self._free += cost
        while self._waiters and (self._free > 0 or self._waiters[0][0].done()):
            turn, wanted = self._waiters.popleft()
            if not turn.done():
                self._free -= wanted
                turn.set_result(None)
