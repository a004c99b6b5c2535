"""The Lua scripts in `lua/`. Each makes one step of the bus atomic, and is safe to repeat."""

from importlib.resources import files

from .client import Script


def _load(*parts: str, flags: str = "allow-oom") -> Script:
    """By default a script runs when Redis is full too, so that workers can drain it."""
    sources = [(files(__package__) / "lua" / f"{part}.lua").read_text() for part in parts]
    return Script("\n".join([f"#!lua flags={flags}", *sources]))


PUBLISH = _load("topic", "timers", "repeats", "publish", flags="")
SHORTEN = _load("topic", "shorten")
READ = _load("topic", "timers", "holes", "read")
LOCATE = _load("topic", "holes", "locate", flags="no-writes")
POLL = _load("poll", flags="no-writes")
DROP = _load("topic", "holes", "drop")
CLEAR = _load("topic", "clear")
INIT = _load("topic", "init")
JOIN = _load("topic", "group", "join")
SEEK = _load("topic", "holes", "seek")
PEEK = _load("topic", "peek", flags="no-writes")
FETCH = _load("topic", "timers", "holes", "group", "upkeep", "fetch")
SETTLE = _load("topic", "holes", "group", "settle")
LETTERS = _load("topic", "letters")
LEASE = _load("lease")

CACHE_APPEND = _load("cache/log", "cache/append", flags="")
CACHE_READ = _load("cache/log", "cache/read", flags="no-writes")
CACHE_REMOVE = _load("cache/log", "cache/remove")
CACHE_SHORTEN = _load("cache/log", "cache/shorten")
CACHE_CLEAR = Script("return redis.call('UNLINK', unpack(KEYS))")
