"""A consumer group's place in its stream."""

from datetime import UTC, datetime

from ...errors import ConfigurationError, NotFoundError
from . import scripts
from .keys import Keyspace, group_state


def check_name(group: str) -> None:
    if group.startswith("__fanout-"):
        raise ConfigurationError(f"Group {group!r} is named like Mastra's private groups. Choose another name.")


async def create(keys: Keyspace, topic: str, group: str) -> None:
    check_name(group)
    await keys.run(scripts.INIT, topic, (), (group,))


async def seek(keys: Keyspace, topic: str, group: str, to: datetime | str) -> None:
    """Move a group, and take from its workers all that they hold."""
    if isinstance(to, datetime):
        target: int | str = max(1, int(to.timestamp() * 1000))
        is_past = to < datetime.now(UTC)
    else:
        target, is_past = to, to == "earliest"
    refusal = await keys.run(scripts.SEEK, topic, group_state(group), (group, target, int(is_past)))
    if refusal == b"no group":
        raise NotFoundError(f"Topic {topic!r} has no group {group!r} on Redis. Check both names and key_prefix.")
    if refusal:
        raise ConfigurationError(
            f"A seek can bring nothing back for group {group!r}: topic {topic!r} stores no event that the group has "
            "handled. Raise max_length and idle_ttl to keep events for longer."
        )
