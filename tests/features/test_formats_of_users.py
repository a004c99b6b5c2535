"""A user's `Format`: the id that `publish` returns is the one that subscribers see."""

import gzip

import pytest

from gcp_pubsub import Event, Message
from tests.support.backends import BARE, on
from tests.support.collector import Collector


class Text:
    def encode(self, event):
        return Message(event.data.encode())

    def decode(self, message):
        return Event("text", message.body.decode(), message.key or message.id, message.id)


class Stamped(Text):
    def decode(self, message):
        return Event.create({"type": "text", "run_id": "", "data": message.body.decode()})


class Zipped:
    """The body has the id, so the broker's is not used."""

    def encode(self, event):
        return Message(gzip.compress(event.to_json()))

    def decode(self, message):
        return Event.from_json(gzip.decompress(message.body))


@on(*BARE)
@pytest.mark.parametrize("format", [Text(), Stamped(), Zipped()], ids=lambda format: type(format).__name__)
async def test_publisher_and_subscriber_agree_on_id_and_run(rig, format):
    seen = Collector()
    await rig.bus.subscribe(rig.topic, seen, format=format)
    sent = [await rig.bus.publish(rig.topic, {"data": "a"}, format=format)]
    sent += await rig.bus.publish_many(rig.topic, [{"data": "b"}, {"data": "c", "run_id": "r"}], format=format)
    await seen.has(3)
    assert {e.data: (e.id, e.run_id) for e in seen.events} == {e.data: (e.id, e.run_id) for e in sent}


@on("google")
async def test_a_format_that_only_writes_can_publish(rig):
    class WriteOnly(Text):
        def decode(self, message):
            raise NotImplementedError

    async with rig.bus.stream(rig.topic, format="bytes") as events:
        sent = await rig.bus.publish(rig.topic, {"data": "a"}, format=WriteOnly())
        assert (await anext(events)).id == sent.id


@on("memory", "google")
@pytest.mark.parametrize(("keys", "attributes"), [({"id": "order-42"}, None), ({}, {"ce-id": "order-42"})])
async def test_a_cloud_event_keeps_the_id_that_its_publisher_gives(rig, keys, attributes):
    async with rig.bus.stream(rig.topic, format="cloudevents") as events:
        sent = await rig.bus.publish(rig.topic, keys, format="cloudevents", attributes=attributes)
        got = await anext(events)
    assert (sent.id, got.id, sent.run_id, got.run_id) == ("order-42",) * 4
