"""After a stop, the next message in that chat is answered, and is the one that is answered."""

import asyncio
import threading
import warnings

import pytest

from stallwatch import Limits, current
from tests.instrument.frameworks.strict_model import AlternatingHandler, StrictHandler, tool_results
from tests.integrations.servers import PacedServer
from tests.support import hang, until

pytestmark = [pytest.mark.xdist_group("sdks"), pytest.mark.usefixtures("instrumented")]

GRAPHS = ["create_agent", "create_react_agent", "StateGraph"]
THREAD = {"configurable": {"thread_id": "chat"}}
every_stop = pytest.mark.parametrize("stopped", ["stall", "use slow", "use quick slow"])
alternating = pytest.mark.parametrize("server", [AlternatingHandler], indirect=True, ids=[""])


@pytest.fixture
def server(request):
    with PacedServer(handler=getattr(request, "param", StrictHandler)) as server:
        yield server


class Tools:
    """`quick` answers at once. `slow` hangs until the stop, or if deaf until it is released."""

    def __init__(self):
        self.calls, self.release = [], threading.Event()

    def of(self, *, is_sync=False, is_deaf=False):
        async def slow() -> str:
            """Take long."""
            self.calls.append("slow")
            await hang()

        def blocking() -> str:
            """Take long."""
            self.calls.append("slow")
            (self.release.wait if is_deaf else current().sleep_blocking)(60)
            return "late"

        async def quick() -> str:
            """Be quick."""
            return at_once()

        def at_once() -> str:
            """Be quick."""
            self.calls.append("quick")
            return "found"

        blocking.__name__, at_once.__name__ = "slow", "quick"
        return [at_once, blocking] if is_sync else [quick, slow]


@pytest.fixture
def tools(bench):
    tools = Tools()
    yield tools
    tools.release.set()


async def stop(bench, tools, reply, text):
    """Time the turn out once it has got as far as it can. A hung thread is left behind."""
    names = text.split()[1:]
    run = bench.start(reply, text, session="chat", limits=Limits(interrupt_grace=1))
    if "quick" in names:
        await bench.reach(run, lambda: "tool quick: done" in str(run.activity.trail))
    await bench.reach(run, lambda: "slow" in tools.calls if names else bench.server.stalls)
    ending = asyncio.ensure_future(run.wait())
    while not ending.done():
        await bench.clock.advance(60)
        await asyncio.wait([ending], timeout=0.01)
    assert ending.result().state == "timed_out"


async def answers(bench, reply, *texts):
    runs = (bench.start(reply, text, session="chat") for text in texts)
    outcomes = [await bench.outcome(run) for run in runs]
    return [each.value if each.ok else (each.message, each.error) for each in outcomes]


async def check(bench, tools, reply, stopped):
    assert await answers(bench, reply, "use quick") == ["answer to use quick"]
    await stop(bench, tools, reply, stopped)
    tools.calls.clear()
    assert await answers(bench, reply, "two", "three") == ["answer to two", "answer to three"]
    assert tools.calls == []
    assert tool_results(bench.server)[0] == "found"


@pytest.fixture
def model(client, trust, closing):
    import openai
    from langchain_openai import ChatOpenAI

    return ChatOpenAI(
        model="m",
        api_key="unused",
        base_url=str(client.base_url),
        http_client=closing.enter_context(openai.DefaultHttpxClient(verify=trust)),
        http_async_client=client._client,
        max_retries=0,
    )


@pytest.fixture
def graph(model):
    from langchain.agents import create_agent
    from langgraph.checkpoint.memory import InMemorySaver
    from langgraph.graph import MessagesState, StateGraph
    from langgraph.prebuilt import ToolNode, create_react_agent, tools_condition

    def build(kind, tools):
        if kind == "create_agent":
            return create_agent(model, tools, checkpointer=InMemorySaver())
        if kind == "create_react_agent":
            with warnings.catch_warnings(action="ignore"):  # It is deprecated, and much used.
                return create_react_agent(model, tools, checkpointer=InMemorySaver())
        ask = (lambda state: state["messages"]) | model.bind_tools(tools)
        graph = StateGraph(MessagesState).add_node("tools", ToolNode(tools))
        graph.add_node("model", ask | (lambda message: {"messages": [message]}))
        graph.set_entry_point("model").add_conditional_edges("model", tools_condition)
        return graph.add_edge("tools", "model").compile(InMemorySaver())

    return build


def replying(graph, *, is_sync=False):
    def reply(text):
        return graph.invoke({"messages": [("user", text)]}, THREAD)["messages"][-1].content

    async def areply(text):
        return (await graph.ainvoke({"messages": [("user", text)]}, THREAD))["messages"][-1].content

    return reply if is_sync else areply


@alternating
@every_stop
@pytest.mark.parametrize("is_sync", [False, True], ids=["async", "sync"])
@pytest.mark.parametrize("kind", GRAPHS)
async def test_langgraph(bench, tools, graph, kind, is_sync, stopped):
    reply = replying(graph(kind, tools.of(is_sync=is_sync)), is_sync=is_sync)
    await check(bench, tools, reply, stopped)
    assert stopped == "stall" or "may have taken effect" in tool_results(bench.server)[-1]


@alternating
@pytest.mark.parametrize("kind", GRAPHS)
async def test_a_thread_that_has_recovered_outlives_its_process(bench, tools, graph, kind):
    from stallwatch._hooks import langchain_questions

    reply = replying(graph(kind, tools.of()))
    await stop(bench, tools, reply, "stall")
    await answers(bench, reply, "two")
    langchain_questions._dropped.clear()  # All that a restart would lose.
    assert await answers(bench, reply, "three") == ["answer to three"]


