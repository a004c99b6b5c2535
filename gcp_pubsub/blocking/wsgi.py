"""The push app for WSGI servers. The ASGI app does all the work, and this carries requests to it."""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Iterable, MutableMapping
from functools import partial
from http import HTTPStatus
from typing import Any
from wsgiref.types import StartResponse, WSGIEnvironment

from .session import Session

Message = MutableMapping[str, Any]
App = Callable[[Message, Callable[[], Awaitable[Message]], Callable[[Message], Awaitable[None]]], Awaitable[None]]

CHUNK = 2**20


class _Exchange:
    """One request on the loop. It stops whenever it wants more of the body, which only the server's thread can read."""

    def __init__(self, app: App, scope: Message) -> None:
        self.response: list[Message] = []
        self._start = partial(app, scope, self._receive, self._send)
        self._task: asyncio.Future[None] | None = None
        self._wants_body = asyncio.Event()
        self._parts: asyncio.Queue[Message] = asyncio.Queue()

    async def advance(self, part: Message | None) -> bool:
        """Begin, or pass a part of the body on. Return whether another is wanted."""
        self._wants_body.clear()
        if part is not None:
            self._parts.put_nowait(part)
        if self._task is None:
            self._task = asyncio.ensure_future(self._start())
            self._task.add_done_callback(lambda _: self._wants_body.set())
        if not self._task.done():
            await self._wants_body.wait()
        if self._task.done():
            self._task.result()
        return not self._task.done()

    def cancel(self) -> None:
        if self._task is not None:
            self._task.cancel()

    async def _receive(self) -> Message:
        self._wants_body.set()
        return await self._parts.get()

    async def _send(self, message: Message) -> None:
        self.response.append(message)


class _Body:
    def __init__(self, environ: WSGIEnvironment) -> None:
        self._input = environ["wsgi.input"]
        declared = str(environ.get("CONTENT_LENGTH") or "").strip()
        self._left: int | None = None if environ.get("wsgi.input_terminated") else 0
        """None if the stream ends by itself. Reading past the length of one that does not would hang."""
        if declared.isdecimal() and len(declared) < 20:
            self._left = int(declared)

    def read(self) -> Message:
        try:
            chunk = self._input.read(CHUNK if self._left is None else min(CHUNK, self._left))
        except OSError:
            return {"type": "http.disconnect"}
        if self._left is None:
            return {"type": "http.request", "body": chunk, "more_body": bool(chunk)}
        if self._left and not chunk:
            return {"type": "http.disconnect"}
        self._left -= len(chunk)
        return {"type": "http.request", "body": chunk, "more_body": self._left > 0}


class WsgiApp:
    """Answers 204 once an event is acked, and anything else to have it sent again.

    `prepare(session)` returns the ASGI app. It is called in each process, before that serves its first request.
    """

    def __init__(self, session: Callable[[], Session], prepare: Callable[[Session], App]) -> None:
        self._session = session
        self._prepare = prepare
        self._apps: dict[Session, App] = {}
        self._turns: dict[Session, threading.Lock] = {}

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        session = self._session()
        exchange, body, part = _Exchange(self._app(session), _scope(environ)), _Body(environ), None
        try:
            while session.call(partial(exchange.advance, part)):
                part = body.read()
        except BaseException:
            session.portal.post(exchange.cancel)
            raise
        start, *parts = exchange.response
        headers = [(name.decode("latin-1"), value.decode("latin-1")) for name, value in start["headers"]]
        start_response(f"{start['status']} {HTTPStatus(start['status']).phrase}", headers)
        return [part.get("body", b"") for part in parts]

    def _app(self, session: Session) -> App:
        if session not in self._apps:
            with self._turns.setdefault(session, threading.Lock()):  # one for each process, as a fork may copy it held
                if session not in self._apps:
                    self._apps[session] = self._prepare(session)
        return self._apps[session]


def _scope(environ: WSGIEnvironment) -> Message:
    headers = [
        (name.removeprefix("HTTP_").replace("_", "-").lower().encode("latin-1"), value.encode("latin-1"))
        for name, value in environ.items()
        if name.startswith("HTTP_") or (name in ("CONTENT_TYPE", "CONTENT_LENGTH") and value)
    ]
    return {
        "type": "http",
        "asgi": {"version": "3.0"},
        "method": environ["REQUEST_METHOD"],
        "path": environ.get("PATH_INFO", ""),
        "query_string": environ.get("QUERY_STRING", "").encode("latin-1"),
        "headers": headers,
    }
