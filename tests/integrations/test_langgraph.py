"""A graph's own work, as the integration hears it and as `stallwatch.instrument()` does."""

import asyncio
import contextlib
import threading

import pytest

import stallwatch
from stallwatch import current
from tests.integrations.driving import IDLE, STEP

pytestmark = pytest.mark.xdist_group("sdks")  # so that only one worker imports them


@pytest.fixture(params=["integration", "whole process"])
def heard(request):
    if request.param == "integration":
        from stallwatch.integrations.langchain import instrument

        yield instrument
    else:
        undo = stallwatch.instrument()
        yield lambda graph: graph
        undo()


def graph_of(node, *, again=lambda state: False, checkpointer=None, **options):
    from langgraph.graph import END, START, StateGraph

    builder = StateGraph(dict).add_node("node", node, **options).add_edge(START, "node")
    builder.add_conditional_edges("node", lambda state: "node" if again(state) else END)
    return builder.compile(checkpointer)


async def test_finished_nodes_are_progress(bench, heard):
    async def count(state):
        await bench.clock.advance(STEP)
        return {"n": state["n"] + 1}

    graph = heard(graph_of(count, again=lambda state: state["n"] < 10))
    assert (await bench.run(graph.ainvoke, {"n": 0})).value == {"n": 10}


async def test_finished_tasks_are_progress(bench, heard):
    from langgraph.func import entrypoint, task

    @task
    async def step():
        await bench.clock.advance(STEP)

    @entrypoint()
    async def workflow(count):
        for _ in range(count):
            await step()
        return "done"

    assert (await bench.run(heard(workflow).ainvoke, 10)).value == "done"


async def test_a_graph_streams_its_events_as_before(bench, heard, signalling):
    graph = heard(graph_of(signalling))

    async def agent():
        return [event async for event in graph.astream_events({"signal": "heartbeat"})][-1]

    assert (await bench.run(agent)).value["data"]["output"] == {"signal": "heartbeat"}


def send(signal):
    from langchain_core.callbacks import dispatch_custom_event
    from langgraph.config import get_stream_writer
    from langgraph.runtime import get_runtime

    if signal == "write":
        get_stream_writer()({"done": 1})
    elif signal == "empty write":
        get_stream_writer()("")
    elif signal == "heartbeat":
        get_runtime().heartbeat()
    else:
        dispatch_custom_event("state", {"done": 1})


@pytest.fixture
def signalling(bench):
    """Gives a node that sends a signal every `STEP` seconds, for longer than every limit."""

    async def node(state):
        for _ in range(10):
            await bench.clock.advance(STEP)
            send(state["signal"])
        return state

    return node


@pytest.mark.parametrize("signal", ["write", "heartbeat", "event"])
@pytest.mark.parametrize("shape", ["plain", "timed", "subgraph", "in a chain"])
async def test_a_nodes_signals_are_progress(bench, heard, signalling, signal, shape):
    from langgraph.types import TimeoutPolicy

    timeout = TimeoutPolicy(idle_timeout=100) if shape == "timed" else None
    graph = graph_of(signalling, timeout=timeout)
    if shape == "subgraph":
        graph = graph_of(graph)
    elif shape == "in a chain":
        graph = graph | (lambda state: state)
    outcome = await bench.run(heard(graph).ainvoke, {"signal": signal})
    assert outcome.value == {"signal": signal}


async def test_empty_writes_are_not_progress(bench, heard, signalling):
    outcome = await bench.run(heard(graph_of(signalling)).ainvoke, {"signal": "empty write"})
    assert outcome.reason == "progress"


async def test_a_heartbeat_counts_from_a_thread_of_the_nodes_own(bench, heard):
    async def node(state, runtime):
        await bench.clock.advance(STEP)
        thread = threading.Thread(target=runtime.heartbeat)
        thread.start()
        thread.join()
        return {"stalled": current().snapshot().seconds_since_progress}

    assert (await bench.run(heard(graph_of(node)).ainvoke, {})).value == {"stalled": 0}


async def test_an_inner_graph_keeps_the_context_and_stream_of_an_outer_one(bench, heard):
    def inner(state, runtime):
        runtime.stream_writer(runtime.context)

    graph = heard(graph_of(inner))
    outer = graph_of(lambda state: graph.invoke(state))

    def agent():
        parts = outer.stream({}, context={"user": 7}, stream_mode="custom", subgraphs=True)
        return [part for _, part in parts]

    assert (await bench.run(agent)).value == [{"user": 7}]


@pytest.mark.parametrize("retried_by", ["the graph", "the agent"])
async def test_a_node_that_keeps_failing_is_not_progress(bench, heard, retried_by):
    from langchain_core.runnables import RunnableLambda
    from langgraph.types import RetryPolicy

    async def node(state):
        await RunnableLambda(str).ainvoke("a chain that works")
        await bench.clock.advance(STEP)
        raise ConnectionError

    attempts = 20 if retried_by == "the graph" else 1
    policy = RetryPolicy(initial_interval=0, jitter=False, max_attempts=attempts)
    graph = heard(graph_of(node, retry_policy=policy))

    async def agent():
        for _ in range(20 // attempts):
            with contextlib.suppress(ConnectionError):
                await graph.ainvoke({})

    assert (await bench.run(agent)).reason == "progress"


async def test_a_silent_node_is_idle_and_named(bench, heard):
    async def node(state):
        await bench.clock.advance(IDLE)
        await asyncio.Event().wait()

    outcome = await bench.run(heard(graph_of(node)).ainvoke, {})
    assert outcome.reason == "idle"
    assert "running the node node" in outcome.message


async def test_no_node_starts_after_the_interrupt(bench, heard):
    visits = []

    def node(state):
        visits.append(None)
        while not current().interrupted:
            threading.Event().wait(0.002)
        return state

    run = bench.start(heard(graph_of(node, again=lambda state: len(visits) < 5)).invoke, {})
    await bench.time_out(run, lambda: visits)
    assert len(visits) == 1


async def test_asking_for_approval_is_not_a_failed_tool(bench, heard):
    from langchain_core.tools import tool
    from langgraph.checkpoint.memory import InMemorySaver
    from langgraph.types import interrupt

    @tool
    def pay() -> str:
        """Pay the bill."""
        return interrupt("May I?")

    graph = heard(graph_of(lambda state: pay.invoke({}), checkpointer=InMemorySaver()))
    outcome = await bench.run(graph.invoke, {}, {"configurable": {"thread_id": "1"}})
    assert outcome.activity.trail[-1].startswith("tool pay: done")
