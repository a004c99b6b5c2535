"""An asyncio event bus for workflow engines: Google Cloud Pub/Sub, Redis Streams, a Unix socket, or in process."""

from importlib import import_module
from typing import TYPE_CHECKING

from .backends.emitter import EventEmitterPubSub
from .base import PubSub
from .bus import Bus
from .callback import Settle, adapt_callback
from .errors import (
    AccessError,
    AckError,
    CallbackError,
    ClosedError,
    ConfigurationError,
    GapError,
    InvalidEventError,
    LeaseLostError,
    NotFoundError,
    PubSubError,
    Reject,
    Retry,
    UnavailableError,
)
from .event import Event
from .formats import Format
from .leases import LeaseProvider, LeaseResult
from .options import BatchOptions, RetryPolicy
from .reports import DeadLetter, Health, RunningCall, SubscriptionHealth
from .router import Router
from .threads import in_thread
from .transport import Message
from .url import connect

if TYPE_CHECKING:
    from .backends.caching import CachingPubSub, with_caching
    from .backends.google import GoogleCloudPubSub, PushOptions
    from .backends.redis import RedisServerCache, RedisStreamsPubSub
    from .backends.unix import UnixSocketPubSub
    from .blocking import SyncBus, connect_sync
    from .replay import InMemoryServerCache, ServerCache

__all__ = [
    "AccessError",
    "AckError",
    "BatchOptions",
    "Bus",
    "CachingPubSub",
    "CallbackError",
    "ClosedError",
    "ConfigurationError",
    "DeadLetter",
    "Event",
    "EventEmitterPubSub",
    "Format",
    "GapError",
    "GoogleCloudPubSub",
    "Health",
    "InMemoryServerCache",
    "InvalidEventError",
    "LeaseLostError",
    "LeaseProvider",
    "LeaseResult",
    "Message",
    "NotFoundError",
    "PubSub",
    "PubSubError",
    "PushOptions",
    "RedisServerCache",
    "RedisStreamsPubSub",
    "Reject",
    "Retry",
    "RetryPolicy",
    "Router",
    "RunningCall",
    "ServerCache",
    "Settle",
    "SubscriptionHealth",
    "SyncBus",
    "UnavailableError",
    "UnixSocketPubSub",
    "adapt_callback",
    "connect",
    "connect_sync",
    "in_thread",
    "with_caching",
]

# Loaded on first use, so that a program pays only for the backend that it runs on.
_LAZY = {
    "CachingPubSub": ".backends.caching",
    "with_caching": ".backends.caching",
    "GoogleCloudPubSub": ".backends.google",
    "PushOptions": ".backends.google",
    "RedisServerCache": ".backends.redis",
    "RedisStreamsPubSub": ".backends.redis",
    "UnixSocketPubSub": ".backends.unix",
    "InMemoryServerCache": ".replay",
    "ServerCache": ".replay",
    "SyncBus": ".blocking",
    "connect_sync": ".blocking",
}

if not TYPE_CHECKING:  # or a type checker would accept any misspelt name

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(_LAZY[name], __name__), name)
