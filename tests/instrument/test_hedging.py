"""A model call that has had no content is sent once more, and the caller cannot tell."""

import asyncio
import contextlib
import json
import random
import threading

import pytest

from stallwatch import Limits
from tests.instrument.clients import chat, in_sdk_group, sdk_agent
from tests.instrument.puppet_server import PuppetServer
from tests.integrations.servers import server_context
from tests.support import hang, logged, turns, until

SDKS = ["openai", "anthropic", "litellm", "genai", "ollama"]
LIBRARIES = ["httpx", "httpx2-async", "requests", "urllib3", "aiohttp"]
PATH = "/v1/chat/completions"

pytestmark = [
    pytest.mark.usefixtures("instrumented"),
    pytest.mark.filterwarnings("ignore:Inheritance class AiohttpClientSession"),  # google-genai's
]
each_library = pytest.mark.parametrize("kind", LIBRARIES)


@pytest.fixture
def server(scheme, authority):
    with PuppetServer(authority if scheme == "https" else None) as server:
        yield server


@pytest.fixture
async def supervisor(make):
    return make(idle_timeout=60)


@pytest.fixture
def stall(server, clock):
    async def stall(run, *steps, seconds=30):
        """The newest request does these steps and no more, while the time passes."""
        await until(lambda: len(server.lines) > stall.seen)
        stall.seen, first = len(server.lines), server.lines[-1]
        for step in steps:
            await clock.advance(1)
            first.do(step)
            await until(lambda: run.activity.seconds_since_activity == 0)
        await clock.advance(seconds - len(steps))
        return first

    stall.seen = 0
    return stall


@pytest.fixture
def both(server, stall):
    async def both(run, *steps):
        first = await stall(run, *steps)
        await until(lambda: len(server.lines) > stall.seen)
        stall.seen += 1
        return first, server.lines[-1]

    return both


def winners(events):
    return [event.winner for event in events if event.kind == "hedged"]


async def nothing_is_left(server):
    await until(lambda: server.is_idle)
    await until(lambda: not any(each.name == "stallwatch-hedge" for each in threading.enumerate()))


@in_sdk_group
@pytest.mark.parametrize("kind", [*SDKS, *(f"{name}-async" for name in SDKS), "boto3"])
@pytest.mark.parametrize("steps", [(), ("ping",)], ids=["no headers", "only pings"])
async def test_an_sdks_call_that_stalls_is_answered(supervisor, server, closing, both, kind, steps):
    run = supervisor.start(sdk_agent(kind, server.url, closing), "hello")
    _, second = await both(run, *steps)
    second.answer()
    outcome = await run.wait()
    assert (outcome.value, outcome.activity.api_call_count) == (second.reply, 1)
    assert len(server.requests) == 2
    assert server.requests[0].prompt == server.requests[1].prompt
    await nothing_is_left(server)


@in_sdk_group
@pytest.mark.parametrize("framework", ["langchain", "pydantic_ai"])
@pytest.mark.parametrize("steps", [(), ("ping",)], ids=["no headers", "only pings"])
async def test_a_frameworks_call_that_stalls_is_answered(
    supervisor, server, closing, both, framework, steps
):
    import openai
    from langchain_openai import ChatOpenAI
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    client = openai.AsyncOpenAI(base_url=server.base_url, api_key="-", max_retries=0)
    closing.push_async_callback(client.close)

    async def agent():
        if framework == "langchain":
            clients = {"async_client": client.chat.completions, "root_async_client": client}
            model = ChatOpenAI(model="m", api_key="-", streaming=True, **clients)
            return (await model.ainvoke("hello")).text
        model = OpenAIChatModel("m", provider=OpenAIProvider(openai_client=client))
        async with Agent(model).run_stream("hello") as result:
            return await result.get_output()

    run = supervisor.start(agent)
    _, second = await both(run, *steps)
    second.answer()
    outcome = await run.wait()
    assert (outcome.value, outcome.activity.api_call_count) == (second.reply, 1)


@each_library
@pytest.mark.parametrize("scheme", ["http", "https"])
@pytest.mark.parametrize("steps", [(), ("ping",)], ids=["no headers", "only pings"])
async def test_the_second_request_answers_and_the_client_still_works(
    supervisor, server, connect, both, events, logs, kind, steps
):
    ask = connect(kind).ask
    run = supervisor.start(ask, "hello")
    _, second = await both(run, *steps)
    second.answer()
    assert (await run.wait()).value == second.reply
    await nothing_is_left(server)
    assert winners(events) == ["second"]
    assert [line["winner"] for line in logged(logs, "hedged")] == ["second"]

    run = supervisor.start(ask, "again")
    await until(lambda: len(server.lines) == 3)
    server.lines[2].answer()
    assert (await run.wait()).value == "r3 r3 "


