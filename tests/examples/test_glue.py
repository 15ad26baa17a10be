"""The glue in examples/glue. tests/agents/test_glue_in_hosts.py runs each file in its host."""

import asyncio
import runpy
from functools import partial

import pytest

import stallwatch
from examples.model_server import REPLY, ModelServer
from tests.support import ROOT, until

pytestmark = pytest.mark.xdist_group("sdks")  # so that only one worker imports them

GLUE = ROOT / "examples" / "glue"


@pytest.mark.parametrize("host", ["nanobot", "hermes", "langgraph"])
def test_a_hosts_glue_has_twenty_lines_at_most(host):
    assert len((GLUE / f"for_{host}.py").read_text().splitlines()) <= 20


async def test_a_graphs_stall_is_explained_and_its_next_message_answered(monkeypatch, clock):
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI
    from langgraph.checkpoint.memory import InMemorySaver

    undo = stallwatch.instrument()
    monkeypatch.setattr(stallwatch, "instrument", lambda: None)  # So that it can be undone.
    monkeypatch.setattr(stallwatch, "Supervisor", partial(stallwatch.Supervisor, clock=clock))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    glue = runpy.run_path(str(GLUE / "for_langgraph.py"))

    async def ask(text):
        state = await glue["reply"](graph, {"messages": [text]}, {"configurable": {"thread_id": 7}})
        return state["messages"][-1].text

    with ModelServer() as server:
        model = ChatOpenAI(model="m", base_url=server.base_url, api_key="unused", streaming=True)
        graph = create_agent(model, checkpointer=InMemorySaver())
        try:
            hung = asyncio.create_task(ask("model:hang"))
            await until(lambda: server.stalls)
            await clock.advance(3600)
            assert "timed out after 30 min" in await hung
            assert await ask("hello") == REPLY
        finally:
            await glue["supervisor"].shutdown()
            await model.root_async_client.close()
            undo()
