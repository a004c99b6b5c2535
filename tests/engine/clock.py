"""An event loop whose clock jumps to the next timer whenever there is nothing to do."""

import asyncio
import inspect
import selectors

MAX_STEPS = 200_000
"""This many turns of the loop at one instant are taken for a hot loop."""


class _Selector(selectors.SelectSelector):
    def __init__(self):
        super().__init__()
        self.now = 1000.0
        self._steps = 0

    def select(self, timeout=None):
        assert timeout is not None, "deadlock: every task waits, and no timer is set"
        self._steps = 0 if timeout else self._steps + 1
        assert self._steps < MAX_STEPS, "the loop spins while no time passes"
        self.now += timeout
        return []


class _Handle:
    """All that uvloop's has, for a time less than a millisecond away: it cannot tell `when`."""

    _source_traceback = None  # which `call_later` reads

    def __init__(self, handle):
        self.cancel = handle.cancel


class VirtualLoop(asyncio.SelectorEventLoop):
    """It does no I/O, so threads and signals need a real loop."""

    def __init__(self):
        self._clock = _Selector()
        super().__init__(self._clock)
        self.unhandled = []
        self.set_exception_handler(lambda _, context: self.unhandled.append(context))

    def time(self):
        return self._clock.now

    def call_later(self, delay, callback, *args, context=None):
        self._clock.now += 1e-9  # as on a real clock, equal delays end in the order in which they began
        return super().call_later(delay, callback, *args, context=context)

    def call_at(self, when, callback, *args, context=None):
        return _Handle(super().call_at(when, callback, *args, context=context))

    def block(self, seconds):
        """Let time pass as it does while a callback keeps the loop to itself."""
        self._clock.now += seconds


def now():
    return asyncio.get_running_loop().time()


async def idle():
    """Let everything happen that needs no time."""
    await asyncio.sleep(1e-6)


async def steps(count):
    for _ in range(count):
        await asyncio.sleep(0)


def virtual(test):
    """Run an async test on a `VirtualLoop`, and fail it on a leaked task or an error that no one handled."""

    async def guarded(*args, **kwargs):
        await test(*args, **kwargs)
        await idle()
        assert asyncio.all_tasks() == {asyncio.current_task()}
        assert asyncio.get_running_loop().unhandled == []

    def run(*args, **kwargs):
        with asyncio.Runner(loop_factory=VirtualLoop) as runner:
            runner.run(guarded(*args, **kwargs))

    # Not `functools.wraps`: pytest would look through it and find a coroutine function.
    run.__name__, run.__signature__ = test.__name__, inspect.signature(test)
    return run
