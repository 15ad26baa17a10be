"""`tool_idle_timeout` frees an async agent from a plain function that hangs in a thread."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from anyio.to_thread import run_sync

from examples.model_server import REPLY
from stallwatch import Limits, Stalled, current
from tests.integrations import frameworks
from tests.support import turns, until

pytestmark = [pytest.mark.xdist_group("sdks"), pytest.mark.usefixtures("instrumented")]

LIMITS = Limits(tool_idle_timeout=10, repeat_limit=9)
CALL = {"type": "tool_call", "name": "search", "args": {}, "id": "1"}


@pytest.fixture
def threads():
    """Those in which `search` is hanging."""
    return []


@pytest.fixture
def search(bench, threads):
    release = threading.Event()

    def search(query: str = "") -> str:
        """Search the web."""
        threads.append(threading.current_thread())
        release.wait(120)
        threads.pop()
        return "late"

    search.release = release.set
    yield search
    release.set()


async def cut(bench, run, threads, count=1):
    await bench.reach(run, lambda: len(threads) == count)
    await bench.clock.advance(10)


@pytest.mark.parametrize("framework", ["langchain", "pydantic_ai", "openai_agents"])
async def test_the_model_is_told_and_the_turn_goes_on(bench, client, search, threads, framework):
    ask = getattr(frameworks, framework)(client, search, False, wired=False)
    run = bench.start(ask, "model:tool=search {} " * 3, limits=LIMITS)
    for count in (1, 2, 3):
        await cut(bench, run, threads, count)
    outcome = await bench.outcome(run)
    assert outcome.value == REPLY
    assert len(threads) == 3
    assert "stalled" in bench.server.requests[-1].body["messages"][-1]["content"]
    assert outcome.activity.trail.count("tool search: failed after 10 s") == 3
    assert outcome.activity.repeats == 2


@pytest.mark.parametrize("to_thread", [asyncio.to_thread, run_sync], ids=["asyncio", "anyio"])
async def test_a_block_around_a_thread_raises(bench, search, threads, to_thread):
    async def agent():
        with pytest.raises(Stalled), current().tool("search"):
            await to_thread(search)
        return "went on"

    await cut(bench, run := bench.start(agent, limits=LIMITS), threads)
    assert (await bench.outcome(run)).value == "went on"
    assert threads


@pytest.mark.parametrize("form", ["Tool", "BaseTool"])
async def test_langchains_other_kinds_of_tool(bench, search, threads, form):
    from langchain_core.tools import BaseTool, Tool

    class Search(BaseTool):
        def _run(self, query: str):
            return search()

    named = {"name": "search", "description": "Search."}
    tool = Tool(func=search, **named) if form == "Tool" else Search(**named)
    run = bench.start(tool.ainvoke, CALL | {"args": {"query": "a"}}, limits=LIMITS)
    await cut(bench, run, threads)
    assert (await bench.outcome(run)).value.status == "error"


async def test_a_langchain_tool_that_ends_late_is_no_progress(bench, search, threads):
    from langchain_core.tools import tool

    pool, went_on = ThreadPoolExecutor(), asyncio.Event()
    asyncio.get_running_loop().set_default_executor(pool)

    async def agent():
        await tool(search).ainvoke(CALL)
        went_on.set()
        await asyncio.Event().wait()

    await cut(bench, run := bench.start(agent, limits=LIMITS), threads)
    await until(went_on.is_set)
    await bench.clock.advance(5)
    search.release()
    pool.shutdown()
    assert run.activity.seconds_since_activity == 5


async def test_a_langchain_tool_is_not_cut_while_it_waits_for_the_pool(bench, search, threads):
    from langchain_core.tools import tool

    loop = asyncio.get_running_loop()
    loop.set_default_executor(ThreadPoolExecutor(1))
    other = loop.run_in_executor(None, search)
    run = bench.start(tool(search).ainvoke, CALL, limits=LIMITS)
    await turns()
    await bench.clock.advance(30)
    search.release()
    await other
    assert (await bench.outcome(run)).value.content == "late"


async def test_a_langchain_tools_own_timeout_is_raised_as_it_is(bench):
    from langchain_core.tools import tool

    @tool
    def search() -> str:
        """Search the web."""
        raise TimeoutError("its own")

    assert str((await bench.run(search.ainvoke, CALL)).error) == "its own"
