"""What each HTTP layer hears, and what an interrupt does to a request."""

import asyncio
import functools
import inspect
import socket
import threading
import weakref
from concurrent.futures import Future, ThreadPoolExecutor

import psutil
import pytest

from examples.model_server import REPLY
from stallwatch import Interrupted, current
from stallwatch.integrations import http
from tests.instrument.threads import in_thread
from tests.integrations.driving import ENDED, IDLE, STEP, until
from tests.integrations.servers import server_context

SYNC = ["httpx", "httpx2", "requests", "urllib3"]
KINDS = [*SYNC, "httpx2-async", "aiohttp"]
STACKS = ["httpx2", "urllib3", "aiohttp"]
SLOW_REPLY = "1 2 3 4 5 6 7 8 9 done."
HEADERS = b"HTTP/1.1 200 OK\r\ncontent-length: 9\r\n\r\n"

pytestmark = pytest.mark.usefixtures("instrumented")


def in_role(role, agent, *args):
    """Gives an agent that makes this call and waits for it, and a future of the call's result.

    The call is made by the "agent" itself, by a "job" or by a "thread". An async one has a task.
    """
    future = Future()

    def work():
        try:
            future.set_result(agent(*args))
        except BaseException as error:
            future.set_result(error)

    async def work_async():
        try:
            call = current().bind(agent, shared=role == "thread")
            future.set_result(await call(*args))
        except BaseException as error:
            future.set_result(error)

    async def in_task():
        await asyncio.wait([asyncio.create_task(work_async())])
        await asyncio.Event().wait()

    def in_thread():
        (thread := threading.Thread(target=work, daemon=True)).start()
        thread.join()

    def in_job():
        with ThreadPoolExecutor() as pool:
            pool.submit(work)

    def then_hang():
        {"agent": work, "job": in_job, "thread": in_thread}[role]()
        current().sleep_blocking(600)

    return in_task if inspect.iscoroutinefunction(agent) else then_hang, future


def beside_a_stuck_agent(bench, role, agent, *args):
    """A run that waits for `agent`, and then hangs. Gives it, and a wait for `agent`'s result."""
    stuck, future = in_role(role, agent, *args)

    async def result():
        await until(future.done)
        return future.result()

    return bench.start(stuck), result


@pytest.mark.parametrize("kind", KINDS)
async def test_another_request_is_a_sign_of_life_and_no_iteration(bench, connect, kind):
    run = bench.start(connect(kind).get, "/page?slow=9")
    await bench.reach(run, lambda: bench.server.requests)
    while run.state not in ENDED:
        bench.server.tick()
        await until(lambda: run.activity.seconds_since_activity == 0)
        await bench.clock.advance(STEP)
    outcome = await bench.outcome(run)
    assert outcome.reason == "progress"
    assert outcome.activity.api_call_count == 0


@pytest.mark.parametrize("kind", STACKS)
@pytest.mark.parametrize("encoding", [None, "gzip"])
async def test_a_model_call_is_known_by_its_reply_on_any_path(bench, connect, kind, encoding):
    bench.server.encoding = encoding
    outcome = await bench.work_slowly(bench.start(connect(kind).get, "/events?slow"))
    assert "done." in outcome.value
    assert outcome.activity.api_call_count == 1


@pytest.mark.parametrize("kind", STACKS)
async def test_each_megabyte_of_a_download_is_progress(bench, connect, kind):
    outcome = await bench.work_slowly(bench.start(connect(kind).get, "/download"))
    assert len(outcome.value) == 9_900_000


@pytest.mark.parametrize("kind", ["requests", "urllib3", "aiohttp"])
@pytest.mark.parametrize(
    ("encoding", "split", "until_close"), [("gzip", None, False), ("br", 5, False), (None, 3, True)]
)
async def test_content_and_pings_differ_however_the_body_is_sent(
    bench, connect, kind, encoding, split, until_close
):
    bench.server.encoding, bench.server.split = encoding, split
    bench.server.until_close = until_close
    ask = connect(kind).ask
    assert (await bench.keep_pinging(bench.start(ask, "model:pings"))).reason == "progress"
    outcome = await bench.work_slowly(bench.start(ask, "model:slow=2"))
    assert outcome.value.endswith("19 done.")
    assert outcome.activity.trail[0].startswith("API call: done")


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("scheme", ["http", "https"])
@pytest.mark.parametrize("script", ["hang", "silent"])
async def test_a_call_is_cut_on_a_connection_from_outside_any_run(bench, connect, kind, script):
    client = connect(kind)
    await client.call(client.ask, "hello")
    run, result = beside_a_stuck_agent(bench, "agent", client.ask, f"model:{script}")
    await bench.time_out(run)
    assert isinstance(await result(), Interrupted | asyncio.CancelledError)
    first, second = bench.server.requests
    assert first.peer == second.peer


