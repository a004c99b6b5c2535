"""The subscription filter language."""

import json
import re
from collections import deque
from collections.abc import Callable, Mapping

from .wire import Violation

Filter = Callable[[Mapping[str, str]], bool]

_STRING = r'"(?:[^"\\]|\\.)*"'
_WORD = r"[A-Za-z0-9_][A-Za-z0-9_-]*"
_TOKEN = re.compile(rf"{_STRING}|{_WORD}|!=|\S")


def compile_filter(text: str) -> Filter:
    """Returns a test of a message's attributes, or raises `Violation`."""
    tokens = deque(_TOKEN.findall(text))
    if not tokens:
        return lambda attributes: True
    try:
        matches = _expression(tokens)
        if tokens:
            raise ValueError(f"unexpected {tokens[0]}")
    except (IndexError, ValueError) as error:
        raise Violation(f"Invalid filter expression {text!r}: {error}.") from error
    return matches


def _expression(tokens) -> Filter:
    terms = [_term(tokens)]
    # AND and OR cannot be mixed without parentheses: the other one is left over, and refused by the caller.
    operator = "OR" if tokens and tokens[0] == "OR" else "AND"
    while _skip(tokens, operator):
        terms.append(_term(tokens))
    combine = any if operator == "OR" else all
    return lambda attributes: combine(term(attributes) for term in terms)


def _term(tokens) -> Filter:
    if _skip(tokens, "NOT") or _skip(tokens, "-"):
        negated = _term(tokens)
        return lambda attributes: not negated(attributes)
    if _skip(tokens, "("):
        inner = _expression(tokens)
        _expect(tokens, ")")
        return inner
    if _skip(tokens, "hasPrefix"):
        _expect(tokens, "(", "attributes", ".")
        key = _key(tokens)
        _expect(tokens, ",")
        prefix = _string(tokens)
        _expect(tokens, ")")
        return lambda attributes: key in attributes and attributes[key].startswith(prefix)
    _expect(tokens, "attributes")
    if _skip(tokens, ":"):
        key = _key(tokens)
        return lambda attributes: key in attributes
    _expect(tokens, ".")
    key = _key(tokens)
    equal = not _skip(tokens, "!=")
    if equal:
        _expect(tokens, "=")
    value = _string(tokens)
    return lambda attributes: (attributes.get(key) == value) == equal


def _key(tokens) -> str:
    return tokens.popleft() if re.fullmatch(_WORD, tokens[0]) else _string(tokens)


def _string(tokens) -> str:
    if not re.fullmatch(_STRING, tokens[0]):
        raise ValueError(f"expected a string, not {tokens[0]}")
    return json.loads(tokens.popleft())


def _skip(tokens, token: str) -> bool:
    found = bool(tokens) and tokens[0] == token
    if found:
        tokens.popleft()
    return found


def _expect(tokens, *expected: str) -> None:
    for token in expected:
        if not _skip(tokens, token):
            raise ValueError(f"expected {token}")
