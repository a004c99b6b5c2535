"""Waiting on conditions instead of sleeping."""

import asyncio
import inspect
import re
import signal
import time
from pathlib import Path

POLL_INTERVAL = 0.01


async def until(condition, timeout=20):
    """Return the first true result of `condition()`, which may be async. Fail the test after `timeout` seconds."""
    __tracebackhide__ = True
    deadline = time.monotonic() + timeout
    while True:
        result = condition()
        if inspect.isawaitable(result):
            result = await result
        if result:
            return result
        assert time.monotonic() < deadline, f"the condition was still {result!r} after {timeout} s"
        await asyncio.sleep(POLL_INTERVAL)


def block_until(condition, timeout=20):
    """`until` for synchronous code."""
    __tracebackhide__ = True
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"the condition was still {result!r} after {timeout} s"
        time.sleep(POLL_INTERVAL)
    return result


def catches_sigterm(process):
    """Whether a process has installed its handler, which may be after its first callback. Only Linux can tell."""
    status = Path(f"/proc/{process.pid}/status")
    if not status.exists():
        return True
    [caught] = re.findall(r"SigCgt:\s*(\w+)", status.read_text())
    return bool(int(caught, 16) >> (signal.SIGTERM - 1) & 1)
