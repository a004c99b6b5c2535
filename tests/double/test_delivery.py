import random

import grpc
import pytest
from google.rpc.error_details_pb2 import ErrorInfo
from grpc import StatusCode
from grpc_status import rpc_status

from . import Service, Stats
from .access import SERVICE_AGENT
from .client import PROJECT, SUB, TOPIC, Client, bodies, refused, until

DEAD_TOPIC = f"{PROJECT}/topics/dead"
DEAD_SUB = f"{PROJECT}/subscriptions/dead"


def test_leases_expire_unless_extended(service, client, subscribe):
    subscribe(ack_deadline_seconds=100)
    client.publish("a", "b")
    a, b = sorted(client.pull(), key=lambda each: each.message.data)
    client.modack(600, a)
    service.advance(50)
    assert client.pull() == []
    service.advance(50)
    [again] = client.pull()
    assert (again.message, again.delivery_attempt) == (b.message, 0)
    assert again.ack_id != b.ack_id
    client.ack(a, again)
    assert service.stats(SUB) == Stats(delivered=3, acked=2, expired=1)


def test_a_lease_expires_in_real_time(client, subscribe):
    subscribe()
    client.publish("a")
    stream = client.stream()
    client.modack(1, *stream.take(1))
    assert bodies(stream.take(1)) == ["a"]


@pytest.mark.parametrize(("late_acks", "expected"), [(False, ["a"]), (True, [])])
def test_a_late_ack(service, client, subscribe, late_acks, expected):
    service.settings.late_acks = late_acks
    subscribe()
    client.publish("a")
    [a] = client.pull()
    service.expire_leases()
    client.ack(a)
    assert bodies(client.pull()) == expected


def test_pull_waits_for_a_message(service, client, subscribe):
    subscribe()
    service.settings.pull_wait = 30
    call = client.start("Pull", subscription=SUB, max_messages=5)
    until(lambda: service.count("Pull"))
    client.publish("a")
    assert bodies(call.result().received_messages) == ["a"]


def test_without_ordering_the_seed_decides():
    texts = [f"{n:02}" for n in range(20)]

    def order(**options):
        with Service(**options) as service, grpc.insecure_channel(service.host) as channel:
            service.create_topic(TOPIC)
            service.create_subscription(SUB, TOPIC)
            Client(channel).publish(*texts, key="ignored")
            return bodies(Client(channel).pull())

    assert order(seed=1) == order(seed=1) != order(seed=2)
    assert sorted(order(seed=1)) == texts == order(shuffle=False)


@pytest.mark.parametrize("how", ["nack", "expiry"])
def test_a_message_returns_with_its_followers_even_acked(service, client, subscribe, how):
    subscribe(enable_message_ordering=True, ack_deadline_seconds=60)
    client.publish("a", "b", "c", "d", key="k")
    client.publish("other", key="other")
    a, b, c, d, other = client.pull()
    client.ack(a, c)
    client.modack(600, d, other)
    if how == "nack":
        client.modack(0, b)
    else:
        service.advance(60)
    assert bodies(client.pull()) == ["b", "c", "d"]


def test_a_retry_policy_backs_off_the_whole_key(service, client, subscribe):
    policy = {"minimum_backoff": {"seconds": 100}, "maximum_backoff": {"seconds": 300}}
    subscribe(enable_message_ordering=True, retry_policy=policy)
    client.publish("a", "b", key="k")
    received = client.pull()
    for backoff in 100, 200, 300:
        client.modack(0, received[0])
        service.advance(backoff - 30)
        assert client.pull() == []
        service.advance(30)
        received = client.pull()
        assert bodies(received) == ["a", "b"]


@pytest.fixture
def dead_lettering(service, client, subscribe):
    service.create_topic(DEAD_TOPIC)
    service.create_subscription(DEAD_SUB, DEAD_TOPIC)
    subscribe(enable_message_ordering=True, dead_letter_policy={"dead_letter_topic": DEAD_TOPIC})
    client.publish("poison", "next", key="k")


def nack_first(client, times):
    attempts = []
    for _ in range(times):
        first, *_ = client.pull()
        attempts.append(first.delivery_attempt)
        client.modack(0, first)
    return attempts


@pytest.mark.usefixtures("dead_lettering")
@pytest.mark.parametrize("by_policy", [False, True])
def test_dead_letters(service, client, by_policy):
    if by_policy:
        service.grant("publisher", SERVICE_AGENT, on=DEAD_TOPIC)
        service.grant("subscriber", SERVICE_AGENT, on=SUB)
    else:
        service.settings.dead_letter_grants = True
    assert nack_first(client, 5) == [1, 2, 3, 4, 5]
    assert bodies(client.pull()) == ["next"]
    [letter] = service.messages(DEAD_SUB)
    attributes = dict(letter.attributes)
    assert attributes.pop("CloudPubSubDeadLetterSourceTopicPublishTime").endswith("+00:00")
    assert (letter.data, attributes) == (
        b"poison",
        {
            "CloudPubSubDeadLetterSourceDeliveryCount": "5",
            "CloudPubSubDeadLetterSourceSubscription": "workers",
            "CloudPubSubDeadLetterSourceSubscriptionProject": "demo",
        },
    )


