import asyncio

import pytest

from tests.instrument.conftest import (  # noqa: F401
    authority,
    bench,
    closing,
    connect,
    gate,
    instrumented,
    no_telemetry_or_proxies,
    scheme,
    server,
    trust,
)


@pytest.fixture
def model(connect):  # noqa: F811
    return connect("httpx-async")


@pytest.fixture
def sync_model(connect):  # noqa: F811
    return connect("httpx")


class Tasks(list):
    def start(self, coroutine):
        self.append(task := asyncio.create_task(coroutine))
        return task


@pytest.fixture
async def tasks(closing):  # noqa: F811
    """Those that a test starts, in a run or outside. They end with the test."""
    yield (started := Tasks())
    for task in started:
        task.cancel()
    await asyncio.gather(*started, return_exceptions=True)
