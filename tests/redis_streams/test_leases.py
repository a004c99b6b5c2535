"""Leases as they are stored, and across processes."""

import asyncio
import os
import signal
import time

from gcp_pubsub import EventEmitterPubSub, RedisServerCache, with_caching
from tests.redis_streams.contender import TTL
from tests.redis_streams.steps import spawn
from tests.support.waiting import until


async def test_a_lease_is_mastra_s_key_on_the_bus_and_on_the_cache(make_bus, redis, redis_url, topic):
    bus, key = make_bus(), f"mastra:topic:lease:{topic}"
    async with with_caching(EventEmitterPubSub(), RedisServerCache(redis_url)) as cached:
        assert await cached.acquire_lease(topic, "ours", 30)
        assert (await redis.get(key), 0 < await redis.pttl(key) <= 30_000) == ("ours", True)
        assert (await bus.acquire_lease(topic, "other", 30)).owner == "ours"
        await cached.release_lease(topic, "ours")
        assert await redis.set(key, "mastra", nx=True, px=30_000)
        assert await bus.get_lease_owner(topic) == await cached.get_lease_owner(topic) == "mastra"
        assert await make_bus(key_prefix="app").get_lease_owner(topic) is None


async def test_of_20_processes_one_holds_a_lease_at_a_time_and_another_follows_a_kill(redis, redis_url, topic):
    async def all_have_held_it():
        return len({mark[1:] for mark in await redis.lrange(topic, 0, -1)}) == 20

    async def taken_over():
        return await redis.llen(topic) > marks_at_kill

    process = await spawn("contender.py", redis_url, topic, 20, stdin=asyncio.subprocess.PIPE)
    try:
        await until(all_have_held_it, 60)
        await redis.set(f"{topic}:keep", 1)
        keeper = await until(lambda: redis.lpop(f"{topic}:keeper"))
        marks_at_kill = await redis.llen(topic)
        os.kill(int(keeper), signal.SIGKILL)
        killed_at = time.monotonic()
        await until(taken_over)
        assert time.monotonic() - killed_at < TTL + 1  # the second is for the polls, and a loaded machine
    finally:
        process.stdin.close()
        await process.communicate()

    marks = await redis.lrange(topic, 0, -1)
    assert marks.pop(marks_at_kill - 1) == f"+{keeper}"
    assert all(f"-{taken[1:]}" == freed for taken, freed in zip(marks[::2], marks[1::2], strict=False))
