"""Bare redis-py on asyncio: pipelined XADD, and XREADGROUP with one XACK a batch."""

import asyncio
from collections.abc import Awaitable
from typing import Any

from redis.asyncio import Redis
from redis.utils import HIREDIS_AVAILABLE

from benchmarks.speed.clients.base import Client
from benchmarks.speed.events import decode
from benchmarks.speed.works import GROUP, Job, stream_key


class Contender(Client):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        if job.work.hiredis != HIREDIS_AVAILABLE:
            raise RuntimeError("redis-py has the wrong parser for this work. Keep hiredis out of the environment.")
        self._redis: Any = Redis.from_url(job.host, protocol=2)
        self._key = stream_key(job.topics[0])

    def publish(self, number: int) -> Awaitable[Any]:
        return self.publish_all(range(number, number + 1))

    async def publish_all(self, numbers: range) -> None:
        for start in range(0, len(numbers), self.work.in_flight):
            pipeline = self._redis.pipeline(transaction=False)
            for number in numbers[start : start + self.work.in_flight]:
                pipeline.xadd(self._key, {"event": self.events.encoded(number)})
            await pipeline.execute()

    async def subscribe(self, topic: str) -> None:
        self._reader = asyncio.create_task(self._read(stream_key(topic)))

    async def _read(self, key: str) -> None:
        while True:
            for _, entries in await self._redis.xreadgroup(GROUP, "bare", {key: ">"}, self.work.in_flight, block=1000):
                for _, fields in entries:
                    self.tally.note(decode(fields[b"event"]).data["number"])
                await self._redis.xack(key, GROUP, *(entry_id for entry_id, _ in entries))
