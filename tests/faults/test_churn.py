"""Workers that fail, pause, leave and join at random, while several runs are published."""

import asyncio
import random

import pytest

from gcp_pubsub import Retry, RetryPolicy
from gcp_pubsub.testing.contract.rig import GROUP
from tests.support.backends import BARE, on, step

RUNS, STEPS = "abcdef", 25


class Worker:
    """One bus's member. It records each run's steps as they first succeed, and any two calls of a run that overlap."""

    def __init__(self, rig, bus, dice, handled, running, overlaps):
        self.rig, self.bus, self.dice = rig, bus, dice
        self.handled, self.running, self.overlaps = handled, running, overlaps

    async def __call__(self, event):
        if event.run_id in self.running:
            self.overlaps.append((event.run_id, event.data))
        self.running.append(event.run_id)
        try:
            await asyncio.sleep(self.dice.choice([0, 0, 0.002, 0.01]))
        finally:
            self.running.remove(event.run_id)
        if self.dice.random() < 0.05:
            raise Retry(after=self.dice.choice([0, 0.02]))
        self.handled[event.run_id].setdefault(event.data)

    async def join(self):
        await self.rig.subscribe(self, bus=self.bus, group=GROUP, retry=RetryPolicy(None), concurrency=3)

    async def leave(self):
        await self.rig.soon(self.bus.unsubscribe(self.rig.topic, self), "unsubscribe to return")

    async def pause(self):
        await self.rig.soon(self.bus.pause(), "pause to return")

    async def resume(self):
        await self.rig.soon(self.bus.resume(), "resume to return")

    async def flush(self):
        await self.rig.soon(self.bus.flush(), "flush to return")


@on(*BARE)
@pytest.mark.parametrize("seed", range(2))
async def test_nothing_is_lost_and_no_run_is_reordered(rig, seed):
    dice, handled, running, overlaps = random.Random(seed), {run: {} for run in RUNS}, [], []
    await rig.bus.init(rig.topic, GROUP)
    workers = [Worker(rig, rig.peer(), dice, handled, running, overlaps) for _ in range(2)]
    moves = [Worker.join, Worker.join, Worker.leave, Worker.pause, Worker.resume, Worker.resume, Worker.flush]
    for n in range(STEPS):
        await rig.bus.publish_many(rig.topic, [step(n, run) for run in RUNS])
        await asyncio.sleep(dice.choice([0, 0.002, 0.01]))
        await dice.choice(moves)(dice.choice(workers))
    for worker in workers:
        await worker.resume()
        await worker.join()
    await rig.until(lambda: all(len(steps) == STEPS for steps in handled.values()), "every step", handled)
    assert {run: list(steps) for run, steps in handled.items()} == {run: list(range(STEPS)) for run in RUNS}
    assert overlaps == []
    assert rig.reports("") == []
