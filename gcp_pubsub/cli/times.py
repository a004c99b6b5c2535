"""Durations and times as people type them. What could mean two things is refused, with the reason."""

import contextlib
import re
import unicodedata
from datetime import UTC, datetime, timedelta
from typing import Literal

import msgspec

from ..errors import ConfigurationError

Position = datetime | Literal["earliest", "latest"]

_UNITS = {
    name: seconds
    for seconds, names in {
        0.001: "ms msec millisecond milliseconds",
        1: "s sec secs second seconds",
        60: "m min mins minute minutes",
        3600: "h hr hrs hour hours",
        86_400: "d day days",
        604_800: "w wk week weeks",
    }.items()
    for name in names.split()
}
_NUMBER = r"(?:[0-9]+(?:[.,][0-9]+)?|\.[0-9]+)"
_PART = re.compile(rf"({_NUMBER}) ?([a-z]+)(?:,? (?:and )?)?", re.IGNORECASE)
_DURATION = re.compile(f"(?:{_PART.pattern})+", re.IGNORECASE)
_LONGEST = 100
"""In characters. No time is longer, and an error repeats what was typed."""


def duration(flag: str, typed: str, *, bare: float) -> float:
    """Return the seconds in `90s`, `1h30m`, `2 days` or `PT2H`. A number alone counts `bare` seconds each."""
    text = _tidy(flag, typed).removeprefix("in ").removeprefix("+")
    with contextlib.suppress(ValueError):
        if 0 <= float(text) * bare < float("inf"):
            return float(text) * bare
    seconds = _number(flag, text, text) * bare if re.fullmatch(_NUMBER, text) else _seconds(flag, text)
    if seconds is None:
        raise ConfigurationError(f"{flag} takes a duration of 0 or more, such as 90s, 1h30m or 2d, not {text!r}.")
    return seconds


def position(flag: str, typed: str, now: datetime) -> Position:
    """Return `earliest`, `latest`, or the past moment that an ISO time or a duration such as `2h` names."""
    text = _tidy(flag, typed)
    if text.lower() in ("earliest", "latest", "now"):
        return "earliest" if text.lower() == "earliest" else "latest"
    if re.fullmatch(_NUMBER, text):
        raise _ambiguous(flag, text, "it has no unit. Write a duration such as 2h, or an ISO time")
    seconds = _seconds(flag, re.sub(r"^-| ago$", "", text, flags=re.IGNORECASE))
    try:
        moment = (_moment(flag, text) if seconds is None else now - timedelta(seconds=seconds)).astimezone(UTC)
    except OverflowError:
        raise ConfigurationError(f"{flag} {text!r} is too far from now. Write earliest or latest.") from None
    if moment > now:
        raise ConfigurationError(f"{flag} {text!r} is in the future: it is {stamp(now)}. To drop all, write latest.")
    return moment


def stamp(moment: datetime) -> str:
    """Return a time to the second, in a form that `position` reads."""
    return moment.astimezone(UTC).isoformat(timespec="seconds").replace("+00:00", "Z")


def spelled(seconds: float) -> str:
    """Return a duration in its two largest units, such as `1h 30m`."""
    if seconds < 60:
        return f"{seconds:.3g}s"
    minutes, seconds = divmod(round(seconds), 60)
    parts = {"d": minutes // 1440, "h": minutes // 60 % 24, "m": minutes % 60, "s": seconds}
    return " ".join([f"{count}{unit}" for unit, count in parts.items() if count][:2])


def _tidy(flag: str, typed: str) -> str:
    if len(typed) > _LONGEST:
        raise ConfigurationError(f"{flag} takes at most {_LONGEST} characters.")
    return " ".join(unicodedata.normalize("NFKC", typed).replace("\N{MINUS SIGN}", "-").split())


def _seconds(flag: str, text: str) -> float | None:
    """Return `None` for what is not shaped like a duration."""
    if re.fullmatch(r"[0-9]+(:[0-9]{2}){1,2}", text):
        raise _ambiguous(flag, text, "it could be a time of day or a duration. Write units, such as 1h30m")
    if text.upper().startswith("P"):
        with contextlib.suppress(msgspec.ValidationError):
            return msgspec.convert(text.upper(), timedelta).total_seconds()
    text = re.sub(r"^an? ", "1 ", text, flags=re.IGNORECASE)
    if not _DURATION.fullmatch(text):
        return None
    parts = _PART.findall(text)
    total = 0.0
    for number, unit in parts:
        if unit == "M" and len(parts) == 1:
            raise _ambiguous(flag, text, f"M could be minutes or months. Write {number}min, or days")
        if re.fullmatch(r"mo|mon|months?|y|yrs?|years?", unit.lower()):
            raise _ambiguous(flag, text, "months and years differ in length. Write days, such as 30d")
        if unit.lower() not in _UNITS:
            return None
        total += _number(flag, text, number) * _UNITS[unit.lower()]
    return total


def _number(flag: str, text: str, number: str) -> float:
    if re.fullmatch(r"[1-9][0-9]{0,2},[0-9]{3}", number):
        raise _ambiguous(flag, text, "its comma could mark thousands or decimals. Leave it out, or write a point")
    return float(number.replace(",", "."))


def _moment(flag: str, text: str) -> datetime:
    if re.match(r"[0-9]{1,2}([./-])[0-9]{1,2}\1[0-9]{2}", text):
        raise _ambiguous(flag, text, "the day or the month could be first. Write the year first, as 2026-03-01T14:00Z")
    iso = re.sub(r" ?(UTC|GMT)$", "Z", text.upper().replace("/", "-"))
    iso = re.sub(r" ?(?:UTC|GMT)?(?<![0-9]{4})([+-][0-9:]+|Z)$", r"\1", iso)
    try:
        moment = datetime.fromisoformat(iso)
    except ValueError:
        raise ConfigurationError(
            f"{flag} takes earliest, latest, a time such as 2026-03-01T14:00Z or 2026-03-01T15:00+01:00, "
            f"or how long ago, such as 2h or 1h30m, not {text!r}."
        ) from None
    if moment.tzinfo is None:
        utc, local = stamp(moment.replace(tzinfo=UTC)), moment.astimezone().isoformat(timespec="seconds")
        here = "" if local.endswith("+00:00") else f", or {local} for this machine's time"
        raise _ambiguous(flag, text, f"it has no time zone. Write {utc} for UTC{here}")
    return moment


def _ambiguous(flag: str, text: str, reason: str) -> ConfigurationError:
    return ConfigurationError(f"{flag} {text!r} is ambiguous: {reason}.")
