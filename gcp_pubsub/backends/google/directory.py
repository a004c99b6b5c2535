"""The paths of topics and groups."""

from .connection import Connection
from .names import GroupPaths


class Directory:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    async def topic(self, topic: str) -> str:
        return (await self._connection.open()).topic(topic)

    async def group(self, topic: str, group: str) -> GroupPaths:
        return (await self._connection.open()).group(topic, group)
