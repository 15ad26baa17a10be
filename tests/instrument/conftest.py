import os

import pytest

import stallwatch
from tests.instrument.clients import Http
from tests.instrument.services import ServicesHandler
from tests.instrument.threads import Gate
from tests.integrations.conftest import (  # noqa: F401
    authority,
    bench,
    closing,
    no_telemetry_or_proxies,
    scheme,
    trust,
)
from tests.integrations.servers import PacedServer

OFFLINE = {
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "HF_HUB_OFFLINE": "1",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_LOCAL_BLOG_POSTS": "True",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_MODE": "PRODUCTION",  # Or it loads a .env file.
    "LITELLM_TELEMETRY": "False",
    "NO_GCE_CHECK": "true",
}


@pytest.fixture(autouse=True)
def _sdks_look_nothing_up(monkeypatch):
    for name, value in OFFLINE.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def instrumented():
    """`instrument()` for the length of one test. Its value is the function that undoes it."""
    undo = stallwatch.instrument()
    yield undo
    undo()


@pytest.fixture
def server(scheme, authority):  # noqa: F811
    with PacedServer(authority if scheme == "https" else None, ServicesHandler) as server:
        yield server


@pytest.fixture
def connect(server, closing, authority, trust):  # noqa: F811
    """Makes a client of an HTTP library, for the test's server."""
    return lambda kind, url=None, **more: Http(
        kind, url or server.url, closing, authority, trust, **more
    )


@pytest.fixture
def gate():
    gate = Gate()
    yield gate
    gate.open()
