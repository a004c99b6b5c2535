"""One subscription's policies: ack ids, exactly-once, retries, dead letters, retention and expiry."""

import base64
import hashlib
import threading
from collections import OrderedDict, deque
from datetime import UTC
from itertools import islice, takewhile
from typing import TYPE_CHECKING, Any

from .backlog import Backlog, Consumer, Entry
from .filters import compile_filter
from .wire import Violation, pb, seconds

if TYPE_CHECKING:
    from .state import State

INVALID = "PERMANENT_FAILURE_INVALID_ACK_ID"
UNORDERED = "TRANSIENT_FAILURE_UNORDERED_ACK_ID"
REMEMBERED_ACKS = 10_000


def drop_before(horizon: float, messages: deque[Any]) -> None:
    while messages and messages[0].publish_time.seconds < horizon:
        messages.popleft()


class Subscription:
    """Every method needs the state's lock."""

    def __init__(self, config, state: "State"):
        self.config = config
        self.backlog = Backlog(state.settings, state.rng)
        self.deleted = False
        self.last_active = state.now()
        self.waiting: dict[Consumer, threading.Condition] = {}
        self.connected: set[Consumer] = set()
        self._state = state
        self._matches = compile_filter(config.filter)
        self._retained: deque[Any] = deque()
        self._departed: dict[str, Consumer] = {}
        self._confirmed: OrderedDict[tuple[int, int], None] = OrderedDict()
        # Ack ids are as long as the service's, and tell which subscription issued them.
        self._stamp = base64.b32encode(hashlib.shake_128(config.name.encode()).digest(125)).decode()

    @property
    def exactly_once(self) -> bool:
        return self.config.enable_exactly_once_delivery

    def offer(self, message, size: int) -> None:
        if self._matches(message.attributes):
            self.backlog.add(message, size, self._key(message))
            if self.config.retain_acked_messages:
                self._retained.append(message)

    def seek(self, nanoseconds: int, kept_by_topic) -> None:
        """What is kept and was published from then on waits afresh. The rest is gone, and every ack id is void."""
        waiting = [entry.message for entry in self.backlog.entries.values()]
        kept = {int(message.message_id): message for message in (*kept_by_topic, *self._retained, *waiting)}
        self.backlog.reset()
        for _, message in sorted(kept.items()):
            if message.publish_time.ToNanoseconds() >= nanoseconds and self._matches(message.attributes):
                self.backlog.add(message, message.ByteSize(), self._key(message))
        self.wake()

    def wait(self, consumer: Consumer, timeout: float | None = None) -> None:
        """Gives up the lock until the consumer is woken."""
        signal = self.waiting[consumer] = threading.Condition(self._state.lock)
        if not signal.wait(timeout):
            self.waiting.pop(consumer, None)

    def wake(self, *consumers: Consumer) -> None:
        """Wakes these consumers, or else those for which there is a message."""
        for consumer in consumers or list(filter(self.backlog.has_work_for, self.waiting)):
            if signal := self.waiting.pop(consumer, None):
                signal.notify()

    def connect(self, request) -> Consumer:
        """A stream takes over the leases and keys of an ended one with the same client id."""
        consumer = self._departed.pop(request.client_id, None) or Consumer(0, request.client_id)
        consumer.deadline = request.stream_ack_deadline_seconds
        consumer.max_messages = request.max_outstanding_messages
        consumer.max_bytes = request.max_outstanding_bytes
        self.connected.add(consumer)
        return consumer

    def disconnect(self, consumer: Consumer) -> None:
        self.connected.remove(consumer)
        self.last_active = self._state.now()
        if consumer.client_id and consumer.messages:
            self._departed[consumer.client_id] = consumer

    def deliver(self, consumer: Consumer, received_messages) -> None:
        """Leases what the consumer may have now, and adds it to a response's `received_messages`."""
        self.expire_leases()
        if not self.backlog.has_work_for(consumer):
            return
        counted = self._dead_lettering()
        rivals = max(1, sum(not other.full for other in self.connected)) if consumer in self.connected else 1
        for entry in self.backlog.take(consumer, self._state.now(), rivals):
            if self.exactly_once:
                entry.valid_from = entry.deliveries
            received_messages.add(
                ack_id=f"{entry.id}-{entry.deliveries}-{self._stamp}",
                message=entry.message,
                delivery_attempt=entry.failures + 1 if counted else 0,
            )

    def acknowledge(self, ack_ids) -> dict[str, str]:
        """Returns the failures by ack id, of which there are none without exactly-once."""
        failures = {}
        for ack_id, receipt, entry in self._resolve(ack_ids):
            if self.exactly_once:
                if failure := self._acknowledge_once(receipt, entry):
                    failures[ack_id] = failure
            elif entry and self._state.faults.loses_ack(entry.message):
                self.backlog.rewind(entry, revoke=False)
            elif entry:
                self.backlog.ack(entry)
        self.wake()
        return failures

    def modify(self, deadlines: dict[str, int]) -> dict[str, str]:
        """Extends leases, or with 0 ends them. Returns failures as `acknowledge` does."""
        failures, nacked, now = {}, {}, self._state.now()
        for ack_id, (_, delivery), entry in self._resolve(deadlines):
            if entry is None or entry.deadline is None or delivery < entry.valid_from:
                failures[ack_id] = INVALID
            elif self.exactly_once and (failure := self._state.faults.ack_failure("ModifyAckDeadline", entry.message)):
                failures[ack_id] = failure
            elif deadlines[ack_id]:
                self.backlog.extend(entry, now + deadlines[ack_id])
            else:
                nacked[entry.id] = entry
        self.backlog.stats.nacked += len(nacked)
        self._fail(list(nacked.values()))
        return failures if self.exactly_once else {}

    def duplicate(self) -> None:
        if not self.exactly_once:
            for entry in list(self.backlog.leased.values()):
                self.backlog.rewind(entry, revoke=False)
            self.wake()

    def expire_leases(self, *, everything: bool = False) -> None:
        now = self._state.now()
        if everything or self.backlog.next_due <= now:
            expired = list(self.backlog.leased.values()) if everything else self.backlog.due(now)
            self.backlog.stats.expired += len(expired)
            self._fail(expired)

    def forget_the_old(self, now: float) -> None:
        """Drops messages past their retention, and ended streams that hold nothing."""
        if self.backlog.entries or self._retained:
            topic = self._state.topics.get(self.config.topic)
            horizon = now - max(seconds(self.config.message_retention_duration), topic.retention if topic else 0)
            drop_before(horizon, self._retained)
            entries = self.backlog.entries.values()
            for entry in reversed(list(takewhile(lambda e: e.message.publish_time.seconds < horizon, entries))):
                self.backlog.remove(entry)
            self.wake()
        if self._departed:
            self._departed = {key: consumer for key, consumer in self._departed.items() if consumer.messages}

    def has_expired(self, now: float) -> bool:
        policy = self.config.expiration_policy
        return not self.connected and policy.HasField("ttl") and now - self.last_active >= seconds(policy.ttl)

    def _key(self, message) -> str:
        return message.ordering_key if self.config.enable_message_ordering else ""

    def _resolve(self, ack_ids):
        """Yields each ack id in order of publication, with its parts and the entry it is still good for, if any."""
        self.expire_leases()
        lenient = self._state.settings.late_acks and not self.exactly_once
        for receipt, ack_id in sorted((self._parse(ack_id), ack_id) for ack_id in ack_ids):
            message_id, delivery = receipt
            entry = self.backlog.entries.get(message_id)
            yield ack_id, receipt, entry if entry and (lenient or delivery >= entry.valid_from) else None

    def _parse(self, ack_id: str) -> tuple[int, int]:
        match ack_id.split("-"):
            case [message_id, delivery, self._stamp] if message_id.isdecimal() and delivery.isdecimal():
                return int(message_id), int(delivery)
        raise Violation(f"You have passed an invalid ack ID to the service (ack_id={ack_id[:40]!r}).")

    def _acknowledge_once(self, receipt: tuple[int, int], entry: Entry | None) -> str | None:
        if receipt in self._confirmed:
            return None
        if entry is None:
            return INVALID
        if failure := self._state.faults.ack_failure("Acknowledge", entry.message):
            return failure
        if entry is not entry.lane.entries[0]:
            return UNORDERED
        self.backlog.ack(entry)
        self._confirmed[receipt] = None
        if len(self._confirmed) > REMEMBERED_ACKS:
            self._confirmed.popitem(last=False)
        return None

    def _fail(self, entries: list[Entry]) -> None:
        """Counts a nack or an expiry against each. Followers that merely return with them are spared, by default."""
        policy = self.config.dead_letter_policy
        forwarding = self._dead_lettering() and policy.dead_letter_topic in self._state.topics
        if self._state.settings.charge_followers:
            first = {entry.lane: entry.id for entry in sorted(entries, key=lambda entry: -entry.id)}
            sent = {each for lane in first for each in islice(lane.entries, lane.sent) if each.id > first[lane]}
            for follower in sent.difference(entries):
                follower.failures += 1
        for entry in sorted(entries, key=lambda entry: entry.id):
            entry.failures += 1
            spent = forwarding and entry.failures >= policy.max_delivery_attempts
            self.backlog.rewind(entry, revoke=True, not_before=0 if spent else self._retry_time(entry))
            if spent:
                self._forward(entry)
        self.wake()

    def _retry_time(self, entry: Entry) -> float:
        if not self.config.HasField("retry_policy"):
            return 0
        policy = self.config.retry_policy
        backoff = seconds(policy.minimum_backoff) * 2 ** min(entry.failures - 1, 32)
        return self._state.now() + min(backoff, seconds(policy.maximum_backoff))

    def _dead_lettering(self) -> bool:
        topic = self.config.dead_letter_policy.dead_letter_topic
        return bool(topic) and self._state.access.may_dead_letter(self.config.name, topic)

    def _forward(self, entry: Entry) -> None:
        source = entry.message
        _, project, _, name = self.config.name.split("/")
        published = source.publish_time.ToDatetime(UTC).isoformat(timespec="milliseconds")
        attributes = {
            **source.attributes,
            "CloudPubSubDeadLetterSourceDeliveryCount": str(entry.failures),
            "CloudPubSubDeadLetterSourceSubscription": name,
            "CloudPubSubDeadLetterSourceSubscriptionProject": project,
            "CloudPubSubDeadLetterSourceTopicPublishTime": published,
        }
        letter = pb.PubsubMessage(data=source.data, ordering_key=source.ordering_key, attributes=attributes)
        self.backlog.remove(entry)
        self.backlog.stats.dead_lettered += 1
        self._state.publish(self.config.dead_letter_policy.dead_letter_topic, [letter])
