"""The real SDKs and HTTP clients, instrumented, against a model server on loopback."""

import asyncio
import gzip
import importlib
import socket
import threading
import weakref
from dataclasses import dataclass

import pytest

from examples.model_server import REPLY
from stallwatch import Interrupted, current
from stallwatch.integrations.http import instrument
from tests.integrations.driving import IDLE, STEP, until
from tests.integrations.servers import Http2Server, server_context
from tests.support import a_thread_is_in

pytestmark = pytest.mark.xdist_group("sdks")  # so that only one worker imports them

SYNC = ["openai", "anthropic", "openai-httpx"]
ASYNC = ["openai-async", "anthropic-async", "openai-httpx-async"]


@dataclass
class Sdk:
    client: object
    ask: object  # an agent: takes the prompt, gives the reply


def text_of(event):
    if hasattr(event, "choices"):
        return event.choices[0].delta.content or ""
    return event.delta.text if event.type == "content_block_delta" else ""


@pytest.fixture
def connect(server, trust, closing):
    def connect(kind, *, stream=True, instrumented=True, url=None, **http_options):
        name, *variants = kind.split("-")
        prefix = "Async" if "async" in variants else ""
        library = importlib.import_module("httpx" if "httpx" in variants else "httpx2")
        http = getattr(library, f"{prefix}Client")(verify=trust, timeout=100, **http_options)
        sdk = importlib.import_module(name)
        options = {"api_key": "unused", "http_client": http, "max_retries": 2}
        if name == "openai":
            client = getattr(sdk, f"{prefix}OpenAI")(base_url=url or server.base_url, **options)
            create = client.chat.completions.create
        else:
            client = getattr(sdk, f"{prefix}Anthropic")(base_url=url or server.url, **options)
            create = client.messages.create
        if instrumented:
            assert instrument(client) is client

        def send(prompt):
            messages = [{"role": "user", "content": prompt}]
            return create(model="m", max_tokens=9, messages=messages, stream=stream)

        def ask(prompt):
            return "".join(map(text_of, send(prompt))) if stream else send(prompt)

        async def ask_async(prompt):
            reply = await send(prompt)
            return "".join([text_of(event) async for event in reply]) if stream else reply

        (closing.push_async_callback if prefix else closing.callback)(client.close)
        return Sdk(client, ask_async if prefix else ask)

    return connect


@pytest.mark.parametrize("kind", SYNC + ASYNC)
async def test_a_slow_healthy_stream_completes(bench, connect, kind):
    outcome = await bench.work_slowly(bench.start(connect(kind).ask, "model:slow=1"))
    assert outcome.value == "1 2 3 4 5 6 7 8 9 done."
    assert outcome.elapsed > 5 * IDLE
    assert outcome.activity.api_call_count == 1


@pytest.mark.parametrize("kind", SYNC + ASYNC)
@pytest.mark.parametrize("stream", [True, False])
async def test_pings_alone_time_out_for_lack_of_progress(bench, connect, kind, stream):
    outcome = await bench.keep_pinging(bench.start(connect(kind, stream=stream).ask, "model:pings"))
    assert (outcome.reason, outcome.liveness) == ("progress", "exited")
    assert outcome.activity.seconds_since_progress == 2 * IDLE
    assert len(bench.server.requests) == 1


@pytest.mark.parametrize("kind", ["openai", "anthropic-async", "openai-httpx"])
@pytest.mark.parametrize(("encoding", "split"), [("gzip", None), ("br", 5), (None, 3)])
async def test_content_and_pings_differ_when_compressed_or_split(
    bench, connect, kind, encoding, split
):
    bench.server.encoding, bench.server.split = encoding, split
    ask = connect(kind).ask
    assert (await bench.keep_pinging(bench.start(ask, "model:pings"))).reason == "progress"
    assert (await bench.work_slowly(bench.start(ask, "model:slow=2"))).value.endswith("19 done.")


