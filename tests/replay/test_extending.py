"""The wrapper with a user's own classes: what they override is never passed over."""

from functools import partial
from unittest import mock

import pytest

from gcp_pubsub import (
    Bus,
    CachingPubSub,
    Event,
    EventEmitterPubSub,
    GoogleCloudPubSub,
    InMemoryServerCache,
    Message,
    PubSubError,
    RedisServerCache,
    SyncBus,
    with_caching,
)
from tests.google.support import GROUP, provision
from tests.support.collector import Collector

from .support import FourMethods, publish

EVENT = {"type": "n", "run_id": "r"}


class Opaque:
    """Its data has no JSON form, like a protobuf message."""

    def encode(self, event):
        return Message(str(event.data).encode())

    def decode(self, message):
        return Event("", complex(message.body.decode()), "")


class Audited(EventEmitterPubSub):
    def __init__(self):
        super().__init__()
        self.calls = []

    async def publish(self, topic, event, **options):
        self.calls.append(("publish", options))
        return await super().publish(topic, event, **options)

    async def clear_topic(self, topic):
        self.calls.append("clear_topic")
        await super().clear_topic(topic)


async def test_over_a_subclass_of_a_bus_it_is_a_bus_and_calls_what_that_overrides(cache):
    async with with_caching(Audited(), cache) as bus:
        sent = [await bus.publish("t", EVENT), *await bus.publish_many("t", [EVENT])]
        await bus.clear_topic("t")
        assert bus.inner.calls == [("publish", {}), ("publish", {}), "clear_topic"]
        assert (isinstance(bus, Bus), [event.index for event in sent]) == (True, [0, 1])


@pytest.mark.parametrize("name", ["serve", "dead_letters", "redrive", "discard", "pause"])
async def test_a_method_that_only_the_inner_bus_overrides_is_called(cache, name):
    async def override(self):
        return "overridden"

    async with with_caching(type("Mine", (EventEmitterPubSub,), {name: override})(), cache) as bus:
        assert await getattr(bus, name)() == "overridden"


async def test_a_publish_that_is_patched_after_wrapping_is_called(cache):
    async with with_caching(EventEmitterPubSub(), cache) as bus:
        with mock.patch.object(bus.inner, "publish") as patched:
            await bus.publish("t", EVENT)
            await bus.publish_many("t", [EVENT])
        assert [call.args[1].index for call in patched.await_args_list] == [0, 1]


async def test_many_events_go_through_the_publish_of_a_subclass(cache):
    class Tenant(CachingPubSub):
        async def publish(self, topic, event, *, local_only=False):
            return await super().publish(f"acme.{topic}", event, local_only=local_only)

    async with Tenant(EventEmitterPubSub(), cache) as bus:
        sent = await bus.publish_many("t", [EVENT, EVENT])
        assert (await bus.get_history("acme.t"), await bus.get_history("t")) == (sent, [])


@pytest.mark.parametrize("inner", [EventEmitterPubSub, Audited])
async def test_a_subclass_passes_on_data_that_is_no_json(cache, inner):
    seen = Collector()
    async with type("Mine", (CachingPubSub,), {})(inner(), cache) as bus:
        await bus.subscribe("t", seen, format=Opaque())
        await bus.publish("t", {"data": 1j}, format=Opaque())
        await bus.publish_many("t", [{"data": 2j}], format=Opaque())
        await bus.flush()
    assert [event.data for event in seen.events] == [1j, 2j]


async def test_keywords_that_ask_for_nothing_do_not_reach_a_custom_backend(cache):
    async with with_caching(FourMethods(), cache) as bus:
        await bus.publish("t", EVENT, format="event", attributes=None, delay=None, at=None, local_only=False)
        assert bus.inner.options == [{}]


@pytest.mark.parametrize("kind", ["memory", "redis", "proxy"])
async def test_a_cache_that_changes_entries_in_append_and_read_sees_them_all(request, kind):
    class Proxy:
        def __init__(self, url):
            self.real = RedisServerCache(url)

        def __getattr__(self, name):
            return getattr(self.real, name)

        async def append(self, key, entries, token):
            return await self.real.append(key, entries, token)

        async def read(self, key, offset, limit):
            return await self.real.read(key, offset, limit)

        async def clear(self, key):
            await self.real.clear(key)

        async def aclose(self):
            await self.real.aclose()

    class Reversing({"memory": InMemoryServerCache, "redis": RedisServerCache, "proxy": Proxy}[kind]):
        async def append(self, key, entries, token):
            return await super().append(key, [entry[::-1] for entry in entries], token)

        async def read(self, key, offset, limit):
            page = await super().read(key, offset, limit)
            return page._replace(entries=[entry[::-1] for entry in page.entries])

    cache = Reversing() if kind == "memory" else Reversing(request.getfixturevalue("redis_url"))
    async with with_caching(EventEmitterPubSub(), cache, key_prefix=f"reversing-{kind}:") as bus:
        sent = await publish(bus, 2)
        assert (await bus.publish("t", sent[0]), await bus.get_history("t")) == (sent[0], sent)


async def test_many_events_that_are_not_local_only_are_stored(bus):
    sent = await bus.publish_many("t", [EVENT], local_only=None)
    assert await bus.get_history("t") == sent


def test_a_blocking_worker_over_a_subclass_raises_what_ends_it(service):
    mine = type("Mine", (CachingPubSub,), {})
    make = partial(GoogleCloudPubSub, "p", emulator_host=service.host, create=False, on_error=lambda error: None)
    provision(service)
    with SyncBus(lambda: mine(make(), InMemoryServerCache())) as bus:
        bus.subscribe("jobs", print, group="workers")
        service.delete_subscription(GROUP)
        with pytest.raises(PubSubError):
            bus.serve()
