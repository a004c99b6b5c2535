import asyncio

import pytest

from gcp_pubsub import ConfigurationError, LeaseLostError, LeaseProvider
from tests.support.backends import on
from tests.support.waiting import until

with_leases = on("memory", "redis", "cached-memory", "cached-unix", "cached-google")


@with_leases
async def test_a_lease_has_one_owner_who_alone_can_renew_transfer_and_release_it(rig):
    bus, rival, key = rig.bus, rig.peer(), rig.topic
    assert isinstance(bus, LeaseProvider)
    assert await bus.get_lease_owner(key) is None
    assert not await bus.renew_lease(key, "a", 30)
    won, again = await bus.acquire_lease(key, "a", 30), await bus.acquire_lease(key, "a", 30)
    lost = await rival.acquire_lease(key, "b", 30)
    assert [(bool(r), r.acquired, r.owner) for r in (won, again, lost)] == [
        *2 * [(True, True, "a")],
        (False, False, "a"),
    ]

    await rival.release_lease(key, "b")
    assert await rival.renew_lease(key, "b", 30) is False
    assert await rival.transfer_lease(key, "b", "c", 30) is False
    assert await bus.renew_lease(key, "a", 30) is True
    assert await bus.transfer_lease(key, "a", "b", 30) is True
    assert await bus.get_lease_owner(key) == "b"
    await rival.release_lease(key, "b")
    assert await bus.get_lease_owner(key) is None


@with_leases
async def test_a_lease_ends_at_its_ttl(rig):
    assert await rig.bus.acquire_lease(rig.topic, "a", 0.05)
    await until(lambda: rig.bus.acquire_lease(rig.topic, "b", 30))
    assert not await rig.bus.renew_lease(rig.topic, "a", 30)
    for ttl in (0, -1, float("inf"), None):
        with pytest.raises(ConfigurationError, match="ttl"):
            await rig.bus.acquire_lease(rig.topic, "b", ttl)


@on("memory", "redis", "cached-google")
async def test_hold_lease_takes_turns_and_renews_past_the_ttl(rig):
    edges = []

    async def hold(bus, seconds):
        async with bus.hold_lease(rig.topic, ttl=1.5):
            edges.append("in")
            await asyncio.sleep(seconds)
            edges.append("out")

    first = rig.start(hold(rig.bus, 1.7))
    await rig.until(lambda: edges, "the first holder")
    await rig.soon(asyncio.gather(first, hold(rig.peer(), 0)), "both turns")
    assert edges == ["in", "out", "in", "out"]
    assert await rig.bus.get_lease_owner(rig.topic) is None


@with_leases
async def test_a_lost_lease_cancels_its_block(rig):
    async def be_robbed():
        async with rig.bus.hold_lease(rig.topic, ttl=1.5):
            await rig.bus.transfer_lease(rig.topic, await rig.bus.get_lease_owner(rig.topic), "thief", 30)
            await asyncio.Event().wait()

    with pytest.raises(LeaseLostError):
        await rig.soon(be_robbed(), "the loss")
    assert await rig.bus.get_lease_owner(rig.topic) == "thief"


@on("unix", "google")
async def test_without_a_provider_every_call_raises_with_the_remedy(rig):
    async def hold():
        async with rig.bus.hold_lease("key"):
            pass

    for call in (
        rig.bus.acquire_lease("key", "a", 1),
        rig.bus.get_lease_owner("key"),
        rig.bus.release_lease("key", "a"),
        rig.bus.renew_lease("key", "a", 1),
        rig.bus.transfer_lease("key", "a", "b", 1),
        hold(),
    ):
        with pytest.raises(ConfigurationError, match="with_caching"):
            await call