@pytest.mark.parametrize("kind", ["httpx", "requests", "aiohttp"])
@pytest.mark.parametrize("script", ["hang", "silent"])
async def test_a_call_through_a_proxys_tunnel_is_cut(bench, connect, authority, kind, script):
    server = bench.server
    server.tunnel = server_context(authority)
    client = connect(kind, server.url.replace("http:", "https:"), proxy=server.url)
    run, result = beside_a_stuck_agent(bench, "agent", client.ask, f"model:{script}")
    assert (await bench.time_out(run)).activity.api_call_count == 1
    assert isinstance(await result(), Interrupted)


@pytest.mark.parametrize("kind", ["httpx2-async", "aiohttp"])
@pytest.mark.parametrize("role", ["agent", None], ids=["in a task of its own", "cancelled too"])
@pytest.mark.parametrize("answer", [b"", HEADERS], ids=["silent", "hang"])
async def test_a_cut_connection_does_not_wait_for_a_frozen_server_to_end_tls(
    bench, connect, authority, kind, role, answer
):
    def serve():
        peer = server_context(authority).wrap_socket(listener.accept()[0], server_side=True)
        peer.recv(1)
        peer.sendall(answer)
        return peer

    def is_connected():
        return any(each.raddr == address for each in psutil.Process().net_connections())

    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(60)
        address = listener.getsockname()
        ask = connect(kind, f"https://127.0.0.1:{address[1]}").ask
        run = beside_a_stuck_agent(bench, role, ask, "hi")[0] if role else bench.start(ask, "hi")
        with await asyncio.to_thread(serve):
            await bench.time_out(run, is_connected)
            async with asyncio.timeout(10):  # asyncio would wait for 30 s.
                await until(lambda: not is_connected())


@pytest.mark.parametrize("kind", ["httpx", "requests", "aiohttp"])
@pytest.mark.parametrize("waits_for", ["a handshake", "a tunnel"])
async def test_a_call_that_has_no_connection_yet_is_cut(bench, connect, kind, waits_for):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(60)
        address = f"127.0.0.1:{listener.getsockname()[1]}"
        proxy = f"http://{address}" if waits_for == "a tunnel" else None
        client = connect(kind, f"https://{address}", proxy=proxy)
        run, result = beside_a_stuck_agent(bench, "agent", client.ask, "hello")
        peer, _ = await asyncio.to_thread(listener.accept)
        with peer:
            greeting = await asyncio.to_thread(peer.recv, 1)
            await bench.time_out(run, lambda: greeting)
            assert isinstance(await result(), Interrupted)


@pytest.mark.parametrize("kind", STACKS)
async def test_a_cut_body_is_not_taken_for_a_whole_one(bench, connect, kind):
    bench.server.until_close = True
    run, result = beside_a_stuck_agent(bench, "agent", connect(kind).ask, "model:hang")
    await bench.time_out(run)
    assert isinstance(await result(), Interrupted)


@pytest.mark.parametrize("kind", STACKS)
async def test_a_connection_that_a_run_has_given_back_is_not_cut(bench, connect, kind):
    client = connect(kind)
    earlier, result = beside_a_stuck_agent(bench, "agent", client.ask, "hello")
    await result()
    later = bench.start(client.ask, "model:slow=0.2")
    await until(lambda: len(bench.server.requests) == 2)
    earlier.cancel()
    await bench.outcome(earlier)
    bench.server.tick(2)
    assert (await bench.outcome(later)).value == "1 done."
    one, two = bench.server.requests
    assert one.peer == two.peer


@pytest.mark.parametrize("kind", KINDS)
async def test_after_an_interrupt_clean_up_works_and_a_model_request_is_refused(
    bench, connect, kind
):
    client, seen = connect(kind), []

    async def agent():
        try:
            await client.call(client.ask, "model:hang")
        finally:
            seen.append(await client.call(client.get, "/page"))
            with pytest.raises(Interrupted):
                await client.call(client.ask, "hello")
            seen.append("refused")

    await bench.time_out(bench.start(agent))
    assert seen == [f" {REPLY} ", "refused"]
    assert len(bench.server.requests) == 2


@pytest.mark.parametrize("kind", STACKS)
async def test_a_typing_indicator_hides_no_hang(bench, connect, kind):
    client, due, sent = connect(kind), asyncio.Semaphore(0), []

    async def show_typing():
        while await due.acquire():
            sent.append(await client.call(client.get, "/page"))

    async def agent():
        typing = asyncio.create_task(show_typing())
        try:
            await client.call(client.ask, "model:silent")
        finally:
            typing.cancel()

    run = bench.start(agent)
    await bench.reach(run, lambda: bench.server.stalls)
    for count in (1, 2, 3):
        due.release()
        await bench.reach(run, lambda count=count: len(sent) == count)
        await bench.clock.advance(STEP)
    outcome = await bench.outcome(run)
    assert outcome.reason == "progress"
    assert outcome.activity.seconds_since_progress == 2 * IDLE


