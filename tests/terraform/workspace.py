"""Runs Terraform or OpenTofu on a copy of ``terraform/``, without leaving loopback.

The ``module`` fixture in this folder's conftest is the usual way in::

    outputs = module.apply(topics={"workflows": {"groups": {"workers": {}}}})
    ...  # use module.project on the emulator
    assert module.plan() == {}
    module.destroy()
"""

import json
import shutil
import subprocess
from pathlib import Path
from typing import Any

from tests.support.tools import Terraform

SOURCE = Path(__file__).parents[2] / "terraform"
PARALLEL = "-parallelism=50"  # the provider spends most of its time waiting between polls


class TerraformError(Exception):
    """A command failed. The message is all that it printed."""


class Workspace:
    """An initialised copy of ``terraform/`` under ``home``, whose commands run in its folder ``root``."""

    def __init__(self, tool: Terraform, home: Path, root: str = "."):
        leftovers = shutil.ignore_patterns(".terraform*", "*.tfstate*", "*.tfvars*")
        self.path = shutil.copytree(SOURCE, home / "terraform", ignore=leftovers) / root
        self.variables: dict[str, Any] = {}
        self._tool = tool
        self.run("init", f"-plugin-dir={tool.plugin_dir}")

    def run(self, *args: str) -> str:
        """Returns the command's standard output, or raises TerraformError."""
        (self.path / "terraform.tfvars.json").write_text(json.dumps(self.variables))
        done = subprocess.run(
            [self._tool.binary, *args, "-no-color"], cwd=self.path, env=self._tool.env, capture_output=True, text=True
        )
        if done.returncode:
            raise TerraformError(done.stdout + done.stderr)
        return done.stdout

    def apply(self, **variables: Any) -> dict[str, Any]:
        """Applies and returns the outputs. Variables stay set for later commands."""
        self.variables.update(variables)
        self.run("apply", "-auto-approve", PARALLEL)
        return {name: output["value"] for name, output in json.loads(self.run("output", "-json")).items()}

    def plan(self, **variables: Any) -> dict[str, str]:
        """Returns the action planned for each resource that would change."""
        self.variables.update(variables)
        lines = map(json.loads, self.run("plan", "-json").splitlines())
        changes = [line["change"] for line in lines if line["type"] == "planned_change"]
        return {change["resource"]["addr"]: change["action"] for change in changes}

    def destroy(self) -> None:
        self.run("destroy", "-auto-approve", PARALLEL)

    def use_provider(self, **endpoints: str) -> None:
        provider = {"access_token": "dummy", **endpoints}
        (self.path / "provider.tf.json").write_text(json.dumps({"provider": {"google": provider}}))

    def use_emulator(self, host: str, project: str) -> None:
        """Makes the module itself a root configuration for a project on the emulator."""
        self.use_provider(pubsub_custom_endpoint=f"http://{host}/v1/")
        self.variables.update(project_id=project, manage_iam=False, retention_days=7)

    @property
    def project(self) -> str:
        return self.variables["project_id"]