@pytest.mark.parametrize("kind", ["httpx", "requests", "aiohttp"])
async def test_through_a_proxys_tunnel(supervisor, server, connect, authority, both, kind):
    server.tunnel, server.until_close = server_context(authority), True
    client = connect(kind, server.url.replace("http:", "https:"), proxy=server.url)
    run = supervisor.start(client.ask, "hello")
    _, second = await both(run, "ping")
    second.answer()
    assert (await run.wait()).value == second.reply


@each_library
@pytest.mark.parametrize("fate", ["ping", "drop", 429])
async def test_a_slow_call_loses_nothing(supervisor, server, connect, both, events, kind, fate):
    run = supervisor.start(connect(kind).ask, "hello")
    first, second = await both(run)
    second.do(fate)
    await until(lambda: second.done or not second.is_open)
    first.answer()
    outcome = await run.wait()
    assert outcome.value == first.reply
    assert [entry.split(" in ")[0] for entry in outcome.activity.trail] == ["API call: done"]
    await nothing_is_left(server)
    assert winners(events) == ["first"]


@pytest.mark.parametrize("kind", ["httpx", "aiohttp"])
@pytest.mark.parametrize(
    "reply",
    [
        (302, "text/plain", "Moved"),
        (200, "text/html", "<p>Busy"),
        (200, "application/json", "[]"),
        (200, "text/event-stream", 'data: {"choices":[{"delta":{},"finish_reason":"stop"}]}\n\n'),
    ],
    ids=["a redirect", "a proxy's page", "nothing", "an empty answer"],
)
async def test_only_an_answer_takes_a_slow_calls_place(
    supervisor, server, connect, both, kind, reply
):
    run = supervisor.start(connect(kind).ask, "hello")
    first, second = await both(run)
    second.do(reply)
    await until(lambda: not second.is_open)
    await asyncio.sleep(0.05)
    first.answer()
    assert (await run.wait()).value == first.reply


@each_library
async def test_a_long_reply_that_is_sent_whole_answers_a_stalled_call(
    supervisor, server, connect, both, events, kind
):
    run = supervisor.start(connect(kind).ask, "hello")
    _, second = await both(run)
    choice = {"message": {"content": "word " * 120_000}, "finish_reason": "stop"}
    second.do((200, "application/json", json.dumps({"choices": [choice]})))
    await until(lambda: winners(events))
    assert (await run.wait()).ok
    assert winners(events) == ["second"]


@each_library
async def test_a_call_that_stalls_after_a_long_opening_is_answered(
    supervisor, server, connect, both, kind
):
    """OpenAI's Responses begin by sending back all of the instructions and the tools."""
    opening = {"type": "response.created", "response": {"instructions": "word " * 120_000}}
    run = supervisor.start(connect(kind).ask, "hello")
    _, second = await both(run, f"data:{json.dumps(opening)}\n\n".encode())
    second.do(f"data:{json.dumps(opening)}\n\n".encode())
    second.answer()
    assert (await run.wait()).value == second.reply


async def test_a_held_reply_does_not_wait_for_room_in_aiohttps_buffer(supervisor, server, connect):
    session, body = connect("aiohttp").client, {"model": "m", "messages": chat(""), "stream": True}

    async def agent():
        async with session.post(server.url + PATH, json=body, read_bufsize=256) as response:
            return await response.text()

    run = supervisor.start(agent)
    await until(lambda: server.lines)
    for count in range(1, 21):
        server.lines[0].do(b": %b\n\n" % (b"ping" * 50))
        await until(lambda: server.lines[0].done == count)  # noqa: B023
    server.lines[0].answer()
    await until(lambda: run.state != "running")
    assert "r1 " in (await run.wait()).value


async def test_the_second_request_is_the_same_though_the_history_has_grown(
    supervisor, server, connect, both
):
    session, history = connect("aiohttp").client, chat("hello")

    async def agent():
        body = {"model": "m", "messages": history, "stream": True}
        async with session.post(server.url + PATH, json=body) as response:
            await response.read()

    run = supervisor.start(agent)
    await until(lambda: server.lines)
    history += chat("another message")
    _, second = await both(run)
    second.answer()
    await run.wait()
    assert [request.prompt for request in server.requests] == ["hello", "hello"]


@pytest.mark.parametrize("kind", ["httpx", "httpx2-async", "requests", "aiohttp"])
async def test_the_client_keeps_the_cookie_of_the_reply_that_it_got(
    supervisor, server, connect, both, kind
):
    server.sets_cookies, client = True, connect(kind)
    run = supervisor.start(client.ask, "hello")
    first, second = await both(run, "ping")
    second.do("ping")
    await until(lambda: second.done)
    await asyncio.sleep(0.05)
    first.answer()
    await run.wait()
    jar = client.client.cookie_jar if kind == "aiohttp" else client.client.cookies
    assert [cookie.value for cookie in getattr(jar, "jar", jar)] == ["r1"]


