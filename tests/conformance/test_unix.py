import tempfile

import pytest

from gcp_pubsub import UnixSocketPubSub
from gcp_pubsub.testing import PubSubContract
from tests.support.backends import CAPABILITIES


class TestUnixSocket(PubSubContract):
    capabilities = CAPABILITIES["unix"]

    @pytest.fixture
    def make_bus(self):
        with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # pytest's own can be too long for a socket
            yield lambda: UnixSocketPubSub(f"{folder}/bus.sock")
