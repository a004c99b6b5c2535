"""Leases in memory, and holding one, on a virtual clock."""

import asyncio
from contextlib import suppress

import pytest

from gcp_pubsub import ConfigurationError, LeaseLostError, UnavailableError
from gcp_pubsub.leases import InMemoryLeases, LeaseResult, hold_lease
from tests.engine.clock import now, steps, virtual


class Flaky(InMemoryLeases):
    def __init__(self, *faults):
        super().__init__()
        self.faults = list(faults)

    async def renew_lease(self, key, owner, ttl):
        if self.faults and self.faults.pop() == "hang":
            await asyncio.Event().wait()
        if self.faults:
            raise UnavailableError("down")
        return await super().renew_lease(key, owner, ttl)


@virtual
async def test_one_owner_holds_a_lease_until_its_time_is_up():
    leases = InMemoryLeases()
    assert (
        await leases.acquire_lease("k", "a", 10) == await leases.acquire_lease("k", "a", 10) == LeaseResult(True, "a")
    )
    refused = await leases.acquire_lease("k", "b", 10)
    await leases.release_lease("k", "b")
    assert (bool(refused), refused.owner, await leases.renew_lease("k", "b", 10)) == (False, "a", False)
    assert await leases.transfer_lease("k", "a", "b", 20)
    await asyncio.sleep(19)
    assert (await leases.get_lease_owner("k"), await leases.transfer_lease("k", "a", "c", 1)) == ("b", False)
    await asyncio.sleep(2)
    assert (await leases.get_lease_owner("k"), await leases.renew_lease("k", "b", 1)) == (None, False)


@virtual
async def test_expired_leases_do_not_pile_up():
    leases = InMemoryLeases()
    for number in range(1000):
        await leases.acquire_lease(str(number), "a", 1)
        await asyncio.sleep(1)
    assert len(leases._held) < 100


@virtual
async def test_holders_take_turns_however_long_they_work():
    leases, turns = Flaky("fail", "fail", "fail"), []

    async def work():
        async with hold_lease(leases, "k", 3) as owner:
            turns.append("in")
            await asyncio.sleep(20)
            assert await leases.get_lease_owner("k") == owner
            turns.append("out")

    started = now()
    await asyncio.gather(work(), work(), work())
    assert (turns, await leases.get_lease_owner("k")) == (["in", "out"] * 3, None)
    assert now() - started < 61


@pytest.mark.parametrize("loss", ["taken", "fail", "hang", "blocked", "swallowed"])
@virtual
async def test_a_lost_lease_ends_the_block(loss):
    leases = Flaky(*[loss] * 99 if loss in ("fail", "hang") else ())

    async def work():
        async with hold_lease(leases, "k", 3) as owner:
            if loss == "blocked":
                return asyncio.get_running_loop().block(4)
            if loss in ("taken", "swallowed"):
                await leases.transfer_lease("k", owner, "thief", 60)
            with suppress(*[asyncio.CancelledError] * (loss == "swallowed")):
                return await asyncio.sleep(60)

    started = now()
    with pytest.raises(LeaseLostError, match="'k'"):
        await work()
    assert now() - started < 3 or loss == "blocked"
    assert await leases.get_lease_owner("k") == ("thief" if loss in ("taken", "swallowed") else None)
    assert not asyncio.current_task().cancelling()


@virtual
async def test_the_blocks_own_timeout_is_no_loss():
    leases = InMemoryLeases()
    with pytest.raises(TimeoutError):
        async with hold_lease(leases, "k"), asyncio.timeout(100):
            await asyncio.sleep(200)
    assert await leases.get_lease_owner("k") is None


@pytest.mark.parametrize("after", range(1, 6))
@virtual
async def test_a_cancelled_holder_frees_the_lease(after):
    class Slow(InMemoryLeases):
        async def acquire_lease(self, key, owner, ttl):
            result = await super().acquire_lease(key, owner, ttl)
            await steps(2)
            return result

    async def work():
        async with hold_lease(leases, "k"):
            await asyncio.sleep(60)

    leases, task = Slow(), asyncio.create_task(work())
    await steps(after)
    task.cancel()
    await asyncio.wait([task])
    assert (task.cancelled(), await leases.get_lease_owner("k")) == (True, None)


@pytest.mark.parametrize("arguments", [(1, "a", 1), ("k", None, 1), ("k", "a", 0), ("k", "a", "30")])
async def test_bad_arguments_are_refused(arguments):
    with pytest.raises(ConfigurationError):
        await InMemoryLeases().acquire_lease(*arguments)
