"""The contract on Google Cloud, with default credentials. Nothing here is collected without the setting.

GCP_PUBSUB_TEST_PROJECT=my-project pytest --noconftest tests/conformance/test_real_project.py
"""

import os
from functools import partial

import pytest

from gcp_pubsub import GoogleCloudPubSub
from gcp_pubsub.testing import PubSubContract
from tests.support.backends import CAPABILITIES

PROJECT = os.environ.get("GCP_PUBSUB_TEST_PROJECT", "").strip()
__test__ = bool(PROJECT)


@pytest.mark.timeout(900)
class TestRealProject(PubSubContract):
    capabilities = CAPABILITIES["google"]
    patience = 180.0  # creating a subscription can take a minute, and reusing a deleted name longer

    @pytest.fixture
    def make_bus(self, request):
        if request.config.pluginmanager.has_plugin(str(request.config.rootpath / "tests/conftest.py")):
            pytest.skip("tests/conftest.py hides your credentials. Run this file alone, with --noconftest.")
        return partial(GoogleCloudPubSub, PROJECT)

    async def remove_topic(self, bus, topic):
        await bus.destroy(topic)
