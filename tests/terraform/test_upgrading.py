"""State that an earlier version of the module applied still needs no change.

``released/`` holds format version 1: the variables, and the state that the real provider wrote for them. Topics and
subscriptions were on the emulator, and grants and alerts on a server that kept what it was sent.
"""

import json
import shutil
from pathlib import Path

RELEASED = Path(__file__).with_name("released")


def test_the_first_versions_state_gives_an_empty_plan(workspace):
    module = workspace()
    module.use_provider()
    module.variables = json.loads((RELEASED / "variables.json").read_text())
    shutil.copy(RELEASED / "state.json", module.path / "terraform.tfstate")

    assert "No changes." in module.run("plan", "-refresh=false", "-detailed-exitcode")  # outputs count too