@pytest.mark.parametrize("kind", SYNC)
@pytest.mark.parametrize("scheme", ["http", "https"])
@pytest.mark.parametrize("connection", ["new", "reused"])
@pytest.mark.parametrize("hang", ["hang", "silent"])
async def test_a_hung_sync_call_exits_at_once_and_is_not_retried(
    bench, connect, kind, connection, hang
):
    sdk = connect(kind, stream=hang == "hang")
    if connection == "reused":
        await warm_up(sdk)
    before = len(bench.server.requests)
    outcome = await bench.time_out(bench.start(sdk.ask, f"model:{hang}"))
    assert (outcome.reason, outcome.liveness) == ("idle", "exited")
    assert len(bench.server.requests) == before + 1
    assert len({request.peer for request in bench.server.requests}) == 1


async def warm_up(sdk):
    """Leave a connection in the pool, from outside any run."""
    url = f"{str(sdk.client.base_url).rstrip('/')}/chat/completions"
    await asyncio.to_thread(sdk.client._client.post, url, json={"messages": []})


@pytest.mark.parametrize("kind", SYNC)
async def test_a_connection_made_before_instrumenting_is_freed_too(bench, connect, kind):
    sdk = connect(kind, instrumented=False)
    await warm_up(sdk)
    instrument(sdk.client)
    outcome = await bench.time_out(bench.start(sdk.ask, "model:silent"))
    first, second = bench.server.requests
    assert (outcome.liveness, first.peer) == ("exited", second.peer)


@pytest.mark.parametrize("hang", ["hang", "silent"])
async def test_a_call_through_a_proxys_tunnel_is_freed(bench, connect, authority, hang):
    bench.server.tunnel = server_context(authority)
    url = bench.server.base_url.replace("http:", "https:")
    sdk = connect("openai", url=url, proxy=bench.server.url)
    outcome = await bench.time_out(bench.start(sdk.ask, f"model:{hang}"))
    assert (outcome.liveness, len(bench.server.requests)) == ("exited", 1)


async def test_a_hung_tls_handshake_is_freed(bench, connect):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(60)
        sdk = connect("openai", url=f"https://127.0.0.1:{listener.getsockname()[1]}")
        run = bench.start(sdk.ask, "hello")
        peer, _ = await asyncio.to_thread(listener.accept)
        with peer:
            hello = await asyncio.to_thread(peer.recv, 1)
            assert (await bench.time_out(run, lambda: hello)).liveness == "exited"


@pytest.mark.parametrize("kind", ASYNC)
@pytest.mark.parametrize("hang", ["hang", "silent"])
async def test_a_hung_async_call_times_out(bench, connect, kind, hang):
    outcome = await bench.time_out(bench.start(connect(kind).ask, f"model:{hang}"))
    assert (outcome.reason, outcome.liveness) == ("idle", "exited")
    assert len(bench.server.requests) == 1


@pytest.mark.parametrize("scheme", ["http", "https"])
@pytest.mark.parametrize("hang", ["hang", "silent"])
async def test_an_async_call_on_a_threads_own_loop_is_freed(bench, trust, hang):
    import httpx2

    async def ask():
        async with instrument(httpx2.AsyncClient(verify=trust, timeout=100)) as client:
            body = {"messages": [{"role": "user", "content": f"model:{hang}"}]}
            await client.post(f"{bench.server.url}/messages", json=body)

    factory = type(asyncio.get_running_loop())

    def agent():
        with asyncio.Runner(loop_factory=factory) as runner:
            runner.run(ask())

    assert (await bench.time_out(bench.start(agent))).liveness == "exited"


async def test_a_cut_body_is_not_taken_for_a_whole_one(bench, connect):
    bench.server.until_close = True
    outcome = await bench.time_out(bench.start(connect("openai").ask, "model:hang"))
    assert (outcome.liveness, outcome.partial) == ("exited", None)


async def test_an_interrupted_agent_sends_nothing_more(bench, connect):
    ask, refused = connect("openai").ask, []

    def agent():
        for prompt in ("model:hang", "hello"):
            try:
                ask(prompt)
            except Interrupted:
                refused.append(prompt)

    await bench.time_out(bench.start(agent))
    assert refused == ["model:hang", "hello"]
    assert len(bench.server.requests) == 1


