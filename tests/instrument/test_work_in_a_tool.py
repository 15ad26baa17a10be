"""What a tool hands to a pool or a thread counts for that tool, and what a cut refuses."""

import asyncio
import contextlib
import functools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from examples.model_server import REPLY
from stallwatch import Limits, Stalled, current
from tests.integrations.driving import STEP, Bench, until
from tests.support import kinds

pytestmark = pytest.mark.usefixtures("instrumented")
TOOL_LIMIT = STEP + 10
LIMITS = Limits(tool_idle_timeout=TOOL_LIMIT)


def in_a_pool(work):
    with ThreadPoolExecutor() as pool:
        return pool.submit(work).result()


def in_a_thread(work):
    results = []

    def keep_the_result():
        with contextlib.suppress(Exception):
            results.append(work())

    (thread := threading.Thread(target=keep_the_result)).start()
    thread.join()
    return results[0]


def with_retries(request, *args):
    """As an SDK does, which takes any failure for a fault of the network."""
    for _ in range(2):
        with contextlib.suppress(Exception):
            return request(*args)
    return request(*args)


async def cut_the_tool(bench, agent):
    run = bench.start(agent, limits=LIMITS)
    await bench.reach(run, lambda: bench.server.stalls)
    await bench.clock.advance(TOOL_LIMIT)
    return run


@pytest.mark.parametrize("hand_over", [in_a_pool, in_a_thread])
async def test_a_reply_that_is_read_elsewhere_is_the_tools_progress(bench, connect, hand_over):
    ask = connect("requests").ask

    def agent():
        with current().tool("summarise"):
            reply = hand_over(lambda: ask("model:slow"))
            current().checkpoint()
        return reply

    outcome = await bench.work_slowly(bench.start(agent, limits=LIMITS))
    assert outcome.value.endswith("done.")


async def test_a_request_that_hangs_in_a_job_is_cut_with_the_tool(bench, connect):
    ask = connect("requests").ask

    def agent():
        with current().tool("summarise"):
            in_a_pool(lambda: ask("model:silent"))

    outcome = await bench.outcome(await cut_the_tool(bench, agent))
    assert (outcome.reason, outcome.liveness) == ("stalled", "exited")


async def test_of_two_tools_in_threads_only_the_silent_one_is_cut(bench, connect):
    ask = connect("requests").ask

    def tool(prompt):
        with contextlib.suppress(Stalled), current().tool(prompt):
            ask(prompt)

    def agent():
        threads = [threading.Thread(target=tool, args=[f"model:{w}"]) for w in ("silent", "slow")]
        for step in (threading.Thread.start, threading.Thread.join):
            for thread in threads:
                step(thread)

    run = bench.start(agent, limits=LIMITS)
    await bench.reach(run, lambda: len(bench.server.requests) == 2)
    trail = (await bench.work_slowly(run)).activity.trail
    assert [each.split(" after")[0] for each in trail[:2]] == [
        "API call: failed",
        "tool model:silent: failed",
    ]
    assert trail[-1].startswith("tool model:slow: done")


async def test_a_tool_in_a_thread_hears_the_thread_that_it_starts(
    make, clock, server, connect, events
):
    bench, ask = Bench(make(), clock, server), connect("requests").ask

    def tool():
        with current().tool("summarise"):
            return in_a_thread(lambda: ask("model:slow"))

    outcome = await bench.work_slowly(bench.start(lambda: in_a_thread(tool), limits=LIMITS))
    assert outcome.value.endswith("done.")
    assert "stalled" not in kinds(events)


async def test_a_silence_that_a_thread_announces_is_allowed_to_its_tool(make, clock, events):
    may_end = threading.Event()

    def build():
        with current().tool("build", idle_timeout=10 * TOOL_LIMIT):
            may_end.wait(60)

    def agent():
        with current().tool("release"):
            in_a_thread(build)

    run = make().start(agent, limits=LIMITS)
    await until(lambda: len(run.activity.trail) == 2)
    await clock.advance(TOOL_LIMIT)
    may_end.set()
    assert (await run.wait()).ok
    assert "stalled" not in kinds(events)


async def test_a_calls_own_limit_cuts_its_request_in_a_thread(bench, connect):
    ask = connect("requests").ask

    def agent():
        with current().api_call(idle_timeout=TOOL_LIMIT):
            in_a_thread(lambda: ask("model:silent"))

    run = bench.start(agent, limits=Limits(first_token_timeout=1))
    await bench.reach(run, lambda: bench.server.stalls)
    await bench.clock.advance(TOOL_LIMIT - 1)
    assert "failed" not in "".join(run.activity.trail)
    await bench.clock.advance(1)
    assert (await bench.outcome(run)).liveness == "exited"


async def test_a_background_threads_reply_hides_no_stalled_call(bench, connect):
    ask = connect("requests").ask

    def ask_until_cut():
        with contextlib.suppress(OSError):
            ask("model:slow")

    async def agent():
        threading.Thread(target=ask_until_cut).start()
        with current().api_call():
            await asyncio.Future()

    run = bench.start(agent, limits=Limits(first_token_timeout=TOOL_LIMIT))
    await bench.reach(run, lambda: bench.server.requests)
    await bench.clock.advance(STEP)
    bench.server.tick()
    await bench.reach(run, lambda: run.activity.seconds_since_progress == 0)
    await bench.clock.advance(TOOL_LIMIT - STEP)
    assert (await bench.outcome(run)).reason == "stalled"


async def test_a_worker_that_began_outside_a_tool_is_heard_by_it(bench, connect):
    ask = connect("requests").ask

    def agent():
        is_wanted = threading.Event()
        worker = threading.Thread(target=lambda: is_wanted.wait(60) and ask("model:slow"))
        worker.start()
        with current().tool("summarise"):
            is_wanted.set()
            worker.join()
            current().checkpoint()

    assert (await bench.work_slowly(bench.start(agent, limits=LIMITS))).ok


