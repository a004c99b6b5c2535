"""Forking a process that uses gRPC. The child can use it only if the parent had freed every channel and call."""

import asyncio
import gc
import os
import threading
import weakref
from typing import Protocol

from .errors import ConfigurationError

_COLLECTIONS = 5
"""How often the garbage is collected for gRPC to stop. It never does while other code has a channel open."""


class Caller(Protocol):
    """Whatever opens channels."""

    async def hang_up(self) -> None:
        """Close and forget every channel, and open none until `dial_again`."""

    def dial_again(self) -> None: ...


_callers: "weakref.WeakKeyDictionary[Caller, asyncio.AbstractEventLoop]" = weakref.WeakKeyDictionary()
unlisted_pollers: set[object] = set()
"""The threads of gRPC's that run where `threading` does not list them, as under gevent."""
_in_use = False
_spoiled = False


def enlist(caller: Caller) -> None:
    """Call this before opening a channel. It raises in a child where gRPC would hang."""
    global _in_use
    if _spoiled:
        raise ConfigurationError(
            "This process was forked after its parent used gRPC, which would hang here. Fork before first using a bus, "
            "start processes with the 'spawn' method, or use connect_sync, which hangs up for a fork."
        )
    _callers[caller] = asyncio.get_running_loop()
    _in_use = True


async def hang_up() -> None:
    """Free the channels of the running loop's buses, so that the process may fork. Their calls wait meanwhile."""
    global _in_use
    if not _in_use:
        return
    await asyncio.gather(*(caller.hang_up() for caller in _of_this_loop()), return_exceptions=True)
    for attempt in range(_COLLECTIONS):
        await asyncio.sleep(0.005 * attempt)  # cancelled tasks hold their calls until they have run
        if _grpc_runs():
            gc.collect()
        if not _grpc_runs():
            _in_use = False
            return


def dial_again() -> None:
    """After the fork, on the parent's loop: let the calls and streams go on."""
    for caller in _of_this_loop():
        caller.dial_again()


def _of_this_loop() -> list[Caller]:
    return [caller for caller, loop in list(_callers.items()) if loop is asyncio.get_running_loop()]


def _grpc_runs() -> bool:
    """Its asyncio side keeps this thread for as long as any channel or call exists."""
    return bool(unlisted_pollers) or any("_poll_wrapper" in thread.name for thread in threading.enumerate())


def _inherit() -> None:
    global _spoiled
    _spoiled = _spoiled or _in_use
    _callers.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_inherit)
