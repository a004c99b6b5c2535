"""Whether a subscription that exists will do for the one that is wanted."""

import re
from collections.abc import Iterator

from ...errors import ConfigurationError
from .config import about_project_number
from .names import DELETED_TOPIC, LABEL
from .protos import Proto

_FILTER_TOKEN = re.compile(r'"(?:\\.|[^"\\])*"|\S')
"""Spacing outside strings makes no difference."""


def differences(existing: Proto, wanted: Proto) -> Iterator[str]:
    for setting in ("enable_message_ordering", "enable_exactly_once_delivery"):
        if getattr(wanted, setting) and not getattr(existing, setting):
            yield f"{existing.name} exists without {setting}, and is used as it is. Replace it to get that."
    if wanted.filter and not existing.filter:
        yield (
            f"{existing.name} exists without a filter, which Google cannot add. This process applies {wanted.filter} "
            "itself, and what it skips is gone for the whole group."
        )
    theirs, ours = (each.dead_letter_policy.dead_letter_topic for each in (existing, wanted))
    if theirs and theirs != ours:
        yield (
            f"{existing.name} has the dead-letter topic {theirs}, but this group parks what it gives up in {ours}. "
            f"To leave that to the subscription's own policy, subscribe with group={existing.name!r}."
        )


def check_filter(subscription: Proto, wanted: str) -> None:
    """A worker without a filter may read a subscription that someone else has given one."""
    if not subscription.filter or not (wanted or LABEL in subscription.labels):
        return
    if _FILTER_TOKEN.findall(subscription.filter) != _FILTER_TOKEN.findall(wanted):
        raise ConfigurationError(
            f"{subscription.name} has the filter `{subscription.filter}`, but this worker has "
            f"{f'`{wanted}`' if wanted else 'none'}. Google cannot change a filter: pass the same, or use a new group."
        )


def check_topic(subscription: Proto, topic_path: str) -> None:
    if subscription.topic == DELETED_TOPIC:
        raise ConfigurationError(
            f"{subscription.name} belongs to a deleted topic ({DELETED_TOPIC}), so it gets nothing from {topic_path}. "
            "Read what it still holds with create=False, then delete it."
        )
    if subscription.topic != topic_path:
        if (project := topic_path.split("/")[1]).isdecimal():
            raise ConfigurationError(f"{topic_path} has a project number. {about_project_number(project)}")
        raise ConfigurationError(
            f"{subscription.name} exists on {subscription.topic}, not on {topic_path}. Rename the topic or the group."
        )
