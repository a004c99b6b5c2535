"""Reading a stream as one worker of a consumer group. lua/group.lua explains how runs stay in order."""

import math
import secrets
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

from ...errors import ConfigurationError, GapError, UnavailableError
from ...transport import Letter, Message, Spec, Terms, Window
from . import entries, letters, scripts
from .client import Argument, Script, encode
from .feed import Context, StreamFeed
from .keys import GROUP_STATE, Keyspace, milliseconds

PATIENCE_WITH_OTHERS = 0.05
"""For how many seconds a worker that has its share leaves the rest to the others, which may be full or dead."""


async def join(keys: Keyspace, topic: str, group: str, start: int | str) -> tuple[bytes, bytes]:
    """Create a group unless it exists. Return the server's id and the topic's epoch."""
    if group.startswith("__fanout-"):
        raise ConfigurationError(f"Group {group!r} is named like Mastra's private groups. Choose another name.")
    server, epoch = await keys.run(scripts.JOIN, topic, (), (group, start))
    return server, epoch


class WorkerFeed(StreamFeed):
    def __init__(self, context: Context, spec: Spec, group: str) -> None:
        super().__init__(context, spec)
        self.terms = Terms(window=context.window, lease=context.lease, retries="held", ack_spacing=0.01)
        self._group = group
        self._state = [part + encode(group) for part in GROUP_STATE]
        self._identity = (group, f"py-{secrets.token_hex(8)}", milliseconds(context.lease))
        self._joined = False
        self._stopped = True
        self._turn = 0
        """The number of the next fetch. It moves on only with a reply, which lets Redis repeat a lost one."""
        self._polite_until = math.inf

    async def open(self) -> None:
        self._server, self._epoch = await join(self._keys, self._spec.topic, self._group, self._spec.start)
        self._joined, self._stopped = True, False

    async def _fetch(self, room: Window, tend: bool) -> tuple[list[Message], float]:
        flags = map(int, (self._spec.ordered, tend, self._clock() < self._polite_until))
        reply = await self._run(scripts.FETCH, self._turn, *room, *flags, self._server, self._epoch, self._after)
        server, epoch, forgotten, page, more, held_back, self._after, lost, next_expiry = reply
        self._turn += 1
        self._note_server(server, epoch, forgotten)
        self._report(lost)
        messages = entries.unpack(page, self._spec.format, receipts=True)
        if held_back:
            self._polite_until = min(self._polite_until, self._clock() + PATIENCE_WITH_OTHERS)
            return messages, self._polite_until - self._clock()
        if more:
            return messages, 0
        self._polite_until = math.inf
        return messages, (next_expiry + 1) / 1000

    async def stop(self) -> None:
        self._stopped = True
        await super().stop()
        with suppress(UnavailableError):  # the lease runs out instead
            await self._settle("stop")
            self._turn += 2

    async def close(self) -> None:
        await super().stop()
        if self._joined:
            with suppress(UnavailableError):
                await self._settle("leave")

    async def ack(self, receipts: Sequence[str]) -> None:
        await self._settle("ack", receipts)

    async def release(self, messages: Sequence[Message]) -> None:
        gone = await self._settle("release", [f"{message.receipt} {message.attempt}" for message in messages])
        if gone and not self._stopped:
            # Redis no longer has these, so the copy in hand is the one to try again.
            self.inbox.put([message for message in messages if message.receipt in gone])
        self._listener.ring()

    async def extend(self, receipts: Sequence[str]) -> None:
        await self._settle("extend", receipts)

    async def park(self, letter: Letter) -> None:
        await letters.park(self._keys, self._spec.topic, self._group, letter, self._server)

    async def _settle(self, action: str, words: Iterable[str] = ()) -> set[str]:
        lost, gone = await self._run(scripts.SETTLE, action, int(self._stopped), self._turn, " ".join(words))
        self._report(lost)
        return {entry_id.decode() for entry_id in gone}

    async def _run(self, script: Script, *args: Argument) -> Any:
        return await self._keys.run(script, self._spec.topic, self._state, (*self._identity, *args))

    def _report(self, lost: int) -> None:
        if lost:
            self.inbox.gap(
                GapError(
                    f"{lost:,} event(s) of {self._spec} were trimmed before the group had handled them. "
                    "Add workers, or raise max_backlog and the length cap of any other program that publishes."
                )
            )
