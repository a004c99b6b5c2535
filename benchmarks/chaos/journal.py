"""A file to which every worker appends the steps that it completes, so that it shows one order for them all."""

import os
import struct
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

_RECORD = struct.Struct("<II?f")

Record = tuple[int, int, bool, float]
"""The run, the step, whether it was delayed, and if so how many seconds late it started."""


class Writer:
    def __init__(self, path: Path) -> None:
        self._file = os.open(path, os.O_WRONLY | os.O_APPEND)

    def note(self, run: int, step: int, late: float | None) -> None:
        record = _RECORD.pack(run, step, late is not None, late or 0)
        os.write(self._file, record)  # unbuffered, so that kill -9 cannot lose it


class Tally:
    """What the journal shows so far."""

    def __init__(self) -> None:
        self.completed = self.duplicated = self.early = 0
        self.out_of_order = 0
        """Steps first completed before the step ahead of them. Delayed steps have no order."""
        self.lateness: list[float] = []
        """Of each delayed step's first completion."""
        self._done: defaultdict[int, int] = defaultdict(int)
        """By run, a bit for each step."""
        self._offset = 0

    def read(self, path: Path) -> None:
        """Add what has been written since the last call."""
        with path.open("rb") as file:
            file.seek(self._offset)
            news = file.read()
        whole = len(news) - len(news) % _RECORD.size
        self._offset += whole
        self.add(_RECORD.iter_unpack(news[:whole]))

    def add(self, records: Iterable[Record]) -> None:
        for run, step, delayed, late in records:
            self.early += late < 0
            if self._done[run] >> step & 1:
                self.duplicated += 1
                continue
            self._done[run] |= 1 << step
            self.completed += 1
            if delayed:
                self.lateness.append(late)
            elif step > 0 and not self._done[run] >> (step - 1) & 1:
                self.out_of_order += 1

    def problems(self, expected: int) -> list[str]:
        counts = {"lost": expected - self.completed, "out of order": self.out_of_order, "early": self.early}
        return [f"{count:,} events were {what}" for what, count in counts.items() if count]