@each_library
async def test_the_second_request_delays_no_timeout(
    supervisor, server, connect, clock, both, events, kind
):
    run = supervisor.start(connect(kind).ask, "hello")
    _, second = await both(run)
    second.do("ping")
    await until(lambda: second.done)
    await clock.advance(30)
    outcome = await run.wait()
    assert (outcome.reason, outcome.elapsed, outcome.liveness) == ("idle", 60, "exited")
    assert "first_token_timeout" in outcome.message
    assert "quiet_models" in outcome.message
    await nothing_is_left(server)
    await turns()
    assert winners(events) == ["neither"]


@each_library
async def test_an_error_of_the_first_request_is_the_callers_at_once(
    supervisor, server, connect, both, kind
):
    client = connect(kind)
    run = supervisor.start(client.ask, "hello")
    first, _ = await both(run, "ping")
    first.do("drop")
    error = (await run.wait()).error
    await nothing_is_left(server)

    bare = asyncio.ensure_future(client.call(client.ask, "hello"))
    await until(lambda: len(server.lines) == 3)
    server.lines[2].do("ping", "drop")
    with pytest.raises(type(error)):
        await bare


async def test_a_held_reply_gives_every_byte_in_order_and_an_error_status_is_not_held(
    supervisor, server, connect, stall
):
    client, statuses = connect("httpx2-async").client, []

    async def agent():
        body = {"model": "m", "messages": chat("hello"), "stream": True}
        async with client.stream("POST", server.url + PATH, json=body) as response:
            statuses.append(response.status_code)
            return await response.aread()

    run = supervisor.start(agent)
    first = await stall(run, b": one\n\n", b": two\n\n", seconds=10)
    assert statuses == []
    first.answer()
    text = (await run.wait()).value
    assert 0 < text.index(b": one\n\n: two\n\n") < text.index(b"r1 ")

    run = supervisor.start(agent)
    (await stall(run, seconds=1)).do(503)
    await run.wait()
    assert statuses == [200, 503]


async def test_no_more_than_a_bound_is_held(supervisor, server, connect, stall, clock):
    client, statuses = connect("httpx2-async").client, []

    async def agent():
        body = {"model": "m", "messages": chat("hello"), "stream": True}
        async with client.stream("POST", server.url + PATH, json=body) as response:
            statuses.append(response.status_code)
            await response.aread()

    run = supervisor.start(agent)
    (await stall(run, seconds=1)).do(b": %b\n\n" % (b"ping" * 250) * 1200)
    await until(lambda: statuses)
    await clock.advance(40)
    await turns()
    assert len(server.requests) == 1


async def test_the_callers_own_timeout_applies_to_the_second_request(
    supervisor, server, connect, both
):
    import aiohttp

    session, body = connect("aiohttp").client, {"model": "m", "messages": chat(""), "stream": True}

    async def agent():
        timeout = aiohttp.ClientTimeout(total=1)
        async with session.post(server.url + PATH, json=body, timeout=timeout) as response:
            await response.read()

    run = supervisor.start(agent)
    _, second = await both(run)
    second.do("word")
    assert isinstance((await run.wait()).error, TimeoutError)
    await nothing_is_left(server)


async def test_a_cancel_scope_that_ends_as_the_second_request_wins_takes_its_cancellation(
    supervisor, clock
):
    import anyio
    import httpx

    async def respond(request):
        requests.append(request)
        if len(requests) == 2:
            scope.cancel()
            await turns()
            return httpx.Response(200, json={"choices": [{"message": {"content": "Hi"}}]})
        with contextlib.suppress(asyncio.CancelledError):
            await hang()
        with anyio.CancelScope(shield=True):  # So httpcore closes a connection.
            return await hang()

    async def agent():
        async with httpx.AsyncClient(transport=httpx.MockTransport(respond)) as client:
            with scope:
                await client.post(f"http://model{PATH}", json={"model": "m", "messages": chat("")})
        return scope.cancelled_caught

    requests, scope = [], anyio.CancelScope()
    run = supervisor.start(agent)
    await until(lambda: requests)
    await clock.advance(30)
    assert (await run.wait()).value is True


