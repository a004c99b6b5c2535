"""What only some trials may see, installed on first use: Node's Pub/Sub client, and hiredis."""

import importlib.metadata
import json
import subprocess
import sys
from pathlib import Path

from tests.support import tools

NODE_CLIENT = "@google-cloud/pubsub"
NODE_MODULES = tools.TOOLS / "bench-node" / "node_modules"
MANIFEST = NODE_MODULES / NODE_CLIENT / "package.json"
# Apart from the environment, because redis-py uses it wherever it can be imported.
HIREDIS = tools.TOOLS / f"bench-hiredis-{sys.implementation.cache_tag}"


def node_command() -> list[str]:
    if not MANIFEST.exists():
        tools.install_from_npm(NODE_MODULES.parent, [f"{NODE_CLIENT}@6", "--silent"])
    return [str(tools.node().binary), str(Path(__file__).parent / "clients" / "node.cjs")]


def node_versions() -> dict[str, str]:
    node = subprocess.check_output([tools.node().binary, "--version"], text=True)
    return {"Node": node.strip(), NODE_CLIENT: json.loads(MANIFEST.read_text())["version"]}


def hiredis_folder() -> Path:
    if not HIREDIS.exists():
        subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--target", HIREDIS, "hiredis"], check=True)
    return HIREDIS


def hiredis_versions() -> dict[str, str]:
    return {found.name: found.version for found in importlib.metadata.distributions(path=[str(HIREDIS)])}
