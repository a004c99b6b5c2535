"""The recipe of docs/workflows.md that takes a server. The others run with the manual's examples."""

import asyncio
import uuid

import httpx

from gcp_pubsub import connect
from tests.push.support import Uvicorn
from tests.support.waiting import until
from tests.test_docs import blocks_of

SLOW_REQUEST = """
@app.get("/")
async def slow():
    print("request began")
    while bus.health().subscriptions[0].state != "paused":
        await asyncio.sleep(0.01)
    await bus.publish("jobs", {"type": "step", "run_id": "42", "data": "late"})
    await asyncio.sleep(0.3)  # time enough for a bus that still took work to handle it
    return bus.health().ok
"""


async def test_after_sigterm_an_open_request_finishes_and_its_event_is_left_for_the_next_worker(tmp_path, redis_url):
    [code] = [code for owner, code in blocks_of("docs/workflows.md") if owner]
    (tmp_path / "app.py").write_text(code + SLOW_REQUEST)
    url = f"{redis_url}?key_prefix={uuid.uuid4().hex}"
    with Uvicorn(tmp_path) as server:
        server.start("app:app", cwd=tmp_path, PUBSUB_URL=url)
        async with connect(url) as bus, httpx.AsyncClient(trust_env=False, timeout=60) as client:
            request = asyncio.create_task(client.get(server.url))
            await bus.publish("jobs", {"type": "step", "run_id": "42", "data": "early"})
            await until(lambda: server.said("request began") and server.said("handled early"), timeout=60)
            server.process.terminate()
            assert (await request).json() is True
            await until(lambda: server.said("Application shutdown complete"))
            assert "handled late" not in server.log
            async with bus.stream("jobs", group="workers") as events:
                assert (await anext(events)).data == "late"
