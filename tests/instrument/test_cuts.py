"""A request that stalls raises its library's own timeout, which real retries act on."""

import asyncio

import httpx2
import pytest

from examples.model_server import REPLY
from stallwatch import current
from tests.instrument.clients import chat, in_sdk_group
from tests.support import ending, kinds, turns

pytestmark = pytest.mark.usefixtures("instrumented")
KINDS = ["httpx2", "requests", "urllib3", "httpx2-async", "aiohttp"]


async def stall(run, clock, server, seconds=10):
    """Let time pass whenever the server has newly stalled, until the run ends."""
    seen, waiting = 0, asyncio.ensure_future(run.wait())
    async with asyncio.timeout(30):
        while not waiting.done():
            stalls = server.stalls
            await asyncio.sleep(0.1)
            if stalls > seen:
                seen = stalls
                await clock.advance(seconds)
    return waiting.result()


@pytest.fixture
def supervisor(make):
    return make(first_token_timeout=10, call_idle_timeout=5, tool_idle_timeout=10)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("word", "setting"), [("silent", "first_token_timeout"), ("hang", "call_idle_timeout")]
)
async def test_a_stalled_request_times_out(supervisor, clock, server, connect, kind, word, setting):
    outcome = await stall(supervisor.start(connect(kind).ask, f"model:{word}"), clock, server)
    assert ending(outcome) == ("timed_out", "stalled")
    assert setting in outcome.message
    assert "Timeout" in repr(outcome.error) or "timed out" in str(outcome.error)


@pytest.mark.parametrize("kind", ["httpx2", "httpx2-async", "aiohttp"])
async def test_the_next_request_works(supervisor, clock, server, connect, kind, events):
    client = connect(kind)

    async def agent():
        with current().api_call():
            await asyncio.gather(client.call(client.ask, "model:silent"), return_exceptions=True)
            return await client.call(client.ask, "hello")

    assert (await stall(supervisor.start(agent), clock, server)).value == REPLY
    assert kinds(events).count("stalled") == 1


@in_sdk_group
@pytest.mark.parametrize("sdk", ["openai", "anthropic"])
async def test_an_sdk_retries_a_cut_call(supervisor, clock, server, sdk, monkeypatch):
    library = pytest.importorskip(sdk)
    prompts = iter(["model:silent", "hello"])
    monkeypatch.setattr("examples.model_server.read_turn", lambda _: (next(prompts), 0))
    if sdk == "openai":
        client = library.AsyncOpenAI(base_url=server.base_url, api_key="unused")
        create = client.chat.completions.create
    else:
        client = library.AsyncAnthropic(base_url=server.url, api_key="unused")
        create = client.messages.create

    async def agent():
        async with client:
            return await create(model="m", messages=chat("hello"), max_tokens=9)

    assert REPLY in str((await stall(supervisor.start(agent), clock, server)).value)


@pytest.mark.parametrize("own_limit", [None, 5])
async def test_a_body_that_nobody_reads_is_not_cut(supervisor, clock, server, own_limit):
    has_headers, read = asyncio.Event(), asyncio.Event()

    async def agent():
        body = {"stream": True, "messages": chat("model:pings")}
        async with (
            current().api_call(idle_timeout=own_limit),
            httpx2.AsyncClient(base_url=server.base_url, trust_env=False) as client,
            client.stream("POST", "/chat/completions", json=body) as response,
        ):
            has_headers.set()
            await read.wait()
            await response.aread()

    run = supervisor.start(agent)
    await has_headers.wait()
    await clock.advance(100)
    read.set()
    await turns()
    await clock.advance(4)
    await turns()
    assert run.state == "running"
    run.cancel()


async def test_a_call_with_no_limit_does_not_shield_its_tool(make, clock, server, connect):
    client = connect("httpx2-async")

    async def agent():
        with current().tool("summarise"), current().api_call():
            await client.ask("model:silent")

    run = make(tool_idle_timeout=10, idle_timeout=15).start(agent)
    assert (await stall(run, clock, server, 20)).reason == "stalled"


async def test_a_streamed_item_is_not_the_first_token_of_a_request(supervisor, clock, server):
    async def agent():
        body = {"messages": chat("model:pings"), "stream": True}
        async with (
            httpx2.AsyncClient() as client,
            client.stream("POST", f"{server.base_url}/chat/completions", json=body) as response,
        ):
            yield "Thinking"
            await response.aread()

    async with supervisor.stream(agent) as stream:
        await anext(stream)
        outcome = await stall(stream.run, clock, server)
    assert "first_token_timeout" in outcome.message
