"""The bus for programs without asyncio: a blocking face on the same engine, which runs on one background loop."""

from . import forking  # noqa: F401 (which registers its hooks)
from .bus import SyncBus, connect_sync

__all__ = ["SyncBus", "connect_sync"]
