"""Saying what a bus could not keep or pass on."""

from collections.abc import Iterable

from ...attributes import public
from ...callback import logger
from ...errors import GapError
from ...transport import Host
from . import frames
from .frames import Frame


def report_stripped(host: Host, passed_on: Iterable[Frame | None]) -> None:
    """These were accepted with their attributes, and have gone to a broker that knows of none."""
    if count := sum(bool(frame and frame.attributes and public(frame.attributes)) for frame in passed_on):
        problem = f"{count:,} message(s) go on without their attributes, which the socket's broker cannot carry."
        host.report(GapError(f"{problem} {frames.UPGRADE}"))


def report_ending(host: Host, socket_name: str, state: list[Frame], unconfirmed: int) -> None:
    """A bus has closed, with this left over."""
    if unconfirmed:
        host.report(GapError(f"The bus closed before the broker at {socket_name} had read {unconfirmed} event(s)."))
    events, letters, timers = map([frame.type for frame in state].count, (frames.PUT, frames.PARK, frames.TIMER))
    if timers:
        problem = f"{timers:,} delayed event(s) end with this bus: no process on {socket_name} could take them."
        host.report(GapError(f"{problem} For delays that outlive a process, use Redis or Google."))
    if events or letters:
        logger.warning(
            "%d unhandled event(s) and %d dead letter(s) end with this bus: no Python process on %s took them.",
            events,
            letters,
            socket_name,
        )
