"""`python victim.py URL TOPIC MAX_ATTEMPTS` is a worker that an event kills, and that starts again until stdin closes.

It prints each event that it finishes, and `died`.
"""

import asyncio
import os
import sys

from gcp_pubsub import RedisStreamsPubSub, RetryPolicy


async def main(url, topic, max_attempts):
    async def work(event):
        if event.data == "poison":
            os._exit(9)
        await asyncio.sleep(0.02)  # so that the poison finds these running beside it
        print(event.data, flush=True)

    bus = RedisStreamsPubSub(url, lease=0.3)
    await bus.subscribe(topic, work, group="g", retry=RetryPolicy(max_attempts=int(max_attempts)))
    await asyncio.to_thread(sys.stdin.read)
    await bus.aclose()


if __name__ == "__main__":
    while os.fork():
        if not os.wait()[1]:
            sys.exit()
        print("died", flush=True)
    asyncio.run(main(*sys.argv[1:]))