@pytest.mark.usefixtures("dead_lettering")
def test_without_both_grants_nothing_is_counted_or_forwarded(service, client):
    service.grant("publisher", SERVICE_AGENT, on=DEAD_TOPIC)
    assert nack_first(client, 7) == [0] * 7
    assert service.messages(DEAD_SUB) == []


@pytest.mark.usefixtures("dead_lettering")
def test_a_dead_topic_without_subscription_loses_the_letter(service, client):
    service.settings.dead_letter_grants = True
    service.delete_subscription(DEAD_SUB)
    nack_first(client, 5)
    assert (service.stats().backlog, service.stats().dead_lettered) == (1, 1)


def results(action, *arguments):
    with refused(StatusCode.INVALID_ARGUMENT) as caught:
        action(*arguments)
    info = ErrorInfo()
    assert rpc_status.from_call(caught.value).details[0].Unpack(info)
    return dict(info.metadata)


def test_exactly_once_takes_only_the_newest_ack_id(service, client, subscribe):
    service.settings.late_acks, service.settings.duplicates = True, 1
    subscribe(enable_exactly_once_delivery=True)
    assert service.subscriptions()[SUB].ack_deadline_seconds == 60
    client.publish("a")
    [old] = client.pull()
    service.advance(60)
    [new] = client.pull()
    service.duplicate()
    invalid = {old.ack_id: "PERMANENT_FAILURE_INVALID_ACK_ID"}
    assert results(client.modack, 60, old) == invalid
    assert results(client.ack, old, new) == invalid
    assert service.stats(SUB).backlog == 0
    client.ack(new)


def test_exactly_once_wants_acks_in_order(service, client, subscribe):
    subscribe(enable_exactly_once_delivery=True, enable_message_ordering=True)
    client.publish("a", "b", key="k")
    a, b = client.pull()
    assert results(client.ack, b) == {b.ack_id: "TRANSIENT_FAILURE_UNORDERED_ACK_ID"}
    service.faults.fail_acks(when=lambda message: message.data == b"b")
    assert results(client.ack, a, b) == {b.ack_id: "TRANSIENT_FAILURE_OTHER"}
    service.faults.fail_acks("PERMANENT_FAILURE_OTHER", method="ModifyAckDeadline")
    assert results(client.modack, 60, b) == {b.ack_id: "PERMANENT_FAILURE_OTHER"}
    client.ack(b)
    assert service.stats(SUB) == Stats(delivered=2, acked=2)


@pytest.mark.parametrize("seed", range(4))
def test_any_mix_of_settling_keeps_order_loses_nothing_and_frees_all(service, client, subscribe, seed):
    rng = random.Random(seed)
    service.settings.duplicates = 0.1
    service.settings.late_acks, service.settings.one_batch_per_key = seed % 2, seed // 2
    subscribe(enable_message_ordering=True, ack_deadline_seconds=600)
    for key in "abc":
        client.publish(*map(str, range(20)), key=key)
    highest, held = dict.fromkeys("abc", -1), []
    while service.stats(SUB).backlog:
        for each in client.pull(rng.randint(1, 9)):
            key, number = each.message.ordering_key, int(each.message.data)
            assert number <= highest[key] + 1
            highest[key] = max(highest[key], number)
            held.append(each)
        rng.shuffle(held)
        if held and rng.random() < 0.2:
            client.modack(0, held.pop())
        if rng.random() < 0.1:
            rng.choice([service.duplicate, service.expire_leases])()
        if batch := [held.pop() for _ in range(min(len(held), rng.randint(1, 9)))]:
            client.ack(*batch)
    assert highest == dict.fromkeys("abc", 19)
    assert (service.stats(SUB).acked, service.stats(SUB).outstanding) == (60, 0)
    backlog = service._state.subscriptions[SUB].backlog
    assert [*backlog._lanes, *backlog._ready, *backlog._resting] == []


def test_many_exactly_once_results_need_a_larger_metadata_limit(service, client, subscribe):
    subscribe(enable_exactly_once_delivery=True)
    client.publish(*"x" * 100)
    received = client.pull()
    service.expire_leases()
    with refused(StatusCode.RESOURCE_EXHAUSTED, "metadata"):
        client.ack(*received)
    with grpc.insecure_channel(service.host, [("grpc.max_metadata_size", 4 << 20)]) as channel:
        assert len(results(Client(channel).ack, *received)) == 100


@pytest.mark.parametrize(("charged", "attempts"), [(False, [2, 1]), (True, [2, 2])])
def test_followers_may_be_charged_an_attempt(service, client, subscribe, charged, attempts):
    service.settings.dead_letter_grants, service.settings.charge_followers = True, charged
    subscribe(enable_message_ordering=True, dead_letter_policy={"dead_letter_topic": TOPIC})
    client.publish("a", "b", key="k")
    client.modack(0, client.pull()[0])
    assert [each.delivery_attempt for each in client.pull()] == attempts
