"""A step counts once, whichever of a framework and its requests see it."""

import pytest

from stallwatch import current
from tests.integrations import frameworks
from tests.support import hang, until

pytestmark = pytest.mark.xdist_group("sdks")


@pytest.mark.parametrize("reports_too", [False, True])
@pytest.mark.parametrize("framework", ["langchain", "pydantic_ai", "openai_agents"])
async def test_a_frameworks_step_counts_once(make, instrumented, server, framework, reports_too):
    import openai

    async def search() -> str:
        """Search the web."""
        if reports_too:
            current().tool_result("search", {}, "found")
        return "found"

    async with openai.AsyncOpenAI(base_url=server.base_url, api_key="-") as client:
        ask = getattr(frameworks, framework)(client, search, False, wired=False)
        outcome = await make(repeat_limit=9).run(ask, "model:tool=search {} " * 4)
    assert outcome.ok
    assert outcome.activity.repeats == 3


@pytest.mark.parametrize("form", ["content blocks", "a command"])
async def test_langchains_own_ids_do_not_hide_a_repeat(make, instrumented, form):
    from langchain_core.messages import AIMessage, ToolMessage
    from langchain_core.messages.content import create_text_block
    from langchain_core.tools import tool
    from langgraph.graph import MessagesState, StateGraph
    from langgraph.prebuilt import ToolNode, ToolRuntime
    from langgraph.types import Command

    @tool
    async def search(runtime: ToolRuntime):
        """Search the web."""
        blocks = [create_text_block("found")]
        if form == "content blocks":
            return blocks
        return Command(
            update={"messages": [ToolMessage(blocks, tool_call_id=runtime.tool_call_id)]}
        )

    graph = StateGraph(MessagesState).add_node("tools", ToolNode([search])).set_entry_point("tools")

    async def agent():
        for number in range(3):
            calls = [{"name": "search", "args": {}, "id": str(number)}]
            await graph.compile().ainvoke({"messages": [AIMessage("", tool_calls=calls)]})

    assert (await make(repeat_limit=9).run(agent)).activity.repeats == 2


@pytest.mark.parametrize("framework", ["langchain", "pydantic_ai", "openai_agents"])
async def test_a_tool_that_is_cut_each_time_is_repeating(
    make, clock, instrumented, server, framework
):
    import openai

    calls = []

    async def search() -> str:
        """Search the web."""
        calls.append(True)
        return await hang() if len(calls) > 1 else "found"

    async with openai.AsyncOpenAI(base_url=server.base_url, api_key="-") as client:
        ask = getattr(frameworks, framework)(client, search, False, wired=False)
        run = make(repeat_limit=9, tool_idle_timeout=10).start(ask, "model:tool=search {} " * 4)
        for count in (2, 3, 4):
            await until(lambda count=count: len(calls) == count)
            await clock.advance(10)
        assert (await run.wait()).activity.repeats == 2
