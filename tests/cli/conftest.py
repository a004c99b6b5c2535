import asyncio
import json
import os
import pty
import secrets
import signal
import sys
import tempfile
import termios
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import pytest

COMMAND = str(Path(sys.executable).with_name("gcp-pubsub"))
PROJECT = "projects/shop"


@dataclass
class Result:
    status: int
    out: str
    err: str

    @property
    def records(self):
        return [json.loads(line) for line in self.out.splitlines()]

    def failure(self, status=1):
        """Return the error, having checked its status and that it is short."""
        assert self.status == status, self
        assert 1 <= len(self.err.splitlines()) <= 2, self
        assert "Traceback" not in self.err
        return self.err


class Command:
    """Runs `gcp-pubsub` as a process. `await cli(...)` waits for it; `await cli.start(...)` does not."""

    def __init__(self, folder):
        self.folder = folder
        self.processes = []

    async def __call__(self, *args, input=b"", **options):
        return await self.finish(await self.start(*args, **options), input)

    async def start(self, *args, url=None, env=None, program=(COMMAND,), **options):
        environment = {**os.environ, "PUBSUB_URL": url or "", **(env or {})}
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), asyncio.subprocess.PIPE) | options
        process = await asyncio.create_subprocess_exec(
            *program, *map(str, args), env=environment, cwd=self.folder, process_group=0, **pipes
        )
        self.processes.append(process)
        return process

    async def on_terminal(self, *args, answer=b"", **options):
        """Run on a terminal of 80 columns, where `answer` is typed. `out` is all that the terminal shows."""
        screen, terminal = pty.openpty()
        try:
            termios.tcsetwinsize(terminal, (24, 80))
            os.write(screen, answer)
            result = await self(*args, stdin=terminal, stdout=terminal, stderr=terminal, input=None, **options)
            return Result(result.status, shown_on(screen).decode(), "")
        finally:
            os.close(screen)
            os.close(terminal)

    async def tail(self, *args, **options):
        process = await self.start("tail", *args, **options)
        assert (await process.stderr.readline()).startswith(b"Watching")
        return process

    @staticmethod
    async def finish(process, input=b""):
        out, err = await process.communicate(input)
        return Result(process.returncode, (out or b"").decode(), (err or b"").decode())

    async def stop(self, process, cause=signal.SIGINT):
        """Signal the whole process group, as a terminal does."""
        os.killpg(process.pid, cause)
        return await self.finish(process)


def shown_on(screen):
    """Return all that a terminal has shown. One read may bring only a part of it."""
    os.set_blocking(screen, False)
    with open(screen, "rb", buffering=0, closefd=False) as source:
        return source.readall() or b""


def patched(code):
    """Return a `program` that is the command after `code` has run."""
    return sys.executable, "-c", f"{code}\nimport sys, gcp_pubsub.cli\nsys.exit(gcp_pubsub.cli.main())"


@pytest.fixture
async def cli(tmp_path):
    command = Command(tmp_path)
    yield command
    for process in command.processes:
        if process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            await process.communicate()


@pytest.fixture
def gcp_url(pubsub_emulator):
    return f"gcp://cli-{secrets.token_hex(6)}?emulator_host={pubsub_emulator.host}"


@pytest.fixture
def own_redis_url(redis_url):
    return f"{redis_url}?key_prefix=cli-{secrets.token_hex(6)}"


@pytest.fixture
def unix_url():
    with tempfile.TemporaryDirectory() as folder:  # pytest's own are too long for a socket's path
        yield f"unix://{folder}/bus.sock"


@pytest.fixture(params=["own_redis_url", "unix_url"])
def url(request):
    """The quick backends. test_manual.py runs the same commands on the emulator."""
    return request.getfixturevalue(request.param)


@pytest.fixture
def double_url(service):
    return f"gcp://shop?emulator_host={service.host}"
