"""What the service does late, leaves unanswered, or answers misleadingly."""

import pytest
from google.rpc import error_details_pb2, status_pb2
from grpc import StatusCode

from .client import PROJECT, SUB, TOPIC, bodies, refused, until

NEW = f"{PROJECT}/topics/new"
ONE = [{"data": b"a"}]


def test_a_new_resource_appears_late(service, client):
    service.settings.creation_delay = 30
    client("CreateTopic", name=NEW)
    with refused(StatusCode.ALREADY_EXISTS):
        client("CreateTopic", name=NEW)
    with refused(StatusCode.NOT_FOUND):
        client("Publish", topic=NEW, messages=ONE)
    with refused(StatusCode.NOT_FOUND):
        client("CreateSubscription", name=SUB, topic=NEW)
    service.advance(30)
    client("CreateSubscription", name=SUB, topic=NEW)
    client("Publish", topic=NEW, messages=ONE)
    with refused(StatusCode.NOT_FOUND):
        client.stream().read()
    service.advance(30)
    assert bodies(client.pull()) == ["a"]


def test_a_get_that_missed_prolongs_not_found(service, client):
    service.settings.miss_delay = 60
    with refused(StatusCode.NOT_FOUND):
        client("GetTopic", topic=NEW)
    client("CreateTopic", name=NEW)
    with refused(StatusCode.NOT_FOUND):
        client("Publish", topic=NEW, messages=ONE)
    service.advance(60)
    assert client("GetTopic", topic=NEW).name == NEW


def test_a_grant_takes_minutes_and_earlier_ones_stand(service, client):
    service.settings.role = ()
    service.grant("publisher", "old", on=TOPIC)
    service.settings.grant_delay = 420
    service.grant("publisher", "new", on=TOPIC)
    client.publish("a", token="old")
    with refused(StatusCode.PERMISSION_DENIED):
        client.publish("a", token="new")
    service.advance(420)
    client.publish("a", token="new")


def test_a_deleted_topic_swallows_publishes_for_a_while(service, client, subscribe):
    subscribe()
    service.settings.deletion_delay = 90
    client("DeleteTopic", topic=TOPIC)
    assert len(client.publish("a", "b").message_ids) == 2
    assert (service.vanished, client.pull()) == (2, [])
    service.advance(90)
    with refused(StatusCode.NOT_FOUND):
        client.publish("c")


def test_an_impatient_pull_may_be_empty(service, client, subscribe):
    subscribe()
    client.publish("a")
    service.faults.empty_pulls()
    assert client.pull() == []
    service.faults.empty_pulls(times=1, waiting=True)
    answers = [client("Pull", subscription=SUB, max_messages=1).received_messages for _ in range(2)]
    assert [bodies(answer) for answer in answers] == [[], ["a"]]


def test_one_misfit_fails_its_whole_publish(service, client, subscribe):
    subscribe()
    service.set_schema(TOPIC, lambda body: body != b"bad")
    with refused(StatusCode.INVALID_ARGUMENT, "schema"):
        client.publish("a", "bad")
    client.publish("b")
    assert bodies(client.pull()) == ["b"]


@pytest.mark.parametrize(("after", "stored"), [(False, 0), (True, 1)])
def test_an_ignored_call_ends_when_its_client_gives_up(service, client, subscribe, after, stored):
    subscribe()
    fault = service.faults.ignore("Publish", after=after)
    call = client.start("Publish", topic=TOPIC, messages=ONE, timeout=20)
    until(lambda: fault.hits)
    assert not call.done()
    call.cancel()
    [logged] = service.calls("Publish")
    until(lambda: logged.code)
    assert 10 < logged.timeout < 21
    assert service.stats(SUB).backlog == stored


def test_a_refusal_can_carry_a_text_and_a_reason(service, client):
    service.faults.refuse("Publish", StatusCode.PERMISSION_DENIED, message="Enable it.", reason="SERVICE_DISABLED")
    with refused(StatusCode.PERMISSION_DENIED, "Enable it.") as caught:
        client.publish("a")
    status = status_pb2.Status.FromString(dict(caught.value.trailing_metadata())["grpc-status-details-bin"])
    assert error_details_pb2.ErrorInfo.FromString(status.details[0].value).reason == "SERVICE_DISABLED"
