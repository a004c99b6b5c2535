"""The conformance suite that every backend runs."""

from collections.abc import AsyncIterator, Callable, Collection
from typing import ClassVar

import pytest
import pytest_asyncio

from gcp_pubsub.base import PubSub

from . import (
    batching,
    callbacks,
    closing,
    dead_letters,
    flushing,
    groups,
    history,
    ordering,
    publishing,
    repeats,
    retries,
    runs,
    streaming,
    subscribing,
)
from .rig import Rig

__all__ = ["PubSubContract"]


class PubSubContract:
    """Subclass this in a test module, write the `make_bus` fixture, and pytest checks that backend.

    class TestMyBus(PubSubContract):
        capabilities = {"groups"}

        @pytest.fixture
        def make_bus(self):
            return MyBus
    """

    capabilities: ClassVar[Collection[str]] = ()
    """What the backend does beyond the four methods. A test that needs more is skipped.

    - `shared`: the buses that `make_bus` gives one test reach each other.
    - `groups`: members of a group compete.
    - `backlog`: a group keeps its events while it has no members, from `init` on.
    - `durable`: a broker holds that backlog, so it outlives every bus and survives batching.
    - `retries`: a nack brings the event back; `retry`, `timeout`, `settle_timeout` and `Reject` work.
    - `concurrency`: callbacks run apart from the publisher and each other; `concurrency` and `ordered` work.
    - `draining`: `aclose` lets running callbacks finish, and cancels them at its timeout.
    - `repeats`: the same id with the same content is handled once, and nothing else is skipped.
    - `shared_order`: a run's order holds across the buses of a group.
    - `stuck_runs`: a run that hangs or fails holds up no other, however many events wait behind it.
    - `lasting_delays`: a retry delay holds when its worker leaves.

    Offsets, batching, dead letters and health are read from the bus.
    """

    patience: ClassVar[float] = 15.0
    """The seconds for which a test waits for any one thing. Only a failing test waits that long."""

    pytestmark = pytest.mark.asyncio(loop_scope="function")

    TestPublishing = publishing.Publishing
    TestSubscribing = subscribing.Subscribing
    TestCallbacks = callbacks.Callbacks
    TestGroups = groups.Groups
    TestRetries = retries.Retries
    TestOrdering = ordering.Ordering
    TestFlushing = flushing.Flushing
    TestClosing = closing.Closing
    TestStreaming = streaming.Streaming
    TestDeadLetters = dead_letters.DeadLetters
    TestBatching = batching.Batching
    TestHistory = history.History
    TestRepeats = repeats.Repeats
    TestRuns = runs.Runs

    @pytest.fixture
    def make_bus(self) -> Callable[[], PubSub]:
        """Override this fixture to return a function that makes a new bus, which reports its errors by logging."""
        pytest.fail(f"{type(self).__name__} needs a `make_bus` fixture that returns a bus factory.", pytrace=False)

    async def remove_topic(self, bus: PubSub, topic: str) -> None:
        """Delete what a test left of a topic, which may never have been created. Its other buses are closed."""
        await bus.clear_topic(topic)

    @pytest_asyncio.fixture(loop_scope="function")
    async def rig(self, make_bus: Callable[[], PubSub], caplog: pytest.LogCaptureFixture) -> AsyncIterator[Rig]:
        rig = Rig(make_bus, self.capabilities, self.patience, caplog)
        yield rig
        await rig.dismantle(self.remove_topic)
