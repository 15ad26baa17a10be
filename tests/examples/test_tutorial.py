"""The tutorial of docs/index.md and the endpoint of docs/monitoring.md, as written."""

import asyncio
import functools
import re
import socket
from contextlib import AsyncExitStack
from pathlib import Path

import pytest

import stallwatch
from examples.model_server import REPLY, ModelServer
from tests.support import ROOT, ending, logged, until

pytestmark = pytest.mark.xdist_group("sdks")  # so that only one worker imports them


def blocks(page, language):
    text = (ROOT / "docs" / page).read_text(encoding="utf-8").partition("## Which limit")[0]
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


APP, FALLBACK = blocks("index.md", "python")
ENFORCING, CUTTING = blocks("index.md", "yaml")
HEALTHY, STOPPED, SAVED, SPARED = blocks("index.md", "console")
HEALTH, _ = blocks("monitoring.md", "python")
(OBSERVING,) = blocks("monitoring.md", "yaml")


class Reader:
    """Someone who follows the tutorial, with the server on the manual clock."""

    def __init__(self, model, closing):
        self.model, self._closing = model, closing

    async def serve(self, config, *code):
        import httpx
        import uvicorn

        Path("config.yaml").write_text(config)
        exec("\n".join(code), names := {})
        self.supervisor = names["supervisor"]
        listener = self._closing.enter_context(socket.create_server(("127.0.0.1", 0)))
        server = uvicorn.Server(uvicorn.Config(names["app"], log_config=None, ws="none"))
        serving = asyncio.create_task(server.serve([listener]))
        self._closing.push_async_callback(asyncio.wait_for, serving, 30)
        self._closing.callback(setattr, server, "should_exit", True)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        self.web = httpx.AsyncClient(base_url=url, timeout=100, trust_env=False, verify=False)
        await self._closing.enter_async_context(self.web)

    async def curl(self, console):
        """Send the request that a console block begins with."""
        path, text = re.match(r"\$ curl -N [\d.:]+(\S+) -d '(.*)'\n", console).groups()
        form = {"content-type": "application/x-www-form-urlencoded"}  # As curl sends it.
        request = self.web.build_request("POST", path, content=text, headers=form)
        self.response = await self.web.send(request, stream=True)
        self._closing.push_async_callback(self.response.aclose)
        self._pieces, self._text = self.response.aiter_text(), ""

    async def read(self, up_to=None):
        """The lines so far, once they end in `up_to` or the response has ended."""
        async for piece in self._pieces:
            self._text += piece
            if up_to and self._text.endswith(up_to):
                break
        return [line.rstrip() for line in self._text.strip().splitlines()]


@pytest.fixture
async def reader(clock, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    on_the_clock = functools.partial(stallwatch.Supervisor, clock=clock)
    monkeypatch.setattr(stallwatch, "Supervisor", on_the_clock)
    async with AsyncExitStack() as closing:
        closing.callback(stallwatch.instrument())
        model = closing.enter_context(ModelServer())
        monkeypatch.setenv("OPENAI_BASE_URL", model.base_url)
        monkeypatch.setenv("OPENAI_API_KEY", "unused")
        monkeypatch.setenv("FASTAPI_OTEL_AUTO_CONFIGURE", "false")
        yield Reader(model, closing)


def shown(console):
    return console.splitlines()[1:]


async def test_the_endpoint_streams_an_answer(reader):
    await reader.serve(ENFORCING, APP)
    await reader.curl(HEALTHY)
    assert await reader.read() == shown(HEALTHY)


async def test_an_observed_hang_is_logged_and_goes_on_until_the_client_leaves(reader, clock, logs):
    await reader.serve(OBSERVING, APP)
    await reader.curl(STOPPED)
    await reader.read(up_to="the ")
    (run,) = reader.supervisor.runs()
    await clock.advance("31m")
    (line,) = await until(lambda: logged(logs, "would_time_out"))
    assert "in ask_model" in line["stack"]
    await reader.response.aclose()
    assert ending(await run.wait()) == ("cancelled", "requested")


async def test_an_enforced_hang_is_stopped_and_explained(reader, clock):
    await reader.serve(ENFORCING, APP)
    await reader.curl(STOPPED)
    await reader.read(up_to="the ")
    await clock.advance(3)
    assert await reader.read() == shown(STOPPED)


async def test_a_stalled_call_is_answered(reader, clock):
    await reader.serve(ENFORCING, APP)
    await reader.curl(SAVED)
    await until(lambda: reader.model.stalls)
    await clock.advance(1.5)
    assert await reader.read() == shown(SAVED)


async def test_the_spare_model_takes_over_from_one_that_stops_halfway(reader, clock):
    await reader.serve(CUTTING, APP, FALLBACK)
    await reader.curl(SPARED)
    await reader.read(up_to="the ")
    await clock.advance(1)
    assert await reader.read() == shown(SPARED)


async def test_the_spare_model_takes_over_from_one_that_never_begins(reader, clock):
    await reader.serve(CUTTING, APP, FALLBACK)
    await reader.curl(SPARED.replace("model:hang", "model:silent"))
    await until(lambda: reader.model.stalls)
    await clock.advance(2)
    assert await reader.read() == ["(Asking the spare model.)", REPLY]


async def test_the_health_endpoint_fails_once_runs_are_refused(reader):
    await reader.serve(ENFORCING, APP, HEALTH)
    assert (await reader.web.get("/health")).status_code == 200
    await reader.supervisor.shutdown()
    assert (await reader.web.get("/health")).status_code == 503
