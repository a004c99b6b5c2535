from functools import partial

import pytest

from gcp_pubsub import RedisStreamsPubSub
from gcp_pubsub.testing import PubSubContract
from tests.support.backends import CAPABILITIES


class TestRedis(PubSubContract):
    capabilities = CAPABILITIES["redis"]

    @pytest.fixture
    def make_bus(self, redis_url):
        return partial(RedisStreamsPubSub, redis_url)
