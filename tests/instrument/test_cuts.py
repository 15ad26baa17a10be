"""A request that stalls raises its library's own timeout, which real retries act on."""

import asyncio

import httpx2
import pytest

from examples.model_server import REPLY
from stallwatch import Limits, current
from stallwatch.integrations import http
from tests.instrument.clients import chat, in_sdk_group
from tests.support import ending, kinds, turns, until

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


@in_sdk_group
async def test_an_sdk_that_stalls_on_every_try_ends_the_run(supervisor, clock, server):
    import openai

    async def agent():
        async with openai.AsyncOpenAI(base_url=server.base_url, api_key="-", max_retries=1) as sdk:
            await sdk.chat.completions.create(model="m", messages=chat("model:silent"))

    outcome = await stall(supervisor.start(agent), clock, server)
    assert (outcome.reason, len(server.requests)) == ("stalled", 2)
    assert "first_token_timeout" in outcome.message


@in_sdk_group
async def test_a_fallback_that_is_refused_ends_the_run_as_failed(supervisor, clock, server):
    import openai

    async def agent():
        async with openai.AsyncOpenAI(base_url=server.base_url, api_key="-", max_retries=0) as sdk:
            try:
                await sdk.chat.completions.create(model="m", messages=chat("model:silent"))
            except openai.APITimeoutError:
                await sdk.chat.completions.create(model="m", messages=chat("model:error=401"))

    outcome = await stall(supervisor.start(agent), clock, server)
    assert ending(outcome) == ("failed", "error")
    assert isinstance(outcome.error, openai.AuthenticationError)


@pytest.mark.parametrize("kind", ["httpx2-async", "requests", "aiohttp"])
async def test_of_two_calls_only_the_silent_one_is_cut(bench, connect, kind):
    client = connect(kind)

    async def agent():
        calls = (client.call(client.ask, each) for each in ("model:silent", "model:slow"))
        return await asyncio.gather(*calls, return_exceptions=True)

    run = bench.start(agent, limits=Limits(first_token_timeout=50, call_idle_timeout=50))
    await bench.reach(run, lambda: len(bench.server.requests) == 2)
    silent, slow = (await bench.work_slowly(run)).value
    assert "timeout" in repr(silent).lower()
    assert slow.endswith("done.")


@pytest.mark.parametrize("kind", ["httpx2-async", "aiohttp"])
@pytest.mark.parametrize("cut_is_first", [True, False])
async def test_a_cut_request_does_not_swallow_a_cancel(
    supervisor, clock, server, connect, inside, kind, cut_is_first
):
    asking = []

    async def agent():
        asking.append(task := asyncio.create_task(connect(kind).ask("model:silent")))
        await asyncio.wait([task])
        await turns(3)  # A cancellation that had leaked would arrive here.
        return task.cancelled(), task.cancelling()

    if not cut_is_first:
        inside.at(clock, 10, lambda: asking[0].cancel())
    run = supervisor.start(agent)
    await until(lambda: server.stalls)
    await clock.advance(9)
    if cut_is_first:
        inside.at(clock, 10, asking[0].cancel)
    await clock.advance(1)
    assert (await run.wait()).value == (True, 1)


async def test_pings_delay_a_spans_own_short_limit_only_by_a_share_of_it(make, clock, connect):
    writers, client = [], connect("httpx2-async").client

    async def serve(reader, writer):
        writer.write(b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\n\r\n")
        writer.write(b'data: {"choices": [{"delta": {"content": "Hi"}}]}\n\n')
        writers.append(writer)
        await reader.read()
        writer.close()

    async def agent(port):
        with current().api_call(idle_timeout=0.5):
            await client.post(f"http://127.0.0.1:{port}/v1/chat/completions")

    async with await asyncio.start_server(serve, "127.0.0.1") as server:
        run = make().start(agent, server.sockets[0].getsockname()[1])
        await until(lambda: run.activity.last_activity_desc == "receiving a reply")
        await clock.advance(0.25)
        writers[0].write(b": ping\n\n")
        await until(lambda: run.activity.seconds_since_activity == 0)
        assert run.activity.seconds_since_progress == 0.25
        run.cancel()
        await until(writers[0].is_closing)


async def test_step_limits_need_only_the_integration(
    supervisor, clock, server, connect, instrumented
):
    instrumented()
    client = connect("httpx2")
    http.instrument(client.client)
    outcome = await stall(supervisor.start(client.ask, "model:hang"), clock, server)
    assert ending(outcome) == ("timed_out", "stalled")


@pytest.mark.parametrize("own_limit", [None, 5])
async def test_a_body_that_nobody_reads_is_not_cut(supervisor, clock, server, own_limit):
    has_headers, read = asyncio.Event(), asyncio.Event()

    async def agent():
        body = {"stream": True, "messages": chat("model:hang")}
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
        async with httpx2.AsyncClient() as client:
            call = asyncio.create_task(
                client.post(f"{server.base_url}/chat/completions", json=body)
            )
            await until(lambda: server.stalls)
            yield "Thinking"
            await call

    async with supervisor.stream(agent) as stream:
        await anext(stream)
        outcome = await stall(stream.run, clock, server)
    assert "first_token_timeout" in outcome.message


@pytest.mark.parametrize("kind", ["httpx-async", "httpx2-async"])
@pytest.mark.parametrize("word", ["silent", "hang"])
async def test_a_cancellation_just_after_a_cut_leaks_no_connection(
    make, server, connect, kind, word
):
    client, supervisor = connect(kind), make()

    async def agent(delay):
        task = asyncio.create_task(client.ask(f"model:{word}"))
        try:
            await asyncio.wait([task])
        finally:
            await turns(delay)
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)

    for delay in range(8):
        run = supervisor.start(agent, delay)
        await until(lambda: server.stalls > delay)  # noqa: B023
        await turns(20)
        run.cancel()
        await run.wait()
    await until(lambda: not client.client._transport._pool.connections, patience=3)


@pytest.mark.parametrize("kind", ["httpx-async", "httpx2-async"])
@pytest.mark.parametrize("delay", [0, 1, 2])
async def test_a_stop_just_as_a_connection_opens_leaks_none(make, server, connect, kind, delay):
    client, tasks = connect(kind).client, []

    def stop():
        run.cancel()
        loop.call_soon(tasks[0].cancel) if delay else tasks[0].cancel()

    async def trace(event, info):
        if event.endswith("connect_tcp.complete"):
            loop.call_soon(stop) if delay < 2 else loop.call_soon(loop.call_soon, stop)

    async def agent():
        request = {"json": chat("model:silent"), "extensions": {"trace": trace}}
        tasks.append(asyncio.create_task(client.post(f"{server.base_url}/chat", **request)))
        await asyncio.wait(tasks)

    loop, run = asyncio.get_running_loop(), make().start(agent)
    await run.wait()
    await asyncio.gather(*tasks, return_exceptions=True)
    assert all(each.is_closed() for each in client._transport._pool.connections)
