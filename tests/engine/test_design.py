"""A rule of the design that `lint-imports` cannot hold."""

import ast
from pathlib import Path

import gcp_pubsub


def test_only_the_dispatcher_moves_an_event_between_stages():
    writers = {
        path.name
        for path in Path(gcp_pubsub.__file__).parent.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute) and node.attr == "stage" and isinstance(node.ctx, ast.Store)
    }
    assert writers == {"dispatcher.py"}
