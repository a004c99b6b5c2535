from functools import partial

import pytest

from gcp_pubsub import GoogleCloudPubSub
from gcp_pubsub.testing import PubSubContract
from tests.support.backends import CAPABILITIES


class TestEmulator(PubSubContract):
    capabilities = CAPABILITIES["google"]

    @pytest.fixture
    def make_bus(self, pubsub_emulator):
        return partial(GoogleCloudPubSub, "conformance", emulator_host=pubsub_emulator.host)
