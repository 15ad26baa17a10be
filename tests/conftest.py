import asyncio
import gc
import os
import sys

import hypothesis
import pytest
import structlog.testing

from stallwatch import Settings, Supervisor
from stallwatch.testing import ManualClock
from tests.inside import Inside
from tests.released import released  # noqa: F401
from tests.support import new_loop

# Hypothesis would fail a test for the time that an example takes on a busy machine.
hypothesis.settings.register_profile(
    "untimed", hypothesis.settings(), deadline=None, suppress_health_check=["too_slow"]
)
hypothesis.settings.load_profile("untimed")


def pytest_addoption(parser):
    parser.addoption("--uvloop", action="store_true", help="run async tests on uvloop")


def pytest_configure(config):
    # In the environment, so that scripts which tests start choose the same loop.
    os.environ["TESTS_UVLOOP"] = "1" if config.getoption("--uvloop") else ""


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What is imported and collected lives to the end, so no search for garbage goes through it."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol():
    """The same for an SDK that a test imports: going through it would stall the tests after it."""
    modules = len(sys.modules)
    result = yield
    if len(sys.modules) > modules + 100:
        gc.collect()
        gc.freeze()
    return result


def pytest_asyncio_loop_factories(config, item):
    return {"uvloop" if config.getoption("--uvloop") else "asyncio": new_loop}


@pytest.fixture(autouse=True)
def _none_of_the_developers_settings(monkeypatch):
    for name in list(os.environ):
        if name.upper().startswith(("STALLWATCH_", "HERMES_", "TASK_", "AGENT_")):
            monkeypatch.delenv(name)


@pytest.fixture
def logs():
    with structlog.testing.capture_logs() as captured:
        yield captured


@pytest.fixture
def inside(monkeypatch):
    return Inside(monkeypatch)


@pytest.fixture
def clock():
    return ManualClock()


@pytest.fixture
def events():
    return []


@pytest.fixture
async def make(clock, events):
    """Makes supervisors on the manual clock. An error in a loop callback fails the test."""
    made, errors = [], []
    asyncio.get_running_loop().set_exception_handler(lambda loop, context: errors.append(context))

    def make(settings=None, *, real_time=False, **values):
        settings = settings or Settings(**values)
        made.append(
            Supervisor(settings, on_event=events.append, clock=None if real_time else clock)
        )
        return made[-1]

    yield make
    await asyncio.gather(*(supervisor.shutdown() for supervisor in made))
    assert errors == []


@pytest.fixture
async def supervisor(make):
    """With the default settings, on the manual clock."""
    return make()
