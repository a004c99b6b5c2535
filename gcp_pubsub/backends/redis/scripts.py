"""The Lua scripts in `lua/`. Each makes one step of the bus atomic, and is safe to repeat."""

from importlib.resources import files

from .client import Script


def _load(*parts: str, flags: str = "allow-oom") -> Script:
    """By default a script runs when Redis is full too, so that workers can drain it."""
    sources = [(files(__package__) / "lua" / f"{part}.lua").read_text() for part in parts]
    return Script("\n".join([f"#!lua flags={flags}", *sources]))


PUBLISH = _load("topic", "publish", flags="")
READ = _load("topic", "read")
LOCATE = _load("topic", "locate", flags="no-writes")
POLL = _load("poll", flags="no-writes")
JOIN = _load("topic", "join")
CLEAR = _load("topic", "clear")
LETTERS = _load("topic", "letters")
FETCH = _load("topic", "group", "fetch")
SETTLE = _load("topic", "group", "settle")
