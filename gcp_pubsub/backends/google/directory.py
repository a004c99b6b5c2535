"""The paths of topics and groups. A few names have a second spelling, under which they may exist already."""

import unicodedata
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial

from ...errors import AccessError, NotFoundError
from . import protos
from .connection import Connection
from .names import GroupPaths, Names
from .protos import Method

_composed = partial(unicodedata.normalize, "NFC")
_topic_path = lru_cache(maxsize=1024)(Names.topic)


class Directory:
    """Asks the service only about such names, and once for each."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._choices: dict[str, bool] = {}
        """By a path as it is usually spelt, whether it exists in the other spelling."""

    async def topic(self, topic: str) -> str:
        names = await self._names(topic)
        path = _topic_path(names, topic)
        if topic.isascii():
            return path
        other = names.topic(_composed(topic))
        return other if await self._is_composed(protos.GET_TOPIC, path, other) else path

    async def group(self, topic: str, group: str) -> GroupPaths:
        names = await self._names(topic)
        paths, others = names.group(topic, group), names.group(_composed(topic), _composed(group))
        composed = await self._is_composed(protos.GET_SUBSCRIPTION, paths.subscription, others.subscription)
        return others if composed else paths

    async def timers(self, topic: str) -> tuple[str, str]:
        """Return the topic and the subscription where a topic's delayed events wait."""
        names = await self._names(topic)
        paths, others = names.timers(topic), names.timers(_composed(topic))
        return others if await self._is_composed(protos.GET_TOPIC, paths[0], others[0]) else paths

    async def _names(self, topic: str) -> Names:
        """The emulator takes `GOOG…`, so one that is still running may have such a topic from format version 1."""
        names = await self._connection.open()
        if topic[:4].lower() != "goog" or not self._connection.config.quirks.takes_capital_goog:
            return names
        lax, path = replace(names, reserved="goog"), names.topic(topic)
        if path not in self._choices:
            topics = []
            with suppress(AccessError):
                topics = await self._connection.listing(protos.LIST_TOPICS, "topics", project=f"projects/{lax.project}")
            self._choices[path] = any(each.name == lax.topic(topic) for each in topics)
        return lax if self._choices[path] else names

    async def _is_composed(self, get: Method, typed: str, composed: str) -> bool:
        """Terraform puts every string in Unicode's composed form, so what it provisions is named after that."""
        if typed == composed or self._connection.config.create:
            return False
        if typed not in self._choices:
            as_typed, as_composed = await self._exists(get, typed), await self._exists(get, composed)
            if as_typed is False and as_composed is False:
                return True  # for now: either may yet be made
            self._choices[typed] = not as_typed and as_composed is not False
        return self._choices[typed]

    async def _exists(self, get: Method, path: str) -> bool | None:
        """Return `None` without the right to look."""
        try:
            await self._connection.call(get, **{get.routed_by: path})
        except NotFoundError:
            return False
        except AccessError:
            return None
        return True
