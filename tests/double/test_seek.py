import pytest

from . import DAY
from .client import SUB, TOPIC, bodies


def seek(client, seconds):
    client("Seek", subscription=SUB, time={"seconds": int(seconds)})


def retain(client):
    topic = {"name": TOPIC, "message_retention_duration": {"seconds": DAY}}
    client("UpdateTopic", topic=topic, update_mask={"paths": ["message_retention_duration"]})


@pytest.mark.parametrize(("keeper", "expected"), [(None, ["c"]), ("topic", ["b", "c"]), ("subscription", ["b", "c"])])
def test_acked_messages_return_only_if_they_were_kept(service, client, subscribe, keeper, expected):
    if keeper == "topic":
        retain(client)
    subscribe(enable_message_ordering=True, retain_acked_messages=keeper == "subscription")
    service.settings.role = "publisher", "subscriber"
    client.publish("a", key="k")
    service.advance(100)
    client.publish("b", "c", key="k")
    client.ack(*client.pull()[:2])
    seek(client, service.now() - 50)
    assert bodies(client.pull()) == expected


def test_a_topic_keeps_what_came_before_the_subscription_until_its_retention_ends(service, client, subscribe):
    retain(client)
    service.publish(TOPIC, b"a", attributes={"kind": "x"})
    service.publish(TOPIC, b"filtered")
    subscribe(filter='attributes.kind = "x"')
    assert client("GetSubscription", subscription=SUB).topic_message_retention_duration.seconds == DAY
    seek(client, 0)
    received = client.pull()
    assert bodies(received) == ["a"]
    client.ack(*received)
    service.advance(DAY + 2)
    seek(client, 0)
    assert client.pull() == []


def test_a_seek_voids_ack_ids_and_restarts_attempts(service, client, subscribe):
    service.settings.dead_letter_grants = True
    subscribe(dead_letter_policy={"dead_letter_topic": TOPIC})
    client.publish("a")
    client.modack(0, *client.pull())
    [before] = client.pull()
    seek(client, 0)
    [after] = client.pull()
    client.ack(before)
    assert (before.delivery_attempt, after.delivery_attempt, service.stats(SUB).backlog) == (2, 1, 1)


def test_a_seek_ahead_drops_the_backlog_in_its_own_time(service, client, subscribe):
    subscribe()
    service.settings.seek_delay = 60
    client.publish("a", "b")
    seek(client, service.now() + 1)
    assert service.stats(SUB).backlog == 2
    service.advance(60)
    assert service.stats(SUB).backlog == 0
