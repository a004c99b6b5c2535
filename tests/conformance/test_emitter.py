import pytest

from gcp_pubsub import EventEmitterPubSub
from gcp_pubsub.testing import PubSubContract
from tests.support.backends import CAPABILITIES


class TestEmitter(PubSubContract):
    capabilities = CAPABILITIES["memory"]

    @pytest.fixture
    def make_bus(self):
        return EventEmitterPubSub
