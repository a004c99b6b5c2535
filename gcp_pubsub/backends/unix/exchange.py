"""What a broker does with each frame, without I/O.

Every bus has an exchange. While it is not the broker, that is where it keeps the names of all groups, what a Node
broker cannot keep, and what it inherits from a broker that closes.
"""

import uuid
from collections.abc import Callable, Iterator
from itertools import islice

from msgspec.structs import replace

from ...callback import logger
from ...errors import GapError, PubSubError
from . import codec, frames
from .frames import Frame, dump
from .lending import Later
from .peer import Peer
from .queues import GroupQueue
from .timers import Timers


class Exchange:
    def __init__(self, report: Callable[[PubSubError], None], later: Later, timers: Timers) -> None:
        self._report = report
        self._later = later
        self._timers = timers
        self._observers: dict[str, set[Peer]] = {}
        self._groups: dict[str, dict[str, GroupQueue]] = {}
        self._touched: set[GroupQueue] = set()
        self._successors: set[Peer] = set()
        self._passed_over = False
        self.lending = True

    @property
    def keeps_anything(self) -> bool:
        """Whether there is a backlog, a dead letter or a delayed event."""
        return bool(self._timers) or any(group.keeps_anything for group in self._all_groups())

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
                    self._group(topic, name).join(peer, frame)
                    self.resume()
            case frames.UNSUBSCRIBE:
                self.resume()  # the answer also tells a client that it has all that its earlier frames set off
                if name is None:
                    self._stop_observing(peer, topic)
                elif self._find(topic, name):
                    self._group(topic, name).leave(peer)
                peer.send(dump(Frame(frames.UNSUBSCRIBED, topic, name)))
            case frames.ROOM if self._find(topic, name):
                self._group(topic, name).hear(peer, frame.count)
            case frames.FLUSH if group := self._find(topic, name):
                group.resume(flushing=peer)
            case _:
                for reply in self.serve(frame, peer):
                    peer.send(dump(reply))

    def serve(self, frame: Frame, peer: Peer | None = None) -> list[Frame]:
        """Act on one of the frames that Mastra does not have, and return the replies."""
        try:
            if frame.topic is None:
                pass
            elif frame.type == frames.CLEAR:
                self._clear(frame.topic)
            elif frame.type == frames.TIMER and frame.event:
                self._timers.add(frame)
            elif frame.group is not None:
                return self._serve_group(frame.topic, frame.group, frame, peer)
        except PubSubError as error:
            return [Frame(frames.REPLY, error=str(error))]
        return []

    def _serve_group(self, topic: str, name: str, frame: Frame, peer: Peer | None) -> list[Frame]:
        known, whole, count = self._find(topic, name), frame.key is not None and frame.event, max(0, frame.count)
        match frame.type:
            case frames.INIT:
                self._group(topic, name)
            case frames.ACK if known:
                self._group(topic, name).ack(peer, frame.names or ())
            case frames.HOLD if peer and whole:
                self._group(topic, name).hold(peer, frame)
            case frames.PUT if whole:
                self._group(topic, name).put(peer, frame)
            case frames.PARK if whole:
                self._group(topic, name).park(frame)
            case frames.LIST if known:
                return [
                    replace(dead, type=frames.REPLY) for dead in islice(known.letters, min(count, frames.UNLIMITED))
                ]
            case frames.PEEK:
                return (
                    [replace(event, type=frames.REPLY) for event in known.peek(count)]
                    if known
                    else [Frame(frames.REPLY)]
                )
            case frames.REDRIVE if known:
                ids = None if frame.names is None else set(frame.names)
                return [Frame(frames.REPLY, count=self._group(topic, name).redrive(ids))]
            case frames.DISCARD if known:
                ids = set(frame.names or ())
                discarded = list(known.letters.take(lambda dead: (dead.id or dead.key) in ids))
                return [Frame(frames.REPLY, count=len(discarded))]
        return []

    def resume(self) -> None:
        """Send the waiting events that the last frames have freed."""
        while self._touched:
            self._touched.pop().resume()

    def lend(self, lending: bool) -> None:
        """Send groups their events, or keep those back while it is not known which member has which run."""
        self.lending = lending
        for group in self._all_groups():
            group.lending = lending
            group.resume()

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

    def export(self, version: int = frames.VERSION) -> list[Frame]:
        """Give up all that an exchange of that version can keep, as the frames that make it again there."""
        state = [frame for group in self._all_groups() for frame in group.export()]
        if version > 1:
            state += [replace(timer, accepted=True) for timer in self._timers.take()]
        return state

    def _publish(self, peer: Peer, topic: str, frame: Frame) -> None:
        event = frame.event
        if not event:
            logger.warning("A publish on topic %r has no event, and is ignored.", topic)
            return
        if len(event) + len(topic) > frames.MAX_EVENT:
            self._report(GapError(f"An event on topic {topic!r} is over {frames.MAX_EVENT:,} bytes, and is dropped."))
            return
        head = codec.head_of(event)
        # Mastra may publish an id again and mean a new event.
        key = head.id if peer.version and head.id else str(uuid.uuid4())
        if not peer.version:
            event = codec.stamped(event, head.id or key)
        published = Frame(frames.EVENT, topic, event=event, key=key, attributes=frame.attributes)
        observers = self._observers.get(topic, set())
        if frame.local_only is True:
            observers = observers & {peer}
        else:
            for group in self._groups.get(topic, {}).values():
                group.add(published, head.run_id)
                self._touched.add(group)
        if observers:
            line, foreign = dump(published), codec.is_foreign(event)
            for observer in observers:
                if observer.version or not foreign:
                    observer.offer(line, topic)
                elif not self._passed_over:
                    self._passed_over = True
                    logger.warning('Mastra reads only format="event", so it misses messages, as on topic %r.', topic)

    def _clear(self, topic: str) -> None:
        self._timers.take(topic)
        groups = self._groups.pop(topic, {})
        for group in groups.values():
            list(group.export())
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
            groups[name] = GroupQueue(topic, name, self._report, self._later)
            groups[name].lending = self.lending
            self._announce(Frame(frames.INIT, topic, name))
        self._touched.add(groups[name])
        return groups[name]

    def _all_groups(self) -> Iterator[GroupQueue]:
        return (group for groups in self._groups.values() for group in groups.values())