@pytest.mark.parametrize("kind", ["httpx2", "requests", "urllib3", "aiohttp"])
@pytest.mark.parametrize("script", ["hang", "silent"])
@pytest.mark.parametrize(
    ("role", "is_model", "raises_interrupted"),
    [
        ("agent", False, True),
        ("job", False, False),
        ("job", True, True),
        ("thread", True, False),
    ],
)
async def test_what_a_cut_raises_depends_on_whose_request_it_is(
    bench, connect, kind, script, role, is_model, raises_interrupted
):
    client = connect(kind)
    call = (client.ask, f"model:{script}") if is_model else (client.get, f"/page?{script}")
    run, result = beside_a_stuck_agent(bench, role, *call)
    await bench.time_out(run)
    if kind == "aiohttp" and not is_model:  # It runs in a spawned task, which others may share.
        raises_interrupted = False
    assert isinstance(await result(), Interrupted if raises_interrupted else client.errors)


@pytest.mark.parametrize("kind", ["httpx2", "urllib3"])
async def test_a_started_threads_other_requests_are_neither_heard_nor_cut(bench, connect, kind):
    get, futures = connect(kind).get, []

    async def agent():
        futures.append(in_thread(get, "/events?slow"))
        await asyncio.Event().wait()

    outcome = await bench.time_out(bench.start(agent), lambda: bench.server.requests)
    assert outcome.activity.last_activity_desc == ""
    bench.server.tick(10)
    assert "done." in await asyncio.wrap_future(futures[0])


@pytest.mark.parametrize("kind", STACKS)
async def test_a_started_thread_is_outside_a_run_that_was_interrupted(bench, connect, kind):
    ask, futures = connect(kind).ask, []

    async def agent():
        try:
            await asyncio.Event().wait()
        finally:
            is_async = inspect.iscoroutinefunction(ask)
            futures.append(
                asyncio.create_task(ask("hello")) if is_async else in_thread(ask, "hello")
            )

    await bench.time_out(bench.start(agent), lambda: True)
    assert await asyncio.wrap_future(futures[0]) == REPLY


@pytest.mark.parametrize("kind", STACKS)
async def test_an_http_error_is_a_failed_call(bench, connect, kind):
    outcome = await bench.run(connect(kind).ask, "model:error=503")
    assert outcome.activity.trail == ("API call: failed after 0 s",)


@pytest.mark.parametrize("kind", STACKS)
async def test_a_pooled_connection_keeps_no_run_alive(bench, connect, kind):
    client = connect(kind)

    async def agent():
        await client.call(client.ask, "hello")
        return weakref.ref(current())

    tracker = (await bench.run(agent)).value
    if kind == "aiohttp":  # The loop keeps the context in which a socket was opened.
        await client.client.close()
    await bench.collected(tracker)


@pytest.mark.parametrize("kind", ["httpx2", "httpx-async"])
async def test_beside_the_integration_every_request_is_one_api_call(bench, connect, kind):
    client = connect(kind)
    http.instrument(client.client)
    assert (await bench.run(client.ask, "hello")).activity.api_call_count == 1
    assert (await bench.run(client.get, "/page")).activity.api_call_count == 1


async def test_reading_a_reply_that_has_all_arrived_is_progress(bench, connect):
    session, idle = connect("aiohttp").client, []

    async def agent():
        body = {"messages": [], "stream": True}
        async with session.post(f"{bench.server.url}/v1/messages", json=body) as response:
            await response.content.wait_eof()
            await bench.clock.sleep(STEP)
            await response.content.readany()
            idle.append(current().snapshot().seconds_since_progress)

    run = bench.start(agent)
    await bench.reach(run, lambda: "done" in "".join(run.activity.trail))
    await bench.clock.advance(STEP)
    await bench.outcome(run)
    assert idle == [0]


@pytest.mark.parametrize("kind", ["requests", "aiohttp"])
async def test_a_reply_that_is_closed_early_ends_its_call(bench, connect, kind):
    body = {"messages": [{"role": "user", "content": "model:hang"}], "stream": True}
    post = functools.partial(
        connect(kind).client.post, f"{bench.server.url}/v1/messages", json=body
    )

    def with_requests():
        with post(stream=True) as response:
            next(line for line in response.iter_lines() if b"Hello" in line)

    async def with_aiohttp():
        async with post() as response:
            while b"Hello" not in await response.content.readline():
                pass

    outcome = await bench.run(with_aiohttp if kind == "aiohttp" else with_requests)
    assert outcome.activity.trail == ("API call: done in 0 s",)
