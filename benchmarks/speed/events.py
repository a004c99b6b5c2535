"""The events that every contender moves, and the check that all of them arrived."""

import random
import string
import uuid
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Any

import msgspec

from benchmarks.speed.works import Work

TYPE = "workflow.step.end"


class WireEvent(msgspec.Struct, rename="camel"):
    type: str
    run_id: str
    data: dict[str, Any]
    id: str
    created_at: datetime


encode = msgspec.json.Encoder().encode
decode = msgspec.json.Decoder(WireEvent).decode


class CheckError(Exception):
    """A contender did not do the work."""


class Events:
    """Numbered events of 0.3 to 1 kB, or of 100 kB. The number decides the run and the body."""

    def __init__(self, work: Work) -> None:
        self.run_ids = [f"run-{run:032}" for run in range(min(work.runs or 100, work.warm_up("node") + work.events))]
        self.bodies = [_body(207, 440)] if work.large else [_body(items, 50) for items in range(1, 9)]
        self._ordered = bool(work.runs)

    def run_id(self, number: int) -> str:
        return self.run_ids[number % len(self.run_ids)]

    def key(self, number: int) -> str:
        return self.run_id(number) if self._ordered else ""

    def data(self, number: int) -> dict[str, Any]:
        return {"number": number, "result": self.bodies[number % len(self.bodies)]}

    def encoded(self, number: int) -> bytes:
        return encode(WireEvent(TYPE, self.run_id(number), self.data(number), str(uuid.uuid4()), datetime.now(UTC)))

    def number_of(self, encoded: bytes, key: str) -> int:
        """Returns a published event's number, once its content and ordering key prove right."""
        event = decode(encoded)
        number: int = event.data["number"]
        if (event.type, event.run_id, event.data) != (TYPE, self.run_id(number), self.data(number)):
            raise CheckError(f"event {number} arrived changed")
        if key != self.key(number):
            raise CheckError(f"event {number} has the ordering key {key!r}, not {self.key(number)!r}")
        return number


def _body(items: int, note_length: int) -> dict[str, Any]:
    letters = random.Random(items)
    notes = ["".join(letters.choices(string.ascii_lowercase + " ", k=note_length)) for _ in range(items)]
    return {
        "status": "success",
        "items": [{"sku": f"sku-{n:04}", "price": 9.5 + n, "note": note} for n, note in enumerate(notes)],
    }


def check_arrivals(arrived: Iterable[int], expected: range, runs: int) -> None:
    """Raises unless exactly the expected events arrived, each run's in order."""
    numbers = list(arrived)
    if sorted(numbers) != list(expected):
        missing = len(set(expected) - set(numbers))
        raise CheckError(f"{len(numbers)} events arrived for {len(expected)} expected, and {missing} are missing")
    if runs:
        latest: dict[int, int] = {}
        for number in numbers:
            if number < latest.get(number % runs, 0):
                raise CheckError(f"event {number} arrived after a later one of its run")
            latest[number % runs] = number
