import contextlib
import os
import ssl

import pytest

from stallwatch import Settings, Supervisor
from stallwatch.testing import ManualClock
from tests.integrations.driving import IDLE, Bench
from tests.integrations.servers import PacedServer


@pytest.fixture(autouse=True)
def no_telemetry_or_proxies(monkeypatch):
    for name in list(os.environ):
        if name.lower().endswith("_proxy") or name.startswith(("LANGCHAIN_", "LANGSMITH_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    monkeypatch.setenv("PYDANTIC_AI_NO_BANNER", "1")


@pytest.fixture(scope="session")
def authority():
    import trustme

    return trustme.CA()


@pytest.fixture(scope="session")
def trust(authority):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    authority.configure_trust(context)
    return context


@pytest.fixture
def scheme():
    return "http"


@pytest.fixture
def server(scheme, authority):
    with PacedServer(authority if scheme == "https" else None) as server:
        yield server


@pytest.fixture
async def closing():
    async with contextlib.AsyncExitStack() as stack:
        yield stack


@pytest.fixture
async def bench(server, closing):
    clock = ManualClock()
    # The grace is long so that only a worker's real exit ends a stop.
    settings = Settings(idle_timeout=IDLE, interrupt_grace="1h", hedge_after="off")
    supervisor = Supervisor(settings, clock=clock)
    yield Bench(supervisor, clock, server)
    for run in supervisor.runs():
        run.cancel()
    await clock.advance("2h")
    await supervisor.shutdown()


@pytest.fixture
def client(server, trust, closing):
    import openai

    client = openai.AsyncOpenAI(
        base_url=server.base_url,
        api_key="unused",
        max_retries=0,
        http_client=openai.DefaultAsyncHttpxClient(verify=trust),
    )
    closing.push_async_callback(client.close)
    return client
