"""`pytest tests/conformance --loop=eager`, or `uvloop`, runs the suite on that kind of event loop."""

import asyncio

import pytest


def eager():
    loop = asyncio.new_event_loop()
    loop.set_task_factory(asyncio.eager_task_factory)
    return loop


def uvloop():
    import uvloop

    return uvloop.new_event_loop()


LOOPS = {"eager": eager, "uvloop": uvloop}


class OtherLoop:
    def __init__(self, name):
        self.name = name

    @pytest.hookimpl
    def pytest_asyncio_loop_factories(self):
        return {self.name: LOOPS[self.name]}


def pytest_addoption(parser):
    parser.addoption("--loop", choices=LOOPS, help="eager needs Python 3.12, and uvloop its package")


def pytest_configure(config):
    if name := config.getoption("loop", None):
        config.pluginmanager.register(OtherLoop(name))
