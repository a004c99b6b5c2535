"""Hanging up for a fork, without which the child could not use gRPC. `subprocess` does not come this way."""

import asyncio
import os
import threading
import time
import weakref
from contextlib import suppress
from pathlib import Path

from .. import forks
from .portal import Portal, Stopped, borrowed, hold_if_running

CORE_THREADS = ("grpc_", "event_engine", "lifeguard", "default-executo", "resolver-execut")
"""How Linux names the threads of gRPC's core, which go on for a moment after its last channel is freed."""

CORE_PATIENCE = 0.5
"""For how many seconds they are waited for. They stay while other code has a gRPC client open."""


async def _hang_up() -> None:
    if not forks._in_use:
        return
    await forks.hang_up()
    await forks.hang_up()  # for a bus that first dialled meanwhile; otherwise this is free
    deadline = time.monotonic() + CORE_PATIENCE
    while not forks._in_use and _core_runs() and time.monotonic() < deadline:  # a child would inherit their locks
        await asyncio.sleep(0.002)


def _core_runs() -> bool:
    for name in Path("/proc/self/task").glob("*/comm"):
        with suppress(OSError):  # the thread has just ended
            if name.read_text(errors="replace").startswith(CORE_THREADS):
                return True
    return False


class _Silence:
    """Lasts from before the first of a loop's overlapping forks until after the last."""

    def __init__(self) -> None:
        self._forks: set[object] = set()
        self._turn = asyncio.Lock()

    async def begin(self, fork: object) -> None:
        self._forks.add(fork)
        async with self._turn:
            await _hang_up()

    def end(self, fork: object) -> None:
        self._forks.discard(fork)
        if not self._forks:
            forks.dial_again()


_silences: weakref.WeakKeyDictionary[Portal, _Silence] = weakref.WeakKeyDictionary()
_under_way: dict[int, Portal] = {}
"""By the thread that is forking."""


def _before() -> None:
    thread = threading.get_ident()
    if (portal := hold_if_running(thread)) is None:
        if forks._in_use and asyncio._get_running_loop() is None:  # a closed bus may have left gRPC running
            with borrowed() as portal:
                portal.call(_hang_up)
        return
    _under_way[thread] = portal
    silence = _silences.setdefault(portal, _Silence())
    if asyncio._get_running_loop() is not portal.loop:  # which could not hang up while it waits here
        with suppress(Stopped):
            portal.call(lambda: silence.begin(thread))


def _after_in_parent() -> None:
    thread = threading.get_ident()
    if (portal := _under_way.pop(thread, None)) is not None:
        portal.post(_silences[portal].end, thread)
        portal.release(thread)


os.register_at_fork(before=_before, after_in_parent=_after_in_parent, after_in_child=_under_way.clear)
