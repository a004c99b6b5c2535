"""Delayed publishes. Google has none, so each waits as a message in a subscription of its own, `<topic>.timers`."""

from .topics import Delayed, Timers

__all__ = ["Delayed", "Timers"]