def after_node(node, model):
    """A graph in which that node comes before the model."""
    from langgraph.checkpoint.memory import InMemorySaver
    from langgraph.graph import MessagesState, StateGraph

    ask = (lambda state: state["messages"]) | model | (lambda message: {"messages": [message]})
    graph = StateGraph(MessagesState).add_sequence([("first", node), ("model", ask)])
    return graph.set_entry_point("first").compile(InMemorySaver())


def said(server):
    return [(each["role"], each["content"]) for each in server.requests[-1].body["messages"]]


@alternating
@pytest.mark.parametrize("is_deaf", [False, True], ids=["async", "left behind"])
async def test_a_stop_before_the_first_model_call(bench, tools, model, is_deaf):
    from langchain_core.runnables import RunnableLambda

    _, slow = tools.of(is_sync=is_deaf, is_deaf=is_deaf)

    async def ahang(state):
        return await slow()

    def retrieve(state):
        if state["messages"][-1].content == "use slow":
            return RunnableLambda((lambda _: slow() and None) if is_deaf else ahang)
        return None

    reply = replying(after_node(retrieve, model), is_sync=is_deaf)
    await stop(bench, tools, reply, "use slow")
    assert await answers(bench, reply, "two", "three") == ["answer to two", "answer to three"]


@alternating
async def test_a_stop_in_the_model_call_after_a_tool(bench, tools, graph):
    reply = replying(graph("create_agent", tools.of()))
    run = bench.start(reply, "use quick then stall")
    await bench.time_out(run)
    assert await answers(bench, reply, "two") == ["answer to two"]


@alternating
async def test_a_turn_that_failed_gets_the_catalogues_note_for_a_reply(
    bench, make, tmp_path, model
):
    def check_input(state):
        if state["messages"][-1].content == "one":
            raise ConnectionError

    (words := tmp_path / "words.yaml").write_text("note_stopped: Interrompu.")
    supervisor, reply = make(message_file=words), replying(after_node(check_input, model))
    assert (await supervisor.run(reply, "one")).state == "failed"
    await supervisor.run(reply, "two")
    assert said(bench.server) == [("user", "one"), ("assistant", "Interrompu."), ("user", "two")]


async def test_user_messages_that_an_app_puts_in_a_row_stay_so(bench, tools, model):
    def add_context(state):
        return {"messages": [("user", state["messages"][-1].content)]}

    reply = replying(after_node(add_context, model))
    await answers(bench, reply, "one")
    await stop(bench, tools, reply, "stall")
    await answers(bench, reply, "two")
    roles = [role for role, _ in said(bench.server)]
    assert roles == ["user", "user", "assistant"] * 2 + ["user", "user"]


@pytest.mark.parametrize("kind", GRAPHS)
async def test_a_thread_that_an_earlier_process_left_broken(
    bench, make, tmp_path, tools, graph, kind
):
    """Some providers give a call the same id in every turn."""
    from langchain_core.messages import AIMessage, ToolMessage

    def asking():
        return AIMessage("", tool_calls=[{"name": "slow", "args": {}, "id": "call_0"}])

    saved = ["one", asking(), ToolMessage("found", tool_call_id="call_0"), "again", asking(), "hey"]
    built = graph(kind, tools.of())
    built.update_state(THREAD, {"messages": saved}, as_node="tools")
    (words := tmp_path / "words.yaml").write_text("note_tool_stopped: Interrompu.")
    supervisor = make(message_file=words)
    assert (await supervisor.run(replying(built), "two")).value == "answer to two"
    assert tool_results(bench.server) == ["found", "Interrompu."]
    assert [role for role, _ in said(bench.server)[-4:]] == ["tool", "assistant", "user", "user"]


@pytest.mark.parametrize("kind", GRAPHS)
async def test_a_graph_that_was_left_behind_does_not_save_over_later_turns(
    bench, tools, graph, kind
):
    reply = replying(graph(kind, tools.of(is_sync=True, is_deaf=True)), is_sync=True)
    ended = threading.Event()

    def left_behind(text):
        try:
            reply(text)
        finally:
            ended.set()

    await stop(bench, tools, left_behind, "use quick slow")
    assert await answers(bench, reply, "two") == ["answer to two"]
    tools.release.set()
    await until(ended.is_set)
    await answers(bench, reply, "three")
    assert "answer to two" in str(bench.server.requests[-1].body)


@every_stop
@pytest.mark.parametrize("saves", ["whole turns", "stopped turns too"])
async def test_pydantic_ai(bench, tools, client, saves, stopped):
    from pydantic_ai import Agent, capture_run_messages
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    model = OpenAIChatModel("m", provider=OpenAIProvider(openai_client=client))
    agent, history = Agent(model, tools=tools.of()), []

    async def reply(text):
        result = None
        with capture_run_messages() as messages:
            try:
                result = await agent.run(text, message_history=list(history))
                return result.output
            finally:
                if result or saves == "stopped turns too":
                    history[:] = messages

    await check(bench, tools, reply, stopped)


@every_stop
@pytest.mark.parametrize("streams", [False, True], ids=["run", "run_streamed"])
async def test_openai_agents(bench, tools, client, closing, streams, stopped):
    import agents

    model = agents.OpenAIChatCompletionsModel("m", client)
    agent = agents.Agent("a", model=model, tools=list(map(agents.function_tool, tools.of())))
    session = agents.SQLiteSession("chat")
    closing.callback(session.close)
    options = {"session": session, "run_config": agents.RunConfig(tracing_disabled=True)}

    async def reply(text):
        if not streams:
            return (await agents.Runner.run(agent, text, **options)).final_output
        result = agents.Runner.run_streamed(agent, text, **options)
        async for _ in result.stream_events():
            pass
        return result.final_output

    await check(bench, tools, reply, stopped)