async def test_a_request_that_waited_for_the_pool_is_not_sent_after_the_interrupt(bench, connect):
    import httpx2

    ask = connect("openai", limits=httpx2.Limits(max_connections=1)).ask
    holder = bench.start(ask, "model:hang")
    await until(lambda: bench.server.stalls)
    waiter = bench.start(ask, "hello")
    await until(lambda: waiter.activity.api_call_count)
    waiter.cancel()
    holder.cancel()
    assert (await bench.outcome(waiter)).liveness == "exited"
    assert [request.prompt for request in bench.server.requests] == ["model:hang"]


@pytest.mark.parametrize("kind", ["openai", "anthropic-async"])
async def test_stopping_some_runs_leaves_the_others_on_that_client_alone(bench, connect, kind):
    ask = connect(kind).ask
    hung = [bench.start(ask, f"model:{hang}") for hang in ("hang", "silent") * 3]
    healthy = [bench.start(ask, "model:slow=0.2") for _ in range(6)]
    await until(lambda: bench.server.stalls == 6 and len(bench.server.requests) == 12)
    for run in hung:
        run.cancel()
        assert (await bench.outcome(run)).liveness == "exited"
    bench.server.tick(12)
    assert [(await bench.outcome(run)).value for run in healthy] == ["1 done."] * 6
    assert len(bench.server.requests) == 12


async def test_a_connection_that_a_run_has_given_back_is_not_cut(bench, connect):
    ask, answered = connect("anthropic").ask, threading.Event()

    def first():
        ask("hello")
        answered.set()
        current().sleep_blocking(100)

    earlier = bench.start(first)
    await until(answered.is_set)
    later = bench.start(ask, "model:slow=0.2")
    await until(lambda: len(bench.server.requests) == 2)
    earlier.cancel()
    await bench.outcome(earlier)
    bench.server.tick(2)
    assert (await bench.outcome(later)).value == "1 done."
    one, two = bench.server.requests
    assert one.peer == two.peer


async def test_a_shared_http2_connection_is_not_cut(bench):
    import httpx2

    with Http2Server() as server, instrument(httpx2.Client(http1=False, http2=True)) as client:
        runs = []
        for count in (1, 2):
            runs.append(bench.start(lambda: client.get(server.url, timeout=100).text))
            await until(lambda count=count: len(server.streams) == count)
        runs[0].cancel()
        await bench.clock.advance(1)
        server.send(server.streams[0], b"unwanted")
        server.send(server.streams[1], b"whole", end=True)
        assert (await bench.outcome(runs[1])).value == "whole"
        assert (await bench.outcome(runs[0])).liveness == "exited"


@pytest.mark.parametrize("kind", ["openai", "anthropic-async"])
async def test_an_http_error_reaches_the_agent_and_fails_the_span(bench, connect, kind):
    outcome = await bench.run(connect(kind).ask, "model:error=400")
    assert outcome.error.status_code == 400
    assert "failed" in outcome.activity.trail[-1]


async def test_failing_retries_time_out_for_lack_of_progress(bench, connect):
    ask, again = connect("openai").ask, threading.Semaphore(0)

    def agent():
        while again.acquire(timeout=60):
            try:
                ask("model:error=400")
            except Exception:
                failures.append(None)

    failures, run = [], bench.start(agent)
    for count in (1, 2, 3):
        again.release()
        await until(lambda count=count: len(failures) == count)
        await bench.clock.advance(STEP)
    again.release()
    outcome = await bench.outcome(run)
    assert (outcome.reason, outcome.activity.api_call_count) == ("progress", 3)


async def test_instrumenting_twice_counts_a_request_once(bench, connect):
    sdk = connect("openai")
    instrument(sdk.client.with_options(timeout=5))
    instrument(sdk.client._client)
    assert (await bench.run(sdk.ask, "hello")).activity.api_call_count == 1


