"""Steps that the Redis tests share."""

import asyncio
import sys
from pathlib import Path

from gcp_pubsub import GapError, RetryPolicy
from gcp_pubsub.testing.contract.listeners import Listener, Stuck
from tests.support.waiting import until

QUICKLY = RetryPolicy(max_attempts=20, min_delay=0.01, max_delay=0.01)


async def publish(bus, topic, data, run="run"):
    """Publish an event for each of `data`, in order. `run` may be a function of the item."""
    drafts = [{"type": "step", "run_id": run(item) if callable(run) else run, "data": item} for item in data]
    return await asyncio.gather(*(bus.publish(topic, draft) for draft in drafts))


async def listen(bus, topic, callback=None, **options):
    callback = callback or Listener()
    await bus.subscribe(topic, callback, **options)
    return callback


def stuck():
    return Stuck(asyncio.Event())


async def calls(count, *listeners):
    await until(lambda: sum(len(listener.events) for listener in listeners) >= count)


async def settled(redis, stream, group="g"):
    async def nothing_pending():
        return (await redis.xpending(stream, group))["pending"] == 0

    await until(nothing_pending)


async def present(redis, stream, count):
    """Wait until group g has that many workers."""

    async def all_there():
        return await redis.zcard(f"{{{stream}}}:workers:g") == count

    await until(all_there)


def gaps(errors):
    return [str(error) for error in errors if isinstance(error, GapError)]


async def flood(bus, topic, count, run="run", data=None):
    """Publish `count` events of one run, numbered from 0 unless `data` is given."""
    for first in range(0, count, 5000):
        await publish(bus, topic, [data or number for number in range(first, min(first + 5000, count))], run)


async def spawn(script, *arguments, **options):
    """Start one of this folder's programs."""
    path = Path(__file__).with_name(script)
    return await asyncio.create_subprocess_exec(
        sys.executable, path, *map(str, arguments), stdout=asyncio.subprocess.PIPE, **options
    )
