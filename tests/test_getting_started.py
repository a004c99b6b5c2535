"""The programs of the first page, each in its own process, as a reader runs them."""

import re
import subprocess
import sys
import uuid
from contextlib import contextmanager, suppress

import httpx
import pytest

from gcp_pubsub import connect
from tests.support.servers import free_port
from tests.support.waiting import block_until, catches_sigterm, until
from tests.test_docs import blocks_of


@pytest.fixture
def project(tmp_path, monkeypatch, pubsub_emulator):
    """Saves the page's programs in the working folder, under a project of this test's own."""
    name = f"project-{uuid.uuid4().hex[:8]}"
    monkeypatch.setenv("PUBSUB_EMULATOR_HOST", pubsub_emulator.host)
    monkeypatch.chdir(tmp_path)
    for _, code in blocks_of("docs/getting-started.md"):
        if named := re.match(r"# (\w+\.py)\n", code):
            (tmp_path / named[1]).write_text(code.replace("my-project", name))
    return name


@contextmanager
def running(*arguments):
    with subprocess.Popen([sys.executable, *arguments]) as process:
        try:
            yield process
        finally:
            process.kill()


def test_the_worker_answers_and_ends_cleanly_on_sigterm(project):
    with running("worker.py") as worker:
        assert subprocess.check_output([sys.executable, "start.py"], text=True, timeout=60) == "42\n"
        block_until(lambda: catches_sigterm(worker))
        worker.terminate()
        assert worker.wait(timeout=20) == 0


async def test_the_web_service_publishes(project, monkeypatch):
    monkeypatch.setenv("PUBSUB_URL", f"gcp://{project}")
    port = free_port()

    async def healthy():
        with suppress(httpx.TransportError):
            return (await client.get("/healthz")).is_success

    with running("-m", "uvicorn", "app:app", "--port", str(port)):
        async with httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}", trust_env=False) as client:
            await until(healthy, timeout=60)
            response = await client.post("/runs/r1", params={"number": 21})
    async with connect(f"gcp://{project}") as bus, bus.stream("workflows", group="workers") as events:
        event = await anext(events)
    assert (response.status_code, event.id, event.data) == (202, response.json(), 21)
