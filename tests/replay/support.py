import asyncio
from collections import defaultdict

from msgspec.structs import replace

from gcp_pubsub import Event, InMemoryServerCache, PubSub, adapt_callback


async def publish(bus, count, topic="t", **options):
    return [await bus.publish(topic, {"type": "n", "run_id": "r", "data": n}, **options) for n in range(count)]


class FourMethods(PubSub):
    """A custom backend that calls back inside `publish`, after changing each event by `alter`."""

    def __init__(self, **alter):
        self.alter = alter
        self.callbacks = defaultdict(list)
        self.options = []

    async def publish(self, topic, event, **options):
        self.options.append(options)
        event = replace(Event.create(event), **self.alter)
        for callback in list(self.callbacks[topic]):
            await callback(event)
        return event

    async def subscribe(self, topic, callback, **options):
        self.options.append(options)
        self.callbacks[topic].append(adapt_callback(callback))

    async def unsubscribe(self, topic, callback):
        self.callbacks[topic] = [other for other in self.callbacks[topic] if other != adapt_callback(callback)]

    async def flush(self):
        pass


class SlowCache(InMemoryServerCache):
    """Counts its calls, holds back their answers while `open` is clear, and raises `failures` in their place."""

    def __init__(self, **options):
        super().__init__(**options)
        self.open = asyncio.Event()
        self.open.set()
        self.failures = []
        self.reads = []
        self.tokens = {}
        self.closed = False

    async def append(self, key, entries, token):
        if token not in self.tokens:
            self.tokens[token] = await super().append(key, entries, token)
        return await self._answer(self.tokens[token])

    async def read(self, key, offset, limit):
        self.reads.append((offset, limit))
        return await self._answer(await super().read(key, offset, limit))

    async def aclose(self):
        self.closed = True

    async def _answer(self, result):
        await asyncio.sleep(0)
        await self.open.wait()
        if self.failures:
            raise self.failures.pop(0)
        return result


class FourMethodCache:
    """A custom cache with none of the optional methods."""

    def __init__(self):
        logs = InMemoryServerCache()
        self.append, self.read, self.clear, self.aclose = logs.append, logs.read, logs.clear, logs.aclose