async def test_other_clients_are_not_affected(bench, connect):
    connect("openai")
    outcome = await bench.run(connect("openai", instrumented=False).ask, "hello")
    assert (outcome.value, outcome.activity.api_call_count) == (REPLY, 0)


async def test_outside_a_run_the_client_works_as_before(connect):
    assert await asyncio.to_thread(connect("anthropic").ask, "hello") == REPLY
    assert await connect("openai-async").ask("hello") == REPLY


@pytest.mark.parametrize("library", ["httpx2", "httpx"])
async def test_a_plain_client_keeps_its_hooks_trace_and_timing(bench, trust, library):
    traced, bodies = [], []
    hooks = {"response": [lambda response: bodies.append(response.read())]}
    with importlib.import_module(library).Client(event_hooks=hooks, verify=trust) as client:
        instrument(client)
        options = {"extensions": {"trace": lambda event, info: traced.append(event)}}
        url = f"{bench.server.url}/messages"
        outcome = await bench.run(lambda: client.post(url, json={"messages": []}, **options))
    assert outcome.value.json()["content"][0]["text"] == REPLY
    assert bodies == [outcome.value.content]
    assert outcome.value.elapsed.total_seconds() > 0
    assert traced.count("http11.response_closed.complete") == 1
    assert "done" in outcome.activity.trail[0]


async def test_a_response_that_arrives_whole_closes_its_span(bench):
    import httpx2

    transport = httpx2.MockTransport(lambda request: httpx2.Response(200, text="whole"))
    with instrument(httpx2.Client(transport=transport)) as client:
        outcome = await bench.run(lambda: client.get(bench.server.url).text)
    assert (outcome.value, outcome.activity.last_activity_desc) == ("whole", "API call finished")


async def test_a_pooled_connection_keeps_no_run_alive(bench, connect):
    ask = connect("anthropic").ask
    tracker = (await bench.run(lambda: ask("hello") and weakref.ref(current()))).value
    await bench.collected(tracker)


def test_a_library_without_the_method_that_is_wrapped_is_refused_by_name(monkeypatch, trust):
    import httpx2

    monkeypatch.delattr(httpx2.Client, "_send_single_request")
    with httpx2.Client(verify=trust) as client, pytest.raises(RuntimeError, match="httpx2 2"):
        instrument(client)


async def test_a_client_whose_pool_cannot_be_found_is_still_freed(bench, connect, monkeypatch):
    sdk = connect("openai", instrumented=False)
    with monkeypatch.context() as patch:
        patch.delattr(sdk.client._client, "_transport")
        patch.delattr(sdk.client._client, "_mounts")
        instrument(sdk.client)
    assert (await bench.time_out(bench.start(sdk.ask, "model:silent"))).liveness == "exited"


async def test_without_the_librarys_decoder_compressed_data_is_progress(bench, trust, monkeypatch):
    import httpx2

    def ask():
        body = {"messages": [{"role": "user", "content": "model:slow=1"}], "stream": True}
        with client.stream("POST", f"{bench.server.url}/messages", json=body) as response:
            return b"".join(response.iter_raw())

    bench.server.encoding = "gzip"
    monkeypatch.delattr(httpx2.Response, "_get_content_decoder")
    with httpx2.Client(verify=trust, timeout=100) as client:
        with pytest.warns(RuntimeWarning, match="compressed pings"):
            instrument(client)
        assert b"done." in gzip.decompress((await bench.work_slowly(bench.start(ask))).value)


async def test_the_stack_shows_a_sync_call_that_an_async_agent_put_in_a_thread(bench, connect):
    run = bench.start(asyncio.to_thread, connect("openai").ask, "model:silent")
    await bench.reach(run, lambda: a_thread_is_in("_receive_response_headers"))
    assert "_receive_response_headers" in (await bench.time_out(run)).stack


def test_anything_but_a_client_is_refused():
    import openai

    with pytest.raises(TypeError, match="not the class OpenAI"):
        instrument(openai.OpenAI)
    with pytest.raises(TypeError, match="httpx client, not str"):
        instrument("http://127.0.0.1")
