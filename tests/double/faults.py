"""Scripted and random misbehaviour."""

import random
import threading
import time
from collections.abc import Callable
from typing import Any, Self

from grpc import StatusCode

from .settings import Settings
from .wire import METHODS, Call, Refusal

RETRYABLE = (
    StatusCode.ABORTED,
    StatusCode.DEADLINE_EXCEEDED,
    StatusCode.INTERNAL,
    StatusCode.RESOURCE_EXHAUSTED,
    StatusCode.UNAVAILABLE,
    StatusCode.UNKNOWN,
)

INJECTED = "The service was unable to fulfill your request (injected)."

Predicate = Callable[[Any], bool]


class Fault:
    """In force until it has struck `times` times (None: no limit), or is lifted, as on leaving its `with` block."""

    def __init__(self, times: int | None):
        self.hits = 0
        self.lifted = threading.Event()
        self._times = times

    @property
    def armed(self) -> bool:
        return not self.lifted.is_set() and (self._times is None or self.hits < self._times)

    def lift(self) -> None:
        self.lifted.set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info) -> None:
        self.lift()


class Faults:
    """`method` is a name such as "Publish", or "*" for all. `when` gets the `Call`, or for acks the PubsubMessage.

    With `after=True` a call takes effect first, and only its answer suffers. For StreamingPull these faults act on
    the opening of a stream.
    """

    def __init__(self, lock: threading.RLock, settings: Settings, rng: random.Random):
        self._lock = lock
        self._settings = settings
        self._rng = rng
        self._hooks: dict[str, list[tuple[Fault, Predicate, Any]]] = {}

    def refuse(
        self, method: str, code=StatusCode.UNAVAILABLE, *, times=1, when=None, after=False, message=INJECTED, reason=""
    ) -> Fault:
        """Fails the next calls with a status. A `reason`, such as "SERVICE_DISABLED", is sent as ErrorInfo."""
        return self._on_call(Fault(times), method, when, after, lambda _: _refuse(code, message, reason))

    def delay(self, method: str, seconds: float | None, *, times=None, when=None, after=False) -> Fault:
        """Holds calls for some real seconds. They take effect even if the client has given up by then."""
        fault = Fault(times)
        return self._on_call(fault, method, when, after, lambda _: fault.lifted.wait(seconds))

    def stall(self, method: str, *, times=None, when=None, after=False) -> Fault:
        """Holds calls until the fault is lifted."""
        return self.delay(method, None, times=times, when=when, after=after)

    def ignore(self, method: str, *, times=1, when=None, after=False) -> Fault:
        """Never answers the next unary calls: each hangs until its client gives up, with no effect unless `after`."""
        if method == "StreamingPull":
            raise ValueError("Use Service.mute_streams for a stream that says nothing")

        def hang(call: Call) -> None:
            call.over.wait()
            _refuse(StatusCode.DEADLINE_EXCEEDED)

        def matches(call: Call) -> bool:
            return call.over is not None and (when is None or when(call))

        return self._on_call(Fault(times), method, matches, after, hang)

    def empty_pulls(self, *, times=None, waiting=False) -> Fault:
        """Answers each Pull that asks to return immediately with nothing. With `waiting`, other Pulls too, at once."""
        return self._hook("empty pull", Fault(times), lambda request: waiting or request.return_immediately, True)

    def fail_acks(self, result="TRANSIENT_FAILURE_OTHER", *, times=1, when=None, method="Acknowledge") -> Fault:
        """Gives single ack ids of exactly-once subscriptions this result. `method` may be "ModifyAckDeadline"."""
        if method not in ("Acknowledge", "ModifyAckDeadline"):
            raise ValueError(f"{method!r} has no results by ack id")
        return self._hook(f"result of {method}", Fault(times), when, result)

    def lose_acks(self, *, times=1, when=None) -> Fault:
        """Answers acks with OK and sends their messages again, with their followers. Never with exactly-once."""
        return self._hook("lost ack", Fault(times), when, True)

    def chaos(self, seed=0, *, refusals=0.02, delays=0.02, lost_acks=0.001, drop_every: float | None = 2) -> Fault:
        """Random trouble that a client should survive, each kind with its chance per call or ack.

        Calls are refused with retryable codes, before or after taking effect, or held for up to 50 ms. Exactly-once
        acks fail transiently instead of being lost. A stream is dropped every `drop_every` real seconds on average.
        The seed fixes the dice, not the order in which concurrent calls reach them.
        """
        fault, rng = Fault(None), random.Random(seed)

        def chance(probability: float) -> Predicate:
            return lambda _: rng.random() < probability

        def refuse_somehow(call: Call | None = None) -> None:
            _refuse(rng.choice(RETRYABLE))

        for after in (False, True):
            self._on_call(fault, "*", chance(delays / 2), after, lambda _: time.sleep(rng.uniform(0, 0.05)))
            self._on_call(fault, "*", chance(refusals / 2), after, refuse_somehow)
        self._hook("lost ack", fault, chance(lost_acks), True)
        self._hook("result of Acknowledge", fault, chance(lost_acks), "TRANSIENT_FAILURE_OTHER")
        if drop_every:
            self._hook("stream", fault, lambda elapsed: rng.random() < elapsed / drop_every, refuse_somehow)
        return fault

    def clear(self) -> None:
        """Lifts every fault."""
        with self._lock:
            for hooks in self._hooks.values():
                for fault, _, _ in hooks:
                    fault.lift()
            self._hooks.clear()

    # The server's side.

    def strike(self, call: Call, *, after: bool) -> None:
        """May block or raise `Refusal`. The caller must not hold the lock."""
        for effect in self._effects("after" if after else "before", call):
            effect(call)

    def strike_stream(self, elapsed: float) -> None:
        """Raises `Refusal` if a stream that has lived for another `elapsed` seconds is to end."""
        for effect in self._effects("stream", elapsed):
            effect()

    def ack_failure(self, method: str, message) -> str | None:
        return next(self._effects(f"result of {method}", message), None)

    def empties(self, pull) -> bool:
        return next(self._effects("empty pull", pull), False)

    def loses_ack(self, message) -> bool:
        chance = self._settings.duplicates
        return (chance > 0 and self._rng.random() < chance) or next(self._effects("lost ack", message), False)

    def _effects(self, point: str, subject):
        """Lazy, so that a fault is not used up by a call that an earlier one has ended."""
        for fault, when, effect in self._hooks.get(point, ()):
            with self._lock:
                struck = fault.armed and (when is None or when(subject))
                if struck:
                    fault.hits += 1
            if struck:
                yield effect

    def _on_call(self, fault: Fault, method: str, when: Predicate | None, after: bool, effect) -> Fault:
        if method != "*" and method not in METHODS:
            raise ValueError(f"Unknown method {method!r}: use '*' or one of {', '.join(METHODS)}")

        def matches(call: Call) -> bool:
            return method in ("*", call.method) and (when is None or when(call))

        return self._hook("after" if after else "before", fault, matches, effect)

    def _hook(self, point: str, fault: Fault, when: Predicate | None, effect) -> Fault:
        with self._lock:
            kept = [hook for hook in self._hooks.get(point, ()) if not hook[0].lifted.is_set()]
            self._hooks[point] = [*kept, (fault, when, effect)]
        return fault


def _refuse(code: StatusCode, message: str = INJECTED, reason: str = "") -> None:
    raise Refusal(code, message, reason)
