"""Events as Mastra's socket carries them: JSON in which `{"__m_codec__": tag, "v": …}` stands for a richer value."""

import re
from contextlib import suppress
from typing import Any

import msgspec

from ... import codec
from ...errors import InvalidEventError

TAG = "__m_codec__"

ESCAPED = "gcpPubsubEscaped"
"""An event's key that says it has data which looks tagged. Its value is escaped like that data.

A Node broker undoes every escape, this one included. So a bare value says that the rest must be taken as it stands.
"""

ONLY_GROUP = "gcpPubsubGroup"
"""An event's key that names the one group it is for, where the broker cannot be told."""

_TAG_BYTES = TAG.encode()
_CREATED_AT = re.compile(rb',"createdAt":("[^"]*")')
_TAGGED_CREATED_AT = re.compile(rb'"createdAt":\{"__m_codec__":"Date","v":("[^"\\]*")\}')
_FLAGS = re.compile("[dgimsuvy]*")
_UNDEFINED = object()


def write(payload: bytes) -> bytes:
    """Turn the result of `Event.to_json` into the socket's form, on one line."""
    if _TAG_BYTES in payload:
        escaped = _escape(codec.decode(payload)) | {ESCAPED: _disguise("yes")}
        payload = msgspec.json.encode(escaped)
    return _CREATED_AT.sub(rb',"createdAt":{"__m_codec__":"Date","v":\1}', payload, count=1).replace(b"\n", b" ")


def read(raw: bytes) -> tuple[bytes, str | None]:
    """Return the event as plain JSON, and the one group it is for, if any. What is no event comes back as it is."""
    plain = _TAGGED_CREATED_AT.sub(rb'"createdAt":\1', raw, count=1)
    if _TAG_BYTES not in plain and b'"gcpPubsub' not in plain:
        return plain, None
    with suppress(InvalidEventError, RecursionError):
        if type(body := codec.decode(plain)) is dict:
            only_group = body.pop(ONLY_GROUP, None)
            literal = type(body.pop(ESCAPED, None)) is str
            return msgspec.json.encode(body if literal else untag(body)), only_group if type(
                only_group
            ) is str else None
    return raw, None


def for_group(raw: bytes, group: str) -> bytes | None:
    """Return an event that has arrived, fit to be published again for that group alone. `None` if it is no event."""
    with suppress(InvalidEventError, RecursionError):
        if type(body := codec.decode(raw)) is dict:
            if type(body.get(ESCAPED)) is str:
                body = codec.decode(write(read(raw)[0]))
            return msgspec.json.encode(body | {ONLY_GROUP: group})
    return None


def untag(value: Any) -> Any:
    """Return the JSON form of a decoded value. `Undefined` is absent from an object, and `None` anywhere else."""
    plain = _untag(value)
    return None if plain is _UNDEFINED else plain


def _untag(value: Any) -> Any:
    if type(value) is list:
        return [untag(item) for item in value]
    if type(value) is not dict:
        return value
    if TAG in value:
        match value[TAG], value.get("v"):
            case "Undefined", _:
                return _UNDEFINED
            case "Date" | "URL", str(text):
                return text
            case "BigInt", str(digits):
                with suppress(ValueError):
                    return int(digits)
            case "RegExp", {"source": str(source), "flags": str(flags)} if _FLAGS.fullmatch(flags):
                return {"source": source, "flags": flags}
            case "Map", list(pairs) if all(type(pair) is list and len(pair) == 2 for pair in pairs):
                pairs = untag(pairs)
                return dict(pairs) if all(type(key) is str for key, _ in pairs) else pairs
            case ("Set", list(inner)) | ("Error", dict(inner)):
                return _untag(inner)
            case "Class", inner if type(value.get("n")) is str:
                return _untag(inner)
    return {key: plain for key, item in value.items() if (plain := _untag(item)) is not _UNDEFINED}


def _has_tag(value: Any) -> bool:
    return type(value) is dict and TAG in value


def _escape(value: Any) -> Any:
    if type(value) is list:
        return [_escape(item) for item in value]
    if type(value) is dict:
        return {key: _disguise(v) if key == TAG and type(v) is str else _escape(v) for key, v in value.items()}
    return value


def _disguise(text: str) -> dict[str, str]:
    """Only a string counts as a tag, and an instance of an unknown class is read as its content."""
    return {TAG: "Class", "n": "gcp_pubsub", "v": text}
