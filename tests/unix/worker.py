"""A bus in a process of its own, driven by `actors.Process`."""

import asyncio
import json
import os
import signal
import sys

from gcp_pubsub import RetryPolicy, UnixSocketPubSub


def say(message):
    print(json.dumps(message), flush=True)


async def note(event):
    say({"id": event.id, "data": event.data, "extra": dict(event.extra)})


async def hang(event):
    await note(event)
    await asyncio.Future()


async def die_of_poison(event):
    if event.data == "poison":
        os.kill(os.getpid(), signal.SIGKILL)
    await asyncio.sleep(0.02)
    await note(event)


CALLBACKS = {"note": note, "hang": hang, "die": die_of_poison}


async def main():
    commands = asyncio.StreamReader()
    await asyncio.get_running_loop().connect_read_pipe(lambda: asyncio.StreamReaderProtocol(commands), sys.stdin)
    options = json.loads(os.environ.get("BUS_OPTIONS", "{}"))
    async with UnixSocketPubSub(sys.argv[1], on_error=lambda error: say(type(error).__name__), **options) as bus:
        async for line in commands:
            command = json.loads(line)
            topic, group = command["topic"], command.get("group")
            match command["action"]:
                case "subscribe":
                    callback = hang if command.get("hang") else CALLBACKS[command.get("callback", "note")]
                    await bus.subscribe(topic, callback, group=group, retry=RetryPolicy(3))
                case "publish":
                    await bus.publish(topic, {"type": "step", "run_id": "run", "data": command["data"]})
                case "close":
                    await bus.aclose()
                case "init":
                    await bus.init(topic, group)
                case "fork" if os.fork() == 0:
                    os.close(sys.stdout.fileno())
                    with open(command["fifo"]) as fifo:  # noqa: PTH123 - lives until the test opens the other end
                        fifo.read()
                    os._exit(0)
            say("done")


if __name__ == "__main__":
    asyncio.run(main())
