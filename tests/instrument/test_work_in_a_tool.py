"""What a tool hands to a pool or a thread counts for that tool, and is cut with it."""

import asyncio
import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from examples.model_server import REPLY
from stallwatch import Limits, Stalled, current
from tests.integrations.driving import STEP, until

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


@pytest.mark.parametrize("hand_over", [in_a_pool, in_a_thread])
async def test_a_request_that_hangs_elsewhere_is_cut_with_the_tool(bench, connect, hand_over):
    ask = connect("requests").ask

    def agent():
        with current().tool("summarise"):
            hand_over(lambda: ask("model:silent"))

    outcome = await bench.outcome(await cut_the_tool(bench, agent))
    assert (outcome.reason, outcome.liveness) == ("stalled", "exited")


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
