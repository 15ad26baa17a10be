"""The many shapes of a Runnable. test_frameworks.py has what all frameworks share."""

import asyncio

import pytest

from examples.model_server import REPLY
from stallwatch import current
from tests.integrations.driving import until
from tests.integrations.frameworks import langchain_model

pytestmark = pytest.mark.xdist_group("sdks")  # so that only one worker imports them


@pytest.fixture
def instrument():
    from stallwatch.integrations.langchain import instrument

    return instrument


@pytest.fixture
def model(client):
    return langchain_model(client, stream=True)


@pytest.fixture
def listener():
    from langchain_core.callbacks import BaseCallbackHandler

    class Listener(BaseCallbackHandler):
        calls = 0

        def on_llm_end(self, *args, **kwargs):
            self.calls += 1

    return Listener()


def graph_of(node):
    from langgraph.graph import START, MessagesState, StateGraph

    return StateGraph(MessagesState).add_node("node", node).add_edge(START, "node").compile()


def shaped(shape, model):
    """A Runnable of that shape around `model`, and an input for it."""
    from langchain_core.output_parsers import StrOutputParser

    async def node(state):
        return {"messages": await model.ainvoke(state["messages"])}

    if shape == "graph":
        return graph_of(node), {"messages": ["hello"]}
    return model | StrOutputParser() if shape == "chain" else model, "hello"


@pytest.mark.parametrize("shape", ["model", "chain", "graph"])
@pytest.mark.parametrize("given", ["before", "after", "to the call"])
async def test_your_callbacks_still_run_and_a_call_is_counted_once(
    bench, instrument, model, listener, shape, given
):
    runnable, prompt = shaped(shape, model)
    config = {"callbacks": [listener]}
    if given == "before":
        runnable = runnable.with_config(config)
    runnable = instrument(instrument(runnable))
    if given == "after":
        runnable = runnable.with_config(config)
    outcome = await bench.run(runnable.ainvoke, prompt, config if given == "to the call" else None)
    assert (outcome.ok, outcome.activity.api_call_count, listener.calls) == (True, 1, 1)


async def test_a_model_stays_instrumented_when_tools_are_bound(bench, instrument, model):
    bound = instrument(model).bind_tools([{"name": "search", "parameters": {}}])
    assert (await bench.run(bound.ainvoke, "hello")).activity.api_call_count == 1
    assert (await bench.run(model.ainvoke, "hello")).activity.api_call_count == 0


async def test_a_sync_graph_in_a_thread_names_its_hung_tool(bench, instrument):
    from langchain_core.tools import tool

    @tool
    def search() -> str:
        """Search the web."""
        current().sleep_blocking(100)

    graph = instrument(graph_of(lambda state: search.invoke({})))
    run = bench.start(graph.invoke, {"messages": []})
    outcome = await bench.time_out(run, lambda: run.activity.current_tool)
    assert (outcome.activity.current_tool, outcome.liveness) == ("search", "exited")


@pytest.fixture
def archive(instrument):
    """A retriever that hangs."""
    from langchain_core.retrievers import BaseRetriever

    class Archive(BaseRetriever):
        def _get_relevant_documents(self, query):
            return []

        async def _aget_relevant_documents(self, query):
            await asyncio.Event().wait()

    return instrument(Archive())


async def test_a_hung_retriever_is_named(bench, archive):
    run = bench.start(archive.ainvoke, "tides")
    outcome = await bench.time_out(run, lambda: run.activity.current_tool)
    assert outcome.activity.current_tool == "Archive"


async def test_a_retriever_that_the_agent_gave_up_on_is_no_longer_named(bench, archive):
    async def agent():
        task = asyncio.create_task(archive.ainvoke("tides"))
        await until(lambda: current().snapshot().current_tool)
        task.cancel()
        await asyncio.wait([task])
        await asyncio.sleep(0)
        return current().snapshot().current_tool

    assert (await bench.run(agent)).value is None


@pytest.mark.filterwarnings("ignore:.*(beta|experimental)")
async def test_deltas_are_seen_in_the_event_protocol(bench, instrument, model):
    async def agent(prompt):
        return (await (await instrument(model).astream_events(prompt, version="v3"))).text

    assert (await bench.work_slowly(bench.start(agent, "model:slow=1"))).value.endswith("9 done.")
    assert await agent("hello") == REPLY


def test_anything_but_a_runnable_is_refused(instrument):
    from langgraph.graph import MessagesState, StateGraph

    with pytest.raises(TypeError, match="compiled graph, not StateGraph"):
        instrument(StateGraph(MessagesState))
