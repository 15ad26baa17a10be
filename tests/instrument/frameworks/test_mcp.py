"""A real MCP server in a process of its own, and one session that every run shares."""

import asyncio
import subprocess
import sys
import warnings
from pathlib import Path

import pytest

from stallwatch import Limits
from tests.integrations import frameworks
from tests.integrations.driving import STEP, until

pytestmark = [pytest.mark.xdist_group("sdks"), pytest.mark.usefixtures("instrumented")]


@pytest.fixture(scope="module")
def port():
    argv = [sys.executable, Path(__file__).with_name("mcp_server.py")]
    with subprocess.Popen(argv, stdout=subprocess.PIPE, text=True) as process:
        yield int(process.stdout.readline())
        process.kill()


@pytest.fixture
async def session(port):
    """It is opened and closed in one task, as anyio demands, and outside any run."""
    from mcp import ClientSession
    from mcp.client.streamable_http import streamable_http_client

    opened, done = asyncio.Future(), asyncio.Event()

    async def hold():
        transport = streamable_http_client(f"http://127.0.0.1:{port}/mcp")
        async with transport as streams, ClientSession(*streams) as session:
            await session.initialize()
            opened.set_result(session)
            await done.wait()

    holder = asyncio.create_task(hold())
    await asyncio.wait([opened, holder], return_when=asyncio.FIRST_COMPLETED)
    yield opened.result()
    done.set()
    await holder


def steps(outcome):
    return [" ".join(entry.split()[:3]) for entry in outcome.activity.trail]


async def work(bench, session, run, values):
    """Have the server report each value, `STEP` seconds apart, until the run ends."""
    await bench.reach(run, lambda: run.activity.current_tool)
    for progress in values:
        await bench.clock.advance(STEP)
        if run.state != "running":
            break
        await session.call_tool("step", {"progress": progress})
        await bench.reach(run, lambda: run.activity.seconds_since_activity == 0)
    else:
        await session.call_tool("step", {"progress": 0})
    return await bench.outcome(run)


@pytest.mark.parametrize("tool", ["work", "crawl"])
async def test_progress_counts_for_the_calling_run_and_no_other(bench, session, tool):
    hung = bench.start(session.call_tool, "hang")
    await bench.reach(hung, lambda: hung.activity.current_tool)
    outcome = await work(bench, session, bench.start(session.call_tool, tool), range(1, 9))
    assert steps(outcome) == [f"tool {tool}: done"]
    other = await bench.outcome(hung)
    assert other.reason == "idle"
    assert other.activity.current_tool == "hang"
    assert other.liveness == "exited"


async def test_a_run_that_is_stopped_in_any_request_leaves_the_session_open(bench, session):
    run = bench.start(session.read_resource, "example://hang")
    await bench.reach(run, lambda: run.state == "running")
    await session.call_tool("wait_for_reader")
    assert (await bench.time_out(run, lambda: True)).reason == "idle"
    assert (await session.call_tool("hello")).content[0].text == "hello"


async def test_a_notification_that_repeats_the_last_is_not_progress(bench, session):
    outcome = await work(bench, session, bench.start(session.call_tool, "work"), [1] * 9)
    assert outcome.reason == "progress"


@pytest.mark.parametrize("given", ["by name", "by position"])
async def test_your_progress_callback_is_still_called(bench, session, given):
    heard = []

    async def mine(*report):
        heard.append(report)

    async def agent():
        if given == "by name":
            return await session.call_tool(name="hello", progress_callback=mine)
        return await session.call_tool("hello", None, None, mine)

    await bench.run(agent)
    await until(lambda: heard)
    assert heard == [(1, 2, "half")]


async def test_progress_is_asked_for_only_in_a_run_and_until_undo(bench, session, instrumented):
    async def is_asked_for():
        return "progress" in (await session.call_tool("meta")).content[0].text

    assert not await is_asked_for()
    assert (await bench.run(is_asked_for)).value
    instrumented()
    assert (await bench.run(is_asked_for)).value is False


@pytest.mark.parametrize(("tool", "ending"), [("fail", "failed"), ("sign_in", "done")])
async def test_an_error_is_a_failed_tool_unless_it_asks_for_consent(bench, session, tool, ending):
    assert steps(await bench.run(session.call_tool, tool)) == [f"tool {tool}: {ending}"]


async def test_clean_up_after_the_interrupt_works(bench, session):
    answers = []

    async def agent():
        try:
            await session.call_tool("hang")
        finally:
            answers.append((await session.call_tool("hello")).content[0].text)

    run = bench.start(agent)
    await bench.time_out(run, lambda: run.activity.current_tool)
    assert answers == ["hello"]


@pytest.mark.parametrize("framework", ["langchain", "pydantic_ai", "openai_agents"])
async def test_a_frameworks_tool_that_calls_mcp_is_one_tool(bench, session, client, framework):
    async def search() -> str:
        """Search the web."""
        return (await session.call_tool("work")).content[0].text

    ask = getattr(frameworks, framework)(client, search, False, wired=False)

    async def agent():
        await ask("model:tool=search {}")
        await session.call_tool("hello")

    outcome = await work(bench, session, bench.start(agent), range(1, 9))
    tools = [step for step in steps(outcome) if step.startswith("tool")]
    assert tools == ["tool search: done", "tool hello: done"]


async def test_a_cut_tool_gives_an_error_result_and_leaves_the_session_open(bench, session):
    async def agent():
        return await session.call_tool("hang"), await session.call_tool("meta")

    run = bench.start(agent, limits=Limits(tool_idle_timeout=10))
    await bench.reach(run, lambda: run.activity.current_tool)
    await bench.clock.advance(10)
    cut, later = (await bench.outcome(run)).value
    assert (cut.is_error, later.is_error) == (True, False)
    assert "stalled" in cut.content[0].text


async def test_a_call_that_is_repeated_ends_the_run(bench, session):
    async def agent():
        while True:
            await session.call_tool("hello")
            await bench.clock.advance(0)

    outcome = await bench.outcome(bench.start(agent, limits=Limits(repeat_limit=3)))
    assert '"hello" (3 in a row)' in outcome.message


async def test_a_call_that_is_cut_each_time_is_repeating(bench, session):
    calls = asyncio.Semaphore(0)

    async def agent():
        for _ in range(3):
            calls.release()
            await session.call_tool("hang")

    run = bench.start(agent, limits=Limits(tool_idle_timeout=10, repeat_limit=9))
    for _ in range(3):
        await calls.acquire()
        await bench.clock.advance(10)
    assert (await bench.outcome(run)).activity.repeats == 2


async def test_the_old_name_of_is_error_is_left_alone(bench, session, monkeypatch):
    """FastMCP adds it, with a warning for whoever reads it."""
    from mcp.types import CallToolResult

    deprecated = property(lambda _: warnings.warn("isError", DeprecationWarning, stacklevel=1))
    monkeypatch.setattr(CallToolResult, "isError", deprecated, raising=False)
    assert (await bench.run(session.call_tool, "hello")).ok