@pytest.mark.parametrize(
    ("limits", "more"),
    [
        ({"hedge_after": "off"}, {}),
        ({"observe_only": True}, {}),
        ({"quiet_models": {"big-*": "10m"}}, {"model": "big-1"}),
        ({}, {"previous_response_id": "resp_1"}),
        ({}, {"tools": [{"type": "mcp", "server_url": "https://tools.example"}]}),
    ],
    ids=["off", "observing", "a quiet model", "a stored conversation", "a provider's tool"],
)
async def test_when_no_second_request_is_sent(supervisor, server, connect, stall, limits, more):
    client = connect("httpx2-async").client
    body = {"model": "m", "messages": chat("hello"), "stream": True} | more

    async def agent():
        return (await client.post(server.url + PATH, content=json.dumps(body))).text

    run = supervisor.start(agent, limits=Limits(**limits))
    first = await stall(run, seconds=590 if "quiet_models" in limits else 59)
    await asyncio.sleep(0.05)
    first.answer()
    assert "r1 " in (await run.wait()).value
    assert len(server.requests) == 1


async def test_a_model_that_was_merely_slow_gets_longer(make, server, connect, stall, both, clock):
    supervisor, ask = make(idle_timeout=600, hedge_after=30), connect("httpx2-async").ask
    run = supervisor.start(ask, "hello")
    first, _ = await both(run)
    await clock.advance(10)
    first.answer()
    await run.wait()

    run = supervisor.start(ask, "hello")
    await stall(run, seconds=79)
    await asyncio.sleep(0.05)
    assert len(server.lines) == 3
    await clock.advance(1)
    await until(lambda: len(server.lines) == 4)


async def test_a_slow_model_is_still_asked_again_before_the_limit(
    supervisor, server, connect, stall, both, clock
):
    ask = connect("httpx2-async").ask
    run = supervisor.start(ask, "hello")
    first, _ = await both(run)
    await clock.advance(10)
    first.answer()
    await run.wait()

    run = supervisor.start(ask, "hello")
    await stall(run, seconds=50)
    await until(lambda: len(server.lines) == 4)
    server.lines[3].answer()
    assert (await run.wait()).value == "r4 r4 "


@in_sdk_group
@pytest.mark.parametrize("kind", ["openai", "openai-async", "boto3"])
async def test_an_sdk_retries_a_call_that_is_cut_among_pings(make, server, closing, stall, kind):
    supervisor = make(first_token_timeout=10, hedge_after="off")
    run = supervisor.start(sdk_agent(kind, server.url, closing), "hello")
    await stall(run, "ping", seconds=10)
    await until(lambda: len(server.lines) == 2)
    server.lines[1].answer()
    assert (await run.wait()).value == "r2 r2 "


@each_library
async def test_the_two_requests_a_cut_and_a_stop_in_any_order(
    make, server, connect, clock, both, kind, pytestconfig
):
    client = connect(kind)
    seeds = 500 if pytestconfig.getoption("-m") == "soak" else 24
    for seed in range(seeds):
        supervisor = make(first_token_timeout=50, hedge_after=30)
        chance, run = random.Random(seed), supervisor.start(client.ask, "hello")
        first, second = await both(run, *chance.choice([(), ("ping",)]))
        moves = [first.answer, second.answer, lambda: clock.advance(20), run.cancel]
        moves += [lambda: chance.choice([first, second]).do(chance.choice(["ping", "drop"]))]  # noqa: B023
        for move in chance.sample(moves, len(moves)):
            if asyncio.iscoroutine(moving := move()):
                await moving
            await asyncio.sleep(chance.choice([0, 0, 0.001, 0.01]))
        outcome = await run.wait()
        assert outcome.liveness == "exited", seed
        assert not outcome.ok or outcome.value in (first.reply, second.reply), seed
        await nothing_is_left(server)
    await until(lambda: connections_in_use(client) == 0)


def connections_in_use(client):
    if client.library.__name__ == "aiohttp":
        return len(client.client.connector._acquired)
    if pool := getattr(getattr(client.client, "_transport", None), "_pool", None):
        return len(pool._requests)
    manager = client.client
    manager = manager.get_adapter("http://").poolmanager if hasattr(manager, "mount") else manager
    pools = manager.pools._container.values()
    return sum(pool.pool.maxsize - pool.pool.qsize() for pool in pools)


@pytest.mark.parametrize("block", ["tool_use", "thinking", "text"])
async def test_pings_inside_an_announced_block_are_not_cut(make, server, connect, clock, block):
    client = connect("httpx2-async").client
    start = {"type": "content_block_start", "index": 1, "content_block": {"type": block}}

    async def agent():
        body = {"model": "m", "messages": chat("hello"), "stream": True}
        await client.post(f"{server.url}/v1/messages", json=body)

    run = make(call_idle_timeout=10, idle_timeout=30).start(agent)
    await until(lambda: server.lines)
    for step in ("word", f"data: {json.dumps(start)}\n\n".encode(), *["ping"] * 15):
        await clock.advance(6)
        server.lines[0].do(step)
        await until(lambda: run.activity.seconds_since_activity == 0 or run.state != "running")
    assert (await run.wait()).reason == ("stalled" if block == "text" else "progress")
