"""Real servers on loopback."""

import socket
import subprocess
import tempfile
from pathlib import Path

from tests.support import tools
from tests.support.waiting import block_until


def free_port():
    """Return a port that Linux gives to nobody else for a minute. A server that sets SO_REUSEADDR can bind it."""
    with socket.create_server(("127.0.0.1", 0)) as probe, socket.create_connection(probe.getsockname()):
        probe.accept()[0].close()  # the side that closes first lingers in TIME_WAIT
        return probe.getsockname()[1]


class RedisServer:
    """A redis-server at `.url`: `with RedisServer("--maxmemory", "2mb") as server`.

    It keeps its port across `stop`, `start` and `restart`, and its data too if `persistent`. With `cluster` it is a
    one-node cluster that owns every slot. Without redis-server the test skips, or fails in CI.
    """

    def __init__(self, *args, persistent=False, cluster=False):
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        self.process = None
        self._cluster = cluster
        self._command = [tools.require(tools.redis_server), "--bind", "127.0.0.1", "--port", str(self.port)]
        self._command += ["--save", ""]
        if persistent:
            self._command += ["--appendonly", "yes", "--appendfsync", "always"]
        if cluster:
            # The default, port + 10000, may be taken or past 65535.
            self._command += ["--cluster-enabled", "yes", "--cluster-port", str(free_port())]
            self._command += ["--cluster-announce-ip", "127.0.0.1"]
        self._command += map(str, args)

    def __enter__(self):
        self._folder = tempfile.TemporaryDirectory(prefix="redis-")
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exc_info):
        self.stop()
        self._folder.cleanup()

    def start(self):
        """Return once the server has loaded its data and takes commands."""
        log = Path(self._folder.name, "log")
        with log.open("w") as output:
            self.process = subprocess.Popen(self._command, cwd=self._folder.name, stdout=output, stderr=output)

        def ready():
            assert self.process.poll() is None, f"redis-server exited:\n{log.read_text()}"
            return "Ready to accept connections" in log.read_text()

        block_until(ready)
        if self._cluster:
            self._send("CLUSTER ADDSLOTSRANGE 0 16383")
            block_until(lambda: "cluster_state:ok" in self._send("CLUSTER INFO"))

    def stop(self):
        """Kill the server, as a crash would."""
        if self.process is not None:
            self.process.kill()
            self.process.wait()

    def restart(self):
        self.stop()
        self.start()

    def _send(self, command):
        with socket.create_connection(("127.0.0.1", self.port), timeout=20) as connection:
            connection.sendall(f"{command}\r\n".encode())
            return connection.recv(65536).decode()
