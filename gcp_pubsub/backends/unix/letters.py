"""A group's dead letters."""

import uuid
from collections.abc import Callable, Iterator

from msgspec.structs import replace

from ...errors import PubSubError
from ...runtime.quota import Quota
from .frames import Frame


class Letters:
    """Each is the frame that parked it."""

    def __init__(self, quota: Quota) -> None:
        self._letters: dict[str | None, Frame] = {}
        self._quota = quota

    def __iter__(self) -> Iterator[Frame]:
        return iter(self._letters.values())

    def __len__(self) -> int:
        return len(self._letters)

    def add(self, letter: Frame) -> None:
        """Keep a letter, once, or raise."""
        if (namesake := self._letters.get(letter.key)) is not None:
            if namesake.has_message_of(letter):
                return
            letter = replace(letter, key=uuid.uuid4().hex)
        if self._quota.full and not letter.accepted:
            raise PubSubError("The group's dead letters are at their cap. Redrive or discard some.")
        self._letters[letter.key] = letter
        self._quota.add(len(letter.event))

    def take(self, chosen: Callable[[Frame], object]) -> Iterator[Frame]:
        """Give up the chosen ones, oldest first, each as it is yielded."""
        for letter in filter(chosen, list(self)):
            del self._letters[letter.key]
            self._quota.remove(len(letter.event))
            yield letter
