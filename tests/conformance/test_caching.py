import pytest

from gcp_pubsub import EventEmitterPubSub, InMemoryServerCache, RedisServerCache, with_caching
from gcp_pubsub.testing import PubSubContract
from tests.support.backends import CAPABILITIES


class TestInMemory(PubSubContract):
    capabilities = CAPABILITIES["memory"]

    @pytest.fixture
    def make_bus(self):
        return lambda: with_caching(EventEmitterPubSub(), InMemoryServerCache())


class TestInRedis(PubSubContract):
    capabilities = CAPABILITIES["memory"]

    @pytest.fixture
    def make_bus(self, redis_url):
        return lambda: with_caching(EventEmitterPubSub(), RedisServerCache(redis_url))
