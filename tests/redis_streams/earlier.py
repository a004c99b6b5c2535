"""`python earlier.py URL TOPIC LEASE` is a worker for any version of the library. It runs until stdin closes.

It pushes each event that it handles to the list `TOPIC:done`, and at the end prints what it can read.
"""

import asyncio
import json
import sys

from redis.asyncio import Redis

import gcp_pubsub


async def main(url, topic, lease):
    async def work(event):
        await redis.rpush(f"{topic}:done", f"{event.run_id} {event.data} earlier")

    cache = gcp_pubsub.RedisServerCache(url)
    async with (
        Redis.from_url(url) as redis,
        gcp_pubsub.RedisStreamsPubSub(url, lease=float(lease), max_length=None) as bus,
        gcp_pubsub.with_caching(gcp_pubsub.EventEmitterPubSub(), cache) as cached,
    ):
        await bus.subscribe(topic, work, group="g")
        print(hasattr(bus, "seek"), flush=True)
        await asyncio.to_thread(sys.stdin.read)
        readable = {
            "history": [(event.index, event.data) for event in await bus.get_history(topic)],
            "cache": [(event.index, event.data) for event in await cached.get_history(topic)],
            "letters": [letter.event.data for letter in await bus.dead_letters(topic, "parker")],
        }
        await bus.publish(topic, {"type": "step", "run_id": "earlier", "data": "last"})
        print(json.dumps(readable))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
