"""The example in README.md that reads a team's own subscription, run as it stands."""

import subprocess
import sys
from contextlib import ExitStack

from tests.push.test_existing_topics import Team
from tests.test_docs import blocks_of


def test_the_existing_topic_is_read(pubsub_emulator, monkeypatch):
    monkeypatch.setenv("PUBSUB_EMULATOR_HOST", pubsub_emulator.host)
    (code,) = [code for owner, code in blocks_of("README.md") if owner]
    with ExitStack() as stack:
        team = Team(stack)
        team.provide("uploads", "thumbnails")
        team.publish("uploads", b'{"size": "7"}', {"objectId": "cat.png"})
        command = [sys.executable, "-u", "-c", code.replace("my-project", team.project)]
        worker = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        stack.callback(worker.terminate)
        assert worker.stdout.readline() == "resizing cat.png 7\n"
