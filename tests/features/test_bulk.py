"""`publish_many`, and what health says of publishing."""

import asyncio

import pytest
from grpc import StatusCode

from gcp_pubsub import Event, InvalidEventError, PubSubError, RedisStreamsPubSub
from gcp_pubsub.testing.contract.listeners import Listener
from gcp_pubsub.testing.contract.rig import GROUP
from tests.support.backends import on, step
from tests.support.servers import RedisServer
from tests.support.waiting import until


async def test_publish_many_sends_in_order_and_returns_what_arrives(rig):
    seen = []
    await rig.bus.subscribe(rig.topic, seen.append)
    own = Event.create(step(1200))
    sent = await rig.bus.publish_many(rig.topic, iter([*map(step, range(1200)), own]), attributes={"region": "eu"})
    await rig.until(lambda: len(seen) >= 1201, "every event")
    assert seen == sent
    assert [event.data for event in sent] == list(range(1201))
    assert (sent[-1].id, sent[-1].attributes) == (own.id, {"region": "eu"})
    assert await rig.bus.get_history(rig.topic) == (sent if rig.bus.supports_offsets else [])
    assert await rig.bus.publish_many(rig.topic, []) == []


async def test_publish_many_keeps_its_place_among_single_publishes(rig):
    listener = await rig.subscribe(Listener())
    many = rig.bus.publish_many(rig.topic, [step(2), step(3)])
    await asyncio.gather(rig.bus.publish(rig.topic, step(1)), many, rig.bus.publish(rig.topic, step(4)))
    await rig.expect(listener, [1, 2, 3, 4])


async def test_publish_many_checks_all_before_it_sends_any(rig):
    listener = await rig.subscribe(Listener())
    for unfit in ({"data": 1}, step(object()), step("x" * 10_000_000)):
        with pytest.raises(InvalidEventError):
            await rig.bus.publish_many(rig.topic, [step(1), unfit])
    for no_list in (step(1), Event.create(step(1)), None):
        with pytest.raises(PubSubError):
            await rig.bus.publish_many(rig.topic, no_list)
    await rig.expect(listener, [])


async def test_publish_many_can_stay_local(rig):
    near = await rig.subscribe(Listener())
    await rig.bus.init(rig.topic, GROUP)
    await rig.bus.publish_many(rig.topic, [step(1), step(2)], local_only=True)
    await rig.expect(near, [1, 2])
    await rig.expect_backlog([])


@on("google", "cached-google")
@pytest.mark.parametrize("format", ["event", "json"])
async def test_what_was_not_confirmed_is_in_unsent_ready_to_publish_again(rig, format):
    worker = await rig.subscribe(Listener(), group=GROUP, format=format)
    drafts = [step(n, run="unlucky" if n % 2 else "lucky") for n in range(6)]

    def unlucky(call):
        return call.request.messages[0].ordering_key == "unlucky"

    refusal = rig.service.faults.refuse("Publish", StatusCode.PERMISSION_DENIED, times=None, when=unlucky)
    with refusal, pytest.raises(PubSubError) as raised:
        await rig.bus.publish_many(rig.topic, drafts, format=format, attributes={"region": "eu"})
    assert [event.data for event in raised.value.unsent] == [1, 3, 5]
    assert raised.value.topic == rig.topic
    await rig.bus.publish_many(rig.topic, raised.value.unsent, format=format)
    await rig.calls(6, worker)
    assert [event.data for event in worker.events if event.run_id == "unlucky"] == [1, 3, 5]
    assert {event.attributes["region"] for event in worker.events} == {"eu"}
    assert len(await rig.bus.get_history(rig.topic)) == (6 if rig.cached and format == "event" else 0)


@on("google", "cached-google")
async def test_health_says_what_holds_publishes_up_and_stays_ok(rig):
    await rig.publish(0)
    assert rig.bus.health().publish_error is None
    with rig.service.faults.refuse("Publish", times=None):
        publishing = rig.start(rig.publish(1))
        await rig.until(lambda: rig.bus.health().publish_error, "a publish error")
        assert "injected" in rig.bus.health().publish_error
        assert rig.bus.health().ok
    await publishing
    assert rig.bus.health().publish_error is None


async def test_a_redis_outage_shows_in_health_and_leaves_everything_unsent():
    with RedisServer() as server:
        async with RedisStreamsPubSub(server.url, publish_timeout=2) as bus:
            await bus.publish("jobs", step())
            server.stop()
            publishing = asyncio.create_task(bus.publish_many("jobs", [step(1), step(2)]))
            await until(lambda: bus.health().publish_error)
            with pytest.raises(PubSubError) as raised:
                await publishing
            server.start()
            sent = await bus.publish_many("jobs", raised.value.unsent)
            assert [event.data for event in sent] == [1, 2]
            assert bus.health().publish_error is None
