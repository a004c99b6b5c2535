"""What a broker does with each frame, without I/O.

Every bus has an exchange. While it is not the broker, that is where it keeps the names of all groups, what a Node
broker cannot keep, and what it inherits from a broker that closes.
"""

import uuid
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from itertools import islice

import msgspec
from msgspec.structs import replace

from ...errors import GapError, PubSubError
from . import frames
from .codec import TAG
from .frames import Frame, dump
from .queues import GroupQueue, Peer, head_of

_decode_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


class Exchange:
    def __init__(self, report: Callable[[PubSubError], None]) -> None:
        self._report = report
        self._observers: dict[str, set[Peer]] = {}
        self._groups: dict[str, dict[str, GroupQueue]] = {}
        self._touched: set[GroupQueue] = set()
        self._successors: set[Peer] = set()

    @property
    def keeps_anything(self) -> bool:
        """Whether there is a backlog or a dead letter."""
        return any(group.keeps_anything for group in self._all_groups())

    def groups(self) -> list[Frame]:
        """Return the frames that make every group, empty, in another exchange."""
        return [Frame(frames.INIT, topic, name) for topic, groups in self._groups.items() for name in groups]

    def keep_informed(self, peer: Peer) -> None:
        """Tell a peer which groups exist, now and later, so that they outlive this process."""
        self._successors.add(peer)
        for frame in self.groups():
            peer.send(dump(frame))

    def handle(self, peer: Peer, frame: Frame) -> None:
        """Act on a client's frame. One that is unknown or incomplete is ignored. Follow a batch with `resume`."""
        topic, name = frame.topic, frame.group
        if topic is None:
            return
        match frame.type:
            case frames.PUBLISH:
                self._publish(peer, topic, frame)
            case frames.SUBSCRIBE:
                peer.send(dump(Frame(frames.SUBSCRIBED, topic, name)))
                if name is None:
                    self._observers.setdefault(topic, set()).add(peer)
                else:
                    self._group(topic, name).join(peer, ordered=frame.ordered)
                    self.resume()
            case frames.UNSUBSCRIBE:
                self.resume()  # the answer also tells a client that it has all that its earlier frames set off
                if name is None:
                    self._stop_observing(peer, topic)
                elif group := self._find(topic, name):
                    group.leave(peer)
                peer.send(dump(Frame(frames.UNSUBSCRIBED, topic, name)))
            case _:
                for reply in self.serve(frame, peer):
                    peer.send(dump(reply))

    def serve(self, frame: Frame, peer: Peer | None = None) -> list[Frame]:
        """Act on one of the frames that Mastra does not have, and return the replies."""
        topic, name, key = frame.topic, frame.group, frame.key
        if topic is not None and frame.type == frames.CLEAR:
            self._clear(topic)
        if topic is None or name is None:
            return []
        known = self._find(topic, name)
        match frame.type:
            case frames.INIT:
                self._group(topic, name)
            case frames.ACK if known:
                self._group(topic, name).ack(peer, frame.names or ())
            case frames.HOLD if peer and key is not None and frame.event:
                self._group(topic, name).hold(peer, key, frame)
            case frames.PUT if key is not None and frame.event:
                self._group(topic, name).put(peer, key, frame)
            case frames.PARK if key is not None and frame.event:
                try:
                    self._group(topic, name).park(key, frame)
                except PubSubError as error:
                    return [Frame(frames.REPLY, error=str(error))]
            case frames.LIST if known:
                return [replace(dead, type=frames.REPLY) for dead in islice(known.dead.values(), max(0, frame.count))]
            case frames.REDRIVE if known:
                return [Frame(frames.REPLY, count=known.redrive(None if frame.names is None else set(frame.names)))]
            case frames.DISCARD if known:
                ids = set(frame.names or ())
                return [Frame(frames.REPLY, count=len(known.discard(lambda dead: (dead.id or dead.key) in ids)))]
        return []

    def resume(self) -> None:
        """Send the waiting events that the last frames have freed."""
        while self._touched:
            self._touched.pop().resume()

    def disconnect(self, peer: Peer, *, alive: bool = False) -> None:
        """Forget a peer. Follow it with `resume`."""
        self._successors.discard(peer)
        for topic in [topic for topic, peers in self._observers.items() if peer in peers]:
            self._stop_observing(peer, topic)
        for group in self._all_groups():
            group.disconnect(peer, alive=alive)
            self._touched.add(group)

    def take_backlog(self, topic: str, name: str) -> list[Frame]:
        group = self._find(topic, name)
        return group.take_backlog() if group else []

    def export(self) -> list[Frame]:
        """Give up all backlogs and dead letters, as the frames that make them again in another exchange."""
        return [frame for group in self._all_groups() for frame in group.export()]

    def _publish(self, peer: Peer, topic: str, frame: Frame) -> None:
        event = frame.event
        if not event:
            return
        if len(event) + len(topic) > frames.MAX_EVENT:
            self._report(GapError(f"An event on topic {topic!r} is over {frames.MAX_EVENT:,} bytes, and is dropped."))
            return
        head = head_of(event)
        # Mastra may publish an id again and mean a new event.
        key = head.id if peer.python and head.id else str(uuid.uuid4())
        if not peer.python:
            event = _stamped(event, head.id or key)
        observers = self._observers.get(topic, set())
        if frame.local_only is True:
            observers = observers & {peer}
        else:
            for group in self._groups.get(topic, {}).values():
                group.add(key, head.run_id, event)
        if observers:
            line = dump(Frame(frames.EVENT, topic, event=event, key=key))
            for observer in observers:
                observer.offer(line, topic)

    def _clear(self, topic: str) -> None:
        groups = self._groups.pop(topic, {})
        for group in groups.values():
            group.take_backlog()
            group.discard(lambda _: True)
            self._touched.discard(group)
        if in_use := {name: group for name, group in groups.items() if not group.idle}:
            self._groups[topic] = in_use
        if groups:
            self._announce(Frame(frames.CLEAR, topic), *(Frame(frames.INIT, topic, name) for name in in_use))

    def _announce(self, *news: Frame) -> None:
        for peer in self._successors:
            peer.send(b"".join(map(dump, news)))

    def _stop_observing(self, peer: Peer, topic: str) -> None:
        if peers := self._observers.get(topic):
            peers.discard(peer)
            if not peers:
                del self._observers[topic]

    def _find(self, topic: str, name: str) -> GroupQueue | None:
        return self._groups.get(topic, {}).get(name)

    def _group(self, topic: str, name: str) -> GroupQueue:
        """Return a group that is about to change, made if need be."""
        groups = self._groups.setdefault(topic, {})
        if name not in groups:
            groups[name] = GroupQueue(topic, name, self._report)
            self._announce(Frame(frames.INIT, topic, name))
        self._touched.add(groups[name])
        return groups[name]

    def _all_groups(self) -> Iterator[GroupQueue]:
        return (group for groups in self._groups.values() for group in groups.values())


def _stamped(event: msgspec.Raw, event_id: str) -> msgspec.Raw:
    """Add what Mastra's publishers leave to the broker. The other fields pass byte for byte."""
    try:
        fields = _decode_fields(event)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return event
    now = {TAG: "Date", "v": datetime.now(UTC)}
    return msgspec.Raw(msgspec.json.encode({"createdAt": now, **fields, "id": event_id, "deliveryAttempt": 1}))
