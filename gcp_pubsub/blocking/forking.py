"""Hanging up for a fork, without which the child could not use gRPC. `subprocess` does not come this way."""

import asyncio
import os
import threading
import weakref
from contextlib import suppress

from .. import forks
from .portal import Portal, Stopped, hold_if_running


class _Silence:
    """Lasts from before the first of a loop's overlapping forks until after the last."""

    def __init__(self) -> None:
        self._forks: set[object] = set()
        self._turn = asyncio.Lock()

    async def begin(self, fork: object) -> None:
        self._forks.add(fork)
        async with self._turn:
            await forks.hang_up()
            await forks.hang_up()  # for a bus that first dialled meanwhile; otherwise this is free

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
