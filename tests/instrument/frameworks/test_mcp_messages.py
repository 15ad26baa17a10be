"""A real MCP server on a pair of streams, which as over stdio say nothing of a message's cause.

These tests pass on MCP 1 and on MCP 2.
"""

import asyncio
import importlib
from typing import Annotated

import anyio
import pytest
from pydantic import BaseModel

from stallwatch import Limits
from tests.integrations.driving import IDLE, STEP, until
from tests.support import hang

pytestmark = [
    pytest.mark.xdist_group("sdks"),
    pytest.mark.usefixtures("instrumented"),
    pytest.mark.filterwarnings("ignore:.*logging.* deprecated"),
]
WORDS = ["ant", "bee", "cat", "dog", "eel"]


class Choice(BaseModel):
    choice: str


class Peer:
    """Both ends of one session. The tool `work` logs what it is told, and ends at None."""

    def __init__(self):
        self.told, self.answers = asyncio.Queue(), asyncio.Queue()
        self.logged, self.asked, self.hanging = [], [], []

    def server(self):
        try:
            from mcp.server.mcpserver import Context, MCPServer
        except ImportError:
            from mcp.server.fastmcp import Context
            from mcp.server.fastmcp import FastMCP as MCPServer
        server = MCPServer("example", log_level="CRITICAL")

        @server.tool()
        async def work(ctx: Context) -> str:
            while (data := await self.told.get()) is not None:
                await ctx.info(data)
            return "done"

        @server.tool()
        async def ask(ctx: Context) -> str:
            return (await ctx.elicit("Which?", Choice)).data.choice

        @server.tool(name="hang")
        async def never() -> str:
            self.hanging.append(True)
            try:
                await hang()
            finally:
                self.hanging.pop()

        @server.tool()
        async def hello() -> str:
            return "hello"

        return getattr(server, "_lowlevel_server", None) or server._mcp_server

    async def on_log(self, params):
        self.logged.append(params.data)

    async def on_question(self, context, params):
        from mcp.types import ElicitResult

        self.asked.append(params.message)
        return ElicitResult(action="accept", content={"choice": await self.answers.get()})

    async def hold(self, opened):
        from mcp import ClientSession

        server = self.server()
        to_server, from_client = anyio.create_memory_object_stream(9)
        to_client, from_server = anyio.create_memory_object_stream(9)
        callbacks = {"logging_callback": self.on_log, "elicitation_callback": self.on_question}
        with to_server, from_client, to_client, from_server:
            async with anyio.create_task_group() as group:
                options = server.create_initialization_options()
                group.start_soon(server.run, from_client, to_client, options)
                async with ClientSession(from_server, to_server, **callbacks) as self.session:
                    await self.session.initialize()
                    opened.set()
                    await hang()

    async def call(self, tool):
        return (await self.session.call_tool(tool)).content[0].text

    async def log(self, data):
        count = len(self.logged)
        self.told.put_nowait(data)
        await until(lambda: len(self.logged) > count)


@pytest.fixture
async def peer():
    peer, opened = Peer(), asyncio.Event()
    holder = asyncio.create_task(peer.hold(opened))
    await until(lambda: opened.is_set() or holder.done())
    yield peer
    holder.cancel()
    await asyncio.wait([holder])


async def logging(bench, peer, messages, **options):
    run = bench.start(peer.call, "work", **options)
    await bench.reach(run, lambda: run.activity.current_tool)
    for data in messages:
        await peer.log(data)
        await bench.clock.advance(STEP)
        if run.state != "running":
            break
    peer.told.put_nowait(None)
    return await bench.outcome(run)


@pytest.mark.parametrize("limits", [Limits(), Limits(tool_idle_timeout=IDLE)], ids=["run", "tool"])
async def test_a_new_log_message_is_progress(bench, peer, limits):
    assert (await logging(bench, peer, WORDS, limits=limits)).value == "done"
    assert peer.logged == WORDS


async def test_a_log_message_that_repeats_is_only_a_sign_of_life(bench, peer):
    outcome = await logging(bench, peer, [f"still waiting after {n} s" for n in range(9)])
    assert outcome.reason == "progress"


@pytest.mark.parametrize("caller", ["another run", "no run"])
async def test_a_log_message_is_never_taken_for_another_callers(bench, peer, caller):
    hung = bench.start(peer.call, "hang")
    await bench.reach(hung, lambda: peer.hanging)
    work = peer.call("work") if caller == "no run" else bench.run(peer.call, "work")
    working = asyncio.ensure_future(work)
    await bench.clock.advance(STEP)
    await peer.log("ant")
    assert hung.activity.seconds_since_activity == STEP
    peer.told.put_nowait(None)
    await working


async def test_a_question_is_a_wait_until_it_is_answered(bench, peer):
    async def agent():
        answers.append(await peer.call("ask"))
        await peer.call("hang")

    answers, run = [], bench.start(agent, limits=Limits(tool_idle_timeout=STEP))
    await bench.reach(run, lambda: peer.asked)
    await bench.clock.advance(5 * IDLE)
    peer.answers.put_nowait("the first")
    await bench.reach(run, lambda: peer.hanging)
    assert answers == ["the first"]
    await bench.clock.advance(STEP)
    assert (await bench.outcome(run)).ok  # The clocks ran again, and the second tool was cut.


async def test_a_question_of_unknown_cause_holds_the_other_runs_only_while_it_is_open(bench, peer):
    hung = bench.start(peer.call, "hang")
    await bench.reach(hung, lambda: peer.hanging)
    run = bench.start(peer.call, "ask")
    await bench.reach(run, lambda: peer.asked)
    await bench.clock.advance(5 * IDLE)
    peer.answers.put_nowait("the first")
    assert (await bench.outcome(run)).value == "the first"
    await bench.clock.advance(IDLE)
    assert (await bench.outcome(hung)).reason == "idle"


async def test_a_question_that_comes_as_a_result_is_a_wait_too(bench, peer):
    pytest.importorskip("mcp.server.mcpserver", reason="MCP 1 has none")
    from mcp import Client

    serving = importlib.import_module("mcp.server.mcpserver")
    server = serving.MCPServer("example", log_level="CRITICAL")
    question = serving.Resolve(lambda: serving.Elicit("Which?", Choice))

    @server.tool()
    async def ask(chosen: Annotated[Choice, question]) -> str:
        return chosen.choice

    async with Client(server, elicitation_callback=peer.on_question) as client:
        assert client.session.protocol_version >= "2026"
        run = bench.start(client.call_tool, "ask")
        await bench.reach(run, lambda: peer.asked)
        await bench.clock.advance(5 * IDLE)
        peer.answers.put_nowait("the first")
        assert (await bench.outcome(run)).value.content[0].text == "the first"


@pytest.mark.parametrize("tools", [["hang"], ["hello", "hang"]], ids=["one", "one of two"])
async def test_after_a_stop_the_call_is_cancelled_and_the_next_is_answered(bench, peer, tools):
    async def agent():
        await asyncio.gather(*map(peer.call, tools))

    await bench.time_out(bench.start(agent), lambda: peer.hanging)
    await until(lambda: not peer.hanging)
    assert (await bench.outcome(bench.start(peer.call, "hello"))).value == "hello"


async def test_after_a_stop_in_a_question_the_next_call_is_answered(bench, peer):
    run = bench.start(peer.call, "ask")
    await bench.reach(run, lambda: peer.asked)
    run.cancel()
    await bench.outcome(run)
    assert (await bench.outcome(bench.start(peer.call, "hello"))).value == "hello"
