"""`python contender.py URL KEY COUNT` forks COUNT processes that take turns at a lease, until stdin closes.

Each pushes `+pid` to the list KEY when it has the lease, and `-pid` before it lets go. While the key `KEY:keep` exists,
a holder pushes its pid to `KEY:keeper` and keeps the lease.
"""

import asyncio
import os
import signal
import sys

from redis.asyncio import Redis

from gcp_pubsub import RedisStreamsPubSub

TTL = 2.0


async def contend(url, key):
    bus, redis = RedisStreamsPubSub(url), Redis.from_url(url)
    while True:
        async with bus.hold_lease(key, ttl=TTL):
            await redis.rpush(key, f"+{os.getpid()}")
            if await redis.delete(f"{key}:keep"):
                await redis.rpush(f"{key}:keeper", os.getpid())
                await asyncio.Event().wait()
            await asyncio.sleep(0.005)
            await redis.rpush(key, f"-{os.getpid()}")
        await asyncio.sleep(0.1)


def main(url, key, count):
    children = []
    for _ in range(int(count)):
        if not (pid := os.fork()):
            asyncio.run(contend(url, key))
        children.append(pid)
    sys.stdin.read()
    for pid in children:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)


if __name__ == "__main__":
    main(*sys.argv[1:])
