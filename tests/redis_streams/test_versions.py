"""Workers of format version 1 and of this one share a Redis."""

import asyncio
import json
import os

import pytest

from gcp_pubsub import ConfigurationError, EventEmitterPubSub, RedisServerCache, with_caching
from gcp_pubsub.testing.contract.listeners import Listener
from tests.redis_streams.steps import flood, listen, present, publish, spawn
from tests.redis_streams.test_formats import reject
from tests.support.waiting import until
from tests.unix.conftest import version_1_source  # noqa: F401


@pytest.fixture
async def start_earlier(version_1_source, redis_url, topic):  # noqa: F811
    processes = []

    async def start(lease=1.5):
        env = os.environ | {"PYTHONPATH": str(version_1_source)}
        process = await spawn("earlier.py", redis_url, topic, lease, stdin=asyncio.subprocess.PIPE, env=env)
        processes.append(process)
        assert await process.stdout.readline() == b"False\n"
        return process

    yield start
    for process in processes:
        process.stdin.close()
        await process.communicate()


async def test_an_earlier_worker_leaves_a_stuck_run_alone_and_then_takes_it_over_in_order(
    make_bus, start_earlier, topic, redis
):
    async def work(event):
        if event.run_id == "stuck":
            await asyncio.Event().wait()
        await redis.rpush(f"{topic}:done", f"{event.run_id} {event.data} later")

    async def done(count):
        async def enough():
            return await redis.llen(f"{topic}:done") >= count

        await until(enough)
        return [line.split() for line in await redis.lrange(f"{topic}:done", 0, -1)]

    bus = make_bus(max_bytes=20_000, lease=1.5)
    await bus.subscribe(topic, work, group="g")
    await flood(bus, topic, 500, "stuck")
    await publish(bus, topic, [0], "passing")
    await done(1)
    await start_earlier()
    await publish(bus, topic, range(500, 600), "stuck")
    await publish(bus, topic, range(100), run=str)
    assert "stuck" not in {run for run, _, _ in await done(101)}
    await bus.aclose(0.05)
    assert [int(data) for run, data, _ in await done(701) if run == "stuck"] == list(range(600))


async def test_a_worker_with_a_filter_is_refused_beside_an_earlier_one(make_bus, start_earlier, topic, redis, stream):
    await start_earlier(lease=60)
    await present(redis, stream, 1)
    with pytest.raises(ConfigurationError, match="Theirs is none"):
        await listen(make_bus(), topic, group="g", filter={"region": "eu"})


async def test_each_reads_what_the_other_stores(make_bus, start_earlier, topic, redis_url):
    bus = make_bus()
    async with with_caching(EventEmitterPubSub(), RedisServerCache(redis_url)) as cached:
        for log in (bus, cached):
            await publish(log, topic, range(5), run=lambda number: str(number % 2))
            await log.trim_topic(topic, "0")
    parker = await listen(bus, topic, Listener(reject), group="parker", start_from="latest")
    await bus.publish(topic, {"type": "step", "run_id": "r", "data": 5}, attributes={"k": "v"}, delay=0.01)
    await until(lambda: bus.dead_letters(topic, "parker"))
    earlier = await start_earlier()
    earlier.stdin.close()
    readable = json.loads(await earlier.stdout.readline())
    assert readable == {"history": [[1, 1], [3, 3], [5, 5]], "cache": [[1, 1], [3, 3]], "letters": [5]}
    await until(lambda: "last" in parker.data)
    assert parker.events[-1].index == 6
