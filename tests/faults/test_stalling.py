"""Ways in which a worker could stop, or block its loop, with nothing said."""

import asyncio
import signal
import subprocess
import sys
import time

import pytest
import redis.asyncio

from gcp_pubsub import ConfigurationError, RedisStreamsPubSub
from gcp_pubsub.testing.contract.listeners import Flaky, Listener
from gcp_pubsub.testing.contract.rig import GROUP, QUICKLY
from tests.support.backends import on, step

FORKS_WHILE_SERVING = """
import asyncio, multiprocessing, os, signal, sys, time
from gcp_pubsub import connect

def child(ready):
    sys.stderr = None  # a KeyboardInterrupt is the expected end
    ready.set()
    time.sleep(5)

async def main():
    bus = connect("memory://")
    serving = asyncio.create_task(bus.serve())
    while signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
        await asyncio.sleep(0.01)
    forking = multiprocessing.get_context("fork")
    process = forking.Process(target=child, args=[ready := forking.Event()])
    process.start()
    ready.wait()
    os.kill(process.pid, int(sys.argv[1]))
    process.join()
    await asyncio.wait([serving], timeout=0.1)
    print("child", process.exitcode, "parent", bus.health().ok)
    signal.raise_signal(signal.SIGTERM)
    await serving

asyncio.run(main())
"""


@pytest.mark.parametrize(("stop", "exit_code"), [(signal.SIGTERM, -signal.SIGTERM), (signal.SIGINT, 1)])
def test_a_child_forked_while_serving_has_its_own_signals(stop, exit_code):
    output = subprocess.check_output([sys.executable, "-c", FORKS_WHILE_SERVING, str(stop.value)], timeout=60)
    assert output.decode() == f"child {exit_code:d} parent True\n"


@pytest.mark.skipif(sys.version_info < (3, 12), reason="needs Python 3.12: `python3 dev.py matrix newest` runs it")
async def test_a_loop_with_eager_tasks_works(rig):
    asyncio.get_running_loop().set_task_factory(asyncio.eager_task_factory)
    listeners = [await rig.subscribe(Flaky(), group=group, retry=QUICKLY) for group in (GROUP, None)]
    await rig.publish(1, 2)
    for listener in listeners:
        await rig.expect(listener, [1, 1, 2])
    await rig.soon(rig.bus.flush(), "flush to return")


@on("redis")
async def test_acks_go_on_after_a_client_leaks_a_cancellation(rig, redis_url):
    class Leaky(redis.asyncio.Redis):
        leaks_on = None

        async def execute_command(self, *arguments, **options):
            if self.leaks_on and any(self.leaks_on in repr(argument) for argument in arguments):
                self.leaks_on = None
                raise asyncio.CancelledError
            return await super().execute_command(*arguments, **options)

    async with Leaky.from_url(redis_url) as client, RedisStreamsPubSub(client) as bus:
        key = f"mastra:topic:{rig.topic}"

        async def sabotage_the_first_ack(event):
            if event.data == 1:
                [(entry_id, _)] = await client.xrange(key, count=1)
                client.leaks_on = entry_id.decode()

        async def the_second_is_acked():
            [(entry_id, _)] = await client.xrevrange(key, count=1)
            while await client.xpending_range(key, GROUP, entry_id, entry_id, 1):
                await asyncio.sleep(0.01)

        worker = await rig.subscribe(Listener(sabotage_the_first_ack), bus=bus, group=GROUP)
        await rig.publish(1)
        await rig.until(lambda: worker.finished and client.leaks_on is None, "the first ack")
        await rig.publish(2)
        await rig.calls(2, worker)
        await rig.soon(the_second_is_acked(), "the next ack")
        await rig.reported(rig.topic)


@on("memory", "unix", "cached-memory")
async def test_clearing_a_long_run_costs_no_more_than_publishing_it(rig):
    worker = await rig.subscribe(rig.stuck(), group=GROUP)
    began = time.process_time()
    await asyncio.gather(*(rig.bus.publish(rig.topic, step(n)) for n in range(15_000)))
    await rig.calls(1, worker)
    published = time.process_time()
    await rig.bus.clear_topic(rig.topic)
    assert time.process_time() - published < published - began
    worker.go.set()
    await rig.expect(worker, [0])


async def test_closing_from_another_thread_is_refused_and_changes_nothing(rig):
    worker = await rig.subscribe(Listener(), group=GROUP)
    with pytest.raises(ConfigurationError):
        await asyncio.to_thread(asyncio.run, rig.bus.aclose())
    assert rig.bus.health().ok
    await rig.publish(1)
    await rig.expect(worker, [1])