async def test_a_tools_cut_spares_the_request_of_a_thread_that_it_started(bench, connect):
    ask, replies = connect("requests").ask, []
    worker = threading.Thread(target=lambda: replies.append(ask("model:slow")))

    def agent():
        with contextlib.suppress(Stalled), current().tool("search"):
            worker.start()
            current().sleep_blocking(60)
        worker.join()

    run = bench.start(agent, limits=LIMITS)
    await bench.reach(run, lambda: bench.server.requests)
    while "tool search: failed" not in "".join(run.activity.trail):
        await bench.clock.advance(1)
    bench.server.tick(100)
    assert (await bench.outcome(run)).ok
    assert replies[0].endswith("done.")


async def test_a_retry_of_a_cut_tools_request_is_refused_after_the_runs_end_too(bench, connect):
    get, has_failed, may_retry = connect("requests").get, threading.Event(), threading.Event()

    def agent():
        with current().tool("search"):
            with contextlib.suppress(Exception):
                get("/search?silent")
            has_failed.set()
            may_retry.wait(60)
            get("/search?silent")

    run = await cut_the_tool(bench, agent)
    await until(has_failed.is_set)
    run.cancel()
    may_retry.set()
    assert ((await bench.outcome(run)).liveness, bench.server.stalls) == ("exited", 1)


async def test_a_worker_that_began_in_a_cut_tool_serves_the_next(bench, connect):
    ask, is_wanted, replies = connect("requests").ask, threading.Event(), []
    worker = threading.Thread(target=lambda: is_wanted.wait(60) and replies.append(ask("hello")))

    async def agent():
        with contextlib.suppress(Stalled), current().tool("search"):
            worker.start()
            await asyncio.Event().wait()
        is_wanted.set()
        await asyncio.to_thread(worker.join)

    run = bench.start(agent, limits=LIMITS)
    await bench.clock.advance(TOOL_LIMIT)
    assert (await bench.outcome(run)).ok
    assert replies == [REPLY]


@pytest.mark.parametrize("kind", ["httpx2", "requests"])
async def test_a_cut_request_is_not_sent_again_but_clean_up_is(bench, connect, kind):
    get, cleaned_up = connect(kind).get, []

    def agent():
        with current().tool("search"):
            try:
                with_retries(get, "/search?silent")
            finally:
                cleaned_up.append(get("/page"))

    outcome = await bench.outcome(await cut_the_tool(bench, agent))
    assert (outcome.reason, outcome.liveness) == ("stalled", "exited")
    assert [request.path for request in bench.server.requests] == ["/search?silent", "/page"]
    assert cleaned_up == [f" {REPLY} "]


@pytest.mark.parametrize("kind", ["httpx2", "requests"])
async def test_a_jobs_request_is_not_sent_again_after_the_runs_interrupt(bench, connect, kind):
    async def agent():
        await asyncio.to_thread(with_retries, connect(kind).get, "/search?silent")

    assert (await bench.time_out(bench.start(agent))).liveness == "exited"
    assert len(bench.server.requests) == 1


async def test_clean_up_that_hangs_in_a_cut_tool_is_cut_with_the_run(bench, connect):
    get = connect("requests").get

    def agent():
        with current().tool("search"):
            try:
                get("/search?silent")
            finally:
                get("/page?silent")

    run = await cut_the_tool(bench, agent)
    await until(lambda: bench.server.stalls == 2)
    run.cancel()
    assert (await bench.outcome(run)).liveness == "exited"


@pytest.mark.parametrize("kind", ["httpx2-async", "requests", "aiohttp"])
@pytest.mark.parametrize("differs_in", ["query", "body", "port"])
async def test_clean_up_that_is_nearly_the_cut_request_is_sent(bench, connect, kind, differs_in):
    http, seen = connect(kind), []

    async def serve(reader, writer):
        await reader.readuntil(b"}")
        seen.append(writer)
        if len(seen) > 1:
            writer.write(b"HTTP/1.1 204 No Content\r\nconnection: close\r\n\r\n")
        await reader.read()
        writer.close()

    async def post(port, query="slow", body="slow"):
        url = f"http://127.0.0.1:{port.sockets[0].getsockname()[1]}/chat?{query}"
        await http.call(lambda: http.client.post(url, json={"text": body}))

    async def agent():
        try:
            await asyncio.wait([asking := asyncio.create_task(post(one))])
        finally:
            await asyncio.gather(asking, return_exceptions=True)
            await post(**{"port": one, differs_in: other if differs_in == "port" else "stopped"})

    listen = functools.partial(asyncio.start_server, serve, "127.0.0.1")
    async with await listen() as one, await listen() as other:
        outcome = await bench.time_out(bench.start(agent), lambda: seen)
        assert (outcome.error, len(seen)) == (None, 2)
        await until(lambda: all(writer.is_closing() for writer in seen))


async def test_a_request_that_an_earlier_tool_lost_is_clean_up_like_any_other(bench, connect):
    get = connect("requests").get

    def agent():
        for _ in range(2):
            with contextlib.suppress(Stalled), current().tool("search"):
                try:
                    current().sleep_blocking(60 * len(bench.server.requests))
                finally:
                    get("/search?silent")

    run = await cut_the_tool(bench, agent)
    await bench.reach(
        run, lambda: "failed" in "".join(run.activity.trail) and run.activity.current_tool
    )
    await bench.clock.advance(TOOL_LIMIT)
    await bench.reach(run, lambda: bench.server.stalls == 2)
