"""Frameworks for which stallwatch has no code, from install_frameworks.sh: `make test-frameworks`.

The name of this file keeps it out of `make test-agents`. The trials take real time.
"""

import json
import os
import subprocess
import time
from pathlib import Path

import pytest

from examples.model_server import Handler, ModelServer
from tests.agents import loopback
from tests.instrument.conftest import OFFLINE
from tests.support import ROOT

pytestmark = pytest.mark.skipif(not loopback.available(), reason="needs a network namespace")

IDLE = 3
# Each with what it wants around the text of an answer.
FRAMEWORKS = {
    "smolagents": ('<code>\nfinal_answer("', '")\n</code>'),
    "agno": ("", ""),
    "strands": ("", ""),
    "google-adk": ("", ""),
    "autogen": ("", ""),
    "llama-index": ("", ""),
    "crewai": ("Final Answer: ", ""),
    "dspy": ("<answer>", "</answer>"),
}
NO_TELEMETRY = {
    "AGNO_TELEMETRY": "false",
    "ANONYMIZED_TELEMETRY": "False",  # That of chromadb, which crewai loads.
    "AUTOGEN_DISABLE_RUNTIME_TRACING": "true",
    "CREWAI_DISABLE_TELEMETRY": "true",
    "CREWAI_DISABLE_TRACKING": "true",
    "CREWAI_DISABLE_VERSION_CHECK": "true",
    "CREWAI_TRACING_ENABLED": "false",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "OTEL_SDK_DISABLED": "true",
}


class InItsFormat(Handler):
    def stream(self, reply, words, script):
        before, after = self.server.wrapping
        began = time.monotonic()
        try:
            super().stream(reply, [before, *words, after], script)
        finally:
            if "pings" in script:
                self.server.pinged.append((began, time.monotonic()))


@pytest.fixture(scope="module", params=FRAMEWORKS)
def seen(request, tmp_path_factory):
    python = ROOT / ".agents" / "frameworks" / request.param / "bin" / "python"
    assert python.exists(), "run tests/agents/install_frameworks.sh, or `make test-frameworks`"
    home = tmp_path_factory.mktemp(request.param)
    server = ModelServer(handler=InItsFormat)
    server.wrapping, server.pinged = FRAMEWORKS[request.param], []
    gateway = Path(__file__).with_name("framework_gateway.py")
    argv = [python, "-P", gateway, request.param, server.base_url, str(IDLE), home / "seen.json"]
    env = {"HOME": str(home), "PATH": os.environ["PATH"], **OFFLINE, **NO_TELEMETRY}
    with loopback.isolated(server) as prefix:
        subprocess.run([*prefix, *argv], cwd=home, env=env, stdin=subprocess.DEVNULL, check=True)
    return json.loads((home / "seen.json").read_text()) | {"pinged": server.pinged}


def test_a_healthy_stream_of_three_idle_limits_completes(seen):
    assert seen["healthy"]["ending"] == ["completed", None], seen["healthy"]["text"]
    assert "done." in seen["healthy"]["text"]


def test_one_of_only_pings_is_stopped(seen):
    assert seen["pings"]["ending"] == ["timed_out", "progress"]


def test_the_message_names_what_it_waited_for(seen):
    assert "the model" in seen["pings"]["message"]


def test_nothing_is_left_running(seen):
    assert (seen["pings"]["liveness"], seen["pings"]["left_running"]) == ("exited", [])
    began, closed = map(max, zip(*seen["pinged"], strict=True))  # A hedge makes two requests.
    assert began < seen["pings"]["ended_at"]
    assert closed < seen["pings"]["ended_at"] + IDLE
    assert seen["next"]["ending"] == ["completed", None]
