"""Acks that must not fail in silence, for what the library itself stores: dead letters and timers."""

from collections.abc import Collection

from . import receipts
from .connection import Connection


async def delete(connection: Connection, path: str, message_ids: Collection[str], leased: dict[str, str]) -> None:
    """Ack messages by their ack ids in `leased`, and take them out of it. Raise if any is left in the end."""

    async def attempt() -> None:
        ack_ids = {message_id: leased[message_id] for message_id in message_ids if message_id in leased}
        refused = await receipts.acknowledge(connection, path, list(ack_ids.values()))
        for message_id, ack_id in ack_ids.items():
            if ack_id not in refused and leased[message_id] == ack_id:
                del leased[message_id]
        if refused:
            raise next(iter(refused.values()))

    await connection.persist(attempt)
    if any(message_id in leased for message_id in message_ids):  # it came again meanwhile, under a new ack id
        await delete(connection, path, message_ids, leased)
