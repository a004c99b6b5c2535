"""The process's background loop, and blocking calls into it."""

import asyncio
import contextvars
import os
import sys
import threading
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import partial
from typing import Any, TypeVar

from ..callback import logger
from ..errors import ClosedError, ConfigurationError
from ..threads import Mailbox, Pool
from . import green

T = TypeVar("T")

LAST_WORDS = 1.0
"""For how many seconds tasks that are left on a stopping loop may clean up."""


class Stopped(ClosedError):
    """The loop has stopped, or stayed behind in the parent process."""

    def __init__(self, message: str = "This bus is closed. Create a new one.") -> None:
        super().__init__(message)


class _Loop(asyncio.SelectorEventLoop):
    """asyncio's own executor, which looks up host names, refuses work once the main thread has ended."""

    def __init__(self) -> None:
        super().__init__(green.new_selector())
        self.helpers = Pool("helper")

    def run_in_executor(self, executor: Any, func: Callable[..., T], *args: Any) -> asyncio.Future[T]:  # type: ignore[override]
        if executor is None:
            return self.helpers.run(partial(func, *args))
        return super().run_in_executor(executor, func, *args)

    def close(self) -> None:
        super().close()
        self.helpers.close()
        self.helpers.join()


class _Call:
    """One blocking call. `over` is held until it has its result or error."""

    __slots__ = ("ended", "error", "over", "result", "task")

    result: Any
    error: BaseException | None
    task: asyncio.Task[None]

    def __init__(self) -> None:
        self.ended = False
        self.over = threading.Lock()
        self.over.acquire()

    async def run(self, work: Callable[[], Awaitable[object]]) -> None:
        try:
            self.result = await work()
        except asyncio.CancelledError:
            self.end(Stopped("The bus was closed during this call."))
        except BaseException as error:  # whatever it is, the caller must not be left waiting
            self.end(error)
        else:
            self.end(None)

    def end(self, error: BaseException | None) -> None:
        if not self.ended:
            self.ended, self.error = True, error
            self.over.release()

    def cancel(self) -> None:
        if hasattr(self, "task"):
            self.task.cancel()


class Portal:
    """A loop on a thread, which runs while anyone holds it. All buses share one, as gRPC works best so."""

    def __init__(self) -> None:
        self.loop = _Loop()
        self.holders: set[object] = set()
        """In a forked child this keeps the parent's buses from being collected, which would close what is not ours."""
        self.stopped = False
        self._waiting: set[_Call] = set()
        self._lock_type = threading.Lock
        self._mailbox = Mailbox(self.loop)
        self._main_thread = threading.main_thread().ident
        self._thread = threading.Thread(target=self._run, name="gcp_pubsub loop", daemon=True)

    def call(self, work: Callable[[], Awaitable[T]]) -> T:
        """Block until the loop has awaited `work()` in a copy of this context. An interrupt cancels it."""
        if threading.Lock is not self._lock_type:
            raise ConfigurationError(
                "Threads were monkey-patched after a SyncBus had started its own. Call patch_all() before first use."
            )
        call = _Call()
        try:
            self._waiting.add(call)
            if self.stopped:  # looked at second, since the loop looks at the calls after setting it
                raise Stopped
            self.post(self._begin, call, work, contextvars.copy_context())
            call.over.acquire()
        except BaseException:
            self.post(call.cancel)
            raise
        finally:
            self._waiting.discard(call)
        if call.error is not None:
            raise call.error
        return call.result  # type: ignore[no-any-return]

    def post(self, function: Callable[..., object], *arguments: object) -> None:
        """Have the loop call a function soon. A signal handler may do this too."""
        if self.stopped:
            return
        if threading.get_ident() != self._main_thread:
            self._mailbox.post(function, *arguments)
        else:
            with suppress(RuntimeError):  # the loop has just closed
                self.loop.call_soon_threadsafe(function, *arguments)

    def release(self, holder: object) -> None:
        """Let go, from any thread. The loop stops with its last holder."""
        global _current
        with _lock:
            if _current is not self:
                return
            self.holders.discard(holder)
            if self.holders:
                return
            _current = None
        self.post(self._stop)

    def join(self) -> None:
        """If nobody holds the loop, wait for its thread to end."""
        if not self.holders and self._thread is not threading.current_thread():
            self._thread.join()

    def _begin(self, call: _Call, work: Callable[[], Awaitable[object]], context: contextvars.Context) -> None:
        call.task = self.loop.create_task(call.run(work), context=context)

    def _stop(self) -> None:
        self.stopped = True
        self.loop.stop()

    def _run(self) -> None:
        try:
            with green.confined(self.loop), closing(self.loop):
                while not self.stopped:
                    try:
                        self.loop.run_forever()
                    except (SystemExit, KeyboardInterrupt):  # which asyncio lets through, even off the main thread
                        logger.exception("Code on the bus's thread tried to exit. Close the bus instead.")
                self.loop.run_until_complete(self._wind_down())
        finally:  # however the loop ends, no caller is left waiting
            self.stopped = True
            for call in list(self._waiting):
                call.end(Stopped())

    async def _wind_down(self) -> None:
        if left := asyncio.all_tasks() - {asyncio.current_task()}:
            for task in left:
                task.cancel()
            await asyncio.wait(left, timeout=LAST_WORDS)


_current: Portal | None = None
_inherited: list[Portal] = []
_lock = threading.RLock()
"""Nothing waits while holding it, since it may date from before gevent's patches."""


def hold(holder: object) -> Portal:
    """Return the process's portal, started if need be. It runs until `release(holder)`."""
    global _current
    with _lock:
        portal, new = _current or Portal(), _current is None
        portal.holders.add(holder)
        _current = portal
    if new:
        try:
            portal._thread.start()
        except RuntimeError:  # no thread can be started
            portal.stopped, _current = True, None
            portal.loop.close()
            raise
    return portal


def hold_if_running(holder: object) -> Portal | None:
    with _lock:
        return hold(holder) if _current is not None else None


@contextmanager
def borrowed() -> Iterator[Portal]:
    portal = hold(holder := object())
    try:
        yield portal
    finally:
        portal.release(holder)
        portal.join()


def keep_tokens_coming() -> None:
    """gRPC starts a thread for each call's token, and Python 3.12 starts none at exit. The loop then stands in.

    Otherwise the last acks, and an exit handler's publishes, would go without a token.
    """
    core: Any = sys.modules.get("grpc._cython.cygrpc")
    if sys.version_info[:2] != (3, 12) or not hasattr(core, "_spawn_callback_in_thread"):
        return

    def spawn(call: Callable[..., object], arguments: Sequence[object]) -> None:
        try:
            core._spawn_callback_in_thread(call, arguments)
        except RuntimeError:
            if (portal := _current) is None:
                raise
            portal.post(call, *arguments)

    core.set_async_callback_func(spawn)


def refuse_on_a_loop() -> None:
    if asyncio._get_running_loop() is not None:
        raise ConfigurationError(
            "A SyncBus would block the event loop that this thread runs. In async code use connect() and await its "
            "calls, or move this call to a thread: `await asyncio.to_thread(bus.publish, ...)`."
        )


def _leave_to_parent() -> None:
    global _current, _lock
    if _current is not None:
        _current.stopped = True
        _inherited.append(_current)
    _current, _lock = None, threading.RLock()


os.register_at_fork(after_in_child=_leave_to_parent)
