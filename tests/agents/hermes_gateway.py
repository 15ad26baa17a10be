"""A small gateway around one real `AIAgent`. test_hermes.py runs it in Hermes's own venv.

It plays each scenario against the example model server, and writes what it saw as JSON.
"""

import asyncio
import json
import sys
import time
from pathlib import Path
from unittest.mock import patch

from agent import tool_dispatch_helpers
from gateway.session_context import set_session_vars
from run_agent import AIAgent
from tools import approval
from tools.interrupt import is_interrupted
from tools.registry import registry

import stallwatch
from examples.model_server import ModelServer, OpenAI
from stallwatch import Limits, Settings, Supervisor, current
from stallwatch.integrations.hermes import instrument
from stallwatch.testing import ManualClock

IDLE = 600
searches = []


def search(arguments, **kwargs):
    searches.append(arguments)
    if command := arguments.get("approve"):  # It is only asked about, and never run.
        arguments["approved"] = approval.check_all_command_guards(command, "local")["approved"]
    while (arguments.get("hang") or arguments.get("gate")) and not is_interrupted():
        if arguments.get("works"):
            current().touch()
        time.sleep(0.01)
    arguments["interrupted"] = is_interrupted()
    arguments.pop("then", lambda: None)()
    return json.dumps({"found": True})


def turn(agent, text):
    with instrument(agent):
        return agent.run_conversation(text)["final_response"]


def bare_turn(agent, text):
    return agent.run_conversation(text)["final_response"]


def delegating(goal):
    """A prompt that hands `goal` to a subagent. The escapes hide its words from the parent."""
    return "model:tool=delegate_task " + json.dumps({"goal": goal}).replace("l:", "l\\u003a")


def facts(outcome):
    return {
        "state": outcome.state,
        "reason": outcome.reason,
        "liveness": outcome.liveness,
        "value": outcome.value if outcome.ok else None,
        "error": outcome.error and repr(outcome.error),
        "elapsed": outcome.elapsed,
        "tool": outcome.activity.current_tool,
        "message": outcome.message,
        "api_calls": outcome.activity.api_call_count,
        "tools": [entry.partition(":")[0] for entry in outcome.activity.trail if "tool" in entry],
    }


async def until(condition, patience=60):
    async with asyncio.timeout(patience):
        while not condition():
            await asyncio.sleep(0.005)


class Scenarios:
    def __init__(self, server):
        self.server = server
        self.clock = ManualClock()
        settings = Settings(idle_timeout=IDLE, interrupt_grace="10h")
        self.supervisor = Supervisor(settings, clock=self.clock)
        self.agent = AIAgent(
            base_url=server.base_url,
            api_key="unused",
            provider="custom",
            model="example",
            enabled_toolsets=["example", "delegation", "file"],
            quiet_mode=True,
            skip_context_files=True,
            skip_memory=True,
        )

        self.turn = turn

    def start(self, text, background=False, **limits):
        def agent():
            set_session_vars(async_delivery=background)  # whether the parent leaves its subagents
            return self.turn(self.agent, text)

        return self.supervisor.start(agent, limits=Limits(**limits))

    async def ask(self, text):
        return facts(await self.start(text).wait())

    async def paced(self, text, words=lambda word: word):
        """Before each delta the server lets nearly the whole idle limit pass, and then waits until
        the delta has counted as progress.
        """
        loop, delta, steps = asyncio.get_running_loop(), OpenAI.delta, []

        async def take_time():
            if steps:
                await until(lambda: run.activity.seconds_since_progress == 0, patience=10)
            steps.append(await self.clock.advance(IDLE - 1))

        def slow_delta(reply, word):
            asyncio.run_coroutine_threadsafe(take_time(), loop).result()
            return delta(reply, words(word))

        with patch.object(OpenAI, "delta", slow_delta):
            run = self.start(text, hedge_after="off")  # A second reply would move the clock too.
            return facts(await run.wait())

    async def stopped(self, text, is_stuck):
        """Hermes's own clock is real, so on the manual one it always seems to have just touched."""
        run = self.start(text)
        await until(is_stuck)
        requests = len(self.server.requests)
        while run.state == "running":
            await self.clock.advance(IDLE)
        seen = facts(await run.wait())
        seen["later_requests"] = len(self.server.requests) - requests
        return seen | {"next": await self.ask("hello")}

    async def stalled(self, word):
        stalls = self.server.stalls
        return await self.stopped(f"model:{word}", lambda: self.server.stalls > stalls)

    async def hang(self):
        return await self.stalled("hang")

    async def silent(self):
        return await self.stalled("silent")

    async def pings(self):
        return await self.stalled("pings")

    async def hung_tool(self):
        return await self.stopped('model:tool=search {"hang": true}', lambda: searches)

    async def slow(self):
        """Each delta takes nearly the whole idle limit."""
        loop = asyncio.get_running_loop()

        def take_time(text):
            asyncio.run_coroutine_threadsafe(self.clock.advance(IDLE - 1), loop).result()

        self.agent.stream_delta_callback = take_time
        try:
            return await self.ask("model:slow=1")
        finally:
            self.agent.stream_delta_callback = None

    async def think_tags(self):
        tags = {"1 ": "<think>1 ", "done.": "</think>done."}
        return await self.paced("model:slow=1", lambda word: tags.get(word, word))

    async def subagent(self):
        return await self.paced(delegating("model:slow=1"))

    async def hung_subagent(self):
        prompt = delegating('model:tool=search {"hang": true}')
        return await self.stopped(prompt, lambda: searches)

    async def background_subagent(self):
        """The run is cancelled after its turn, while the subagent is in a tool."""
        heard = []

        def stay(agent, text):
            heard.append(turn_of_test(agent, text))
            current().sleep_blocking(60)

        turn_of_test = self.turn
        with patch.object(self, "turn", stay):
            run = self.start(delegating('model:tool=search {"gate": true}'), background=True)
            await until(lambda: heard and searches)
        tool = run.activity.current_tool
        run.cancel()
        await run.wait()
        requests = len(self.server.requests)
        searches[0]["gate"] = False
        await until(lambda: len(self.server.requests) > requests, patience=10)
        return {"tool": tool, "later_requests": len(self.server.requests) - requests}

    async def after_cut(self, run):
        seen, messages = facts(await run.wait()), self.server.requests[-1].body["messages"]
        return seen | {
            "results": [each["content"] for each in messages if each["role"] == "tool"],
            "interrupted": {each["name"]: each["interrupted"] for each in searches},
        }

    async def cut_tool(self):
        calls = ('{"name": "hung", "hang": true}', '{"name": "next"}')
        text = " ".join(f"model:tool=search {arguments}" for arguments in calls)
        run = self.start(text, tool_idle_timeout=60)
        await until(lambda: searches)
        await self.clock.advance(60)
        return await self.after_cut(run)

    async def cut_beside_another(self):
        """Hermes runs two calls of one tool at once. One hangs, and the other is at work."""
        opening = OpenAI.opening

        def with_second_call(reply):
            if calls := reply.call.get("tool_calls"):
                arguments = json.dumps({"name": "busy", "gate": True, "works": True})
                function = {"name": "search", "arguments": arguments}
                calls.append(calls[0] | {"index": 1, "id": "second", "function": function})
            return opening(reply)

        with (
            patch.object(OpenAI, "opening", with_second_call),
            patch.object(tool_dispatch_helpers, "_PARALLEL_SAFE_TOOLS", {"search"}),
        ):
            text = 'model:tool=search {"name": "hung", "hang": true}'
            run = self.start(text, tool_idle_timeout=60)
            await until(lambda: len(searches) == 2)
            busy, hung = sorted(searches, key=lambda each: each["name"])
            for _ in range(2):
                await self.clock.advance(40)
                await until(lambda: run.activity.seconds_since_progress == 0)
            await until(lambda: "interrupted" in hung)
            busy["gate"] = False
            return await self.after_cut(run)

    async def stop_during_cut(self):
        """The person's /stop comes when the tool has seen the cut, and has not yet returned."""
        flags = []
        self.agent.tool_complete_callback = lambda *args: flags.append(is_interrupted())
        run = self.start('model:tool=search {"hang": true}', tool_idle_timeout=60)
        await until(lambda: searches)
        searches[0]["then"], requests = self.agent.interrupt, len(self.server.requests)
        await self.clock.advance(60)
        await run.wait()
        self.agent.tool_complete_callback = None
        seen = {"flags": flags, "later_requests": len(self.server.requests) - requests}
        return seen | {"next": await self.ask("hello")}

    async def loops(self):
        Path("notes.txt").write_text("Nothing new.\n")
        calls = {
            "read": 'read_file {"path": "notes.txt"}',
            "search": 'search_files {"pattern": "Nothing", "path": "notes.txt"}',
            "failure": 'read_file {"path": "missing.txt"}',
        }
        return {
            name: facts(await self.start(f"model:tool={call} " * 20, repeat_limit=5).wait())
            for name, call in calls.items()
        }

    async def whole_process(self):
        """The scenarios under `stallwatch.instrument()`, with no block around the turn."""
        await self.supervisor.run(bare_turn, self.agent, "hello")
        seen = {"plain_request": self.server.requests[-1].body}
        undo = stallwatch.instrument()
        with patch.object(self, "turn", bare_turn):
            await self.ask("hello")
            seen["request"] = self.server.requests[-1].body
            cuts = ("cut_tool", "cut_beside_another", "stop_during_cut")
            others = ("think_tags", "subagent", "hung_tool", "hang", "background_subagent")
            for name in (*cuts, *others):
                searches.clear()
                seen[name] = await getattr(self, name)()
        seen["with_block"] = await self.callbacks()
        undo()
        undone = await self.supervisor.run(bare_turn, self.agent, "model:tool=search")
        return seen | {"undone": facts(undone)}

    async def real_time(self):
        async with Supervisor() as supervisor:
            limits = Limits(idle_timeout=3)
            return facts(await supervisor.run(turn, self.agent, "model:hang", limits=limits))

    async def tool_after_interrupt(self):
        """The interrupt comes when Hermes has had its last look at its own flag."""
        self.agent.tool_progress_callback = lambda *args, **kwargs: run.cancel()
        run = self.supervisor.start(turn, self.agent, "model:tool=search")
        seen = facts(await run.wait()) | {"searches": len(searches)}
        self.agent.tool_progress_callback = None
        return seen | {"next": await self.ask("hello")}

    async def interrupt_after_turn(self):
        done = []

        def agent():
            done.append(turn(self.agent, "hello"))
            current().sleep_blocking(60)

        run = self.supervisor.start(agent)
        await until(lambda: done)
        run.cancel()
        return facts(await run.wait()) | {"next": await self.ask("hello")}

    async def interrupt_as_turn_ends(self):
        """Hermes has finished and cleared its flag, but the block has not been left."""
        done = []

        def agent():
            with instrument(self.agent):
                done.append(self.agent.run_conversation("hello"))
                while not self.agent.is_interrupted:
                    time.sleep(0.005)

        run = self.supervisor.start(agent)
        await until(lambda: done)
        run.cancel()
        return facts(await run.wait()) | {"next": await self.ask("hello")}

    async def callbacks(self):
        heard = {name: [] for name in ("stream_delta", "step", "tool_start", "tool_complete")}
        mine = {f"{name}_callback": recorder(calls) for name, calls in heard.items()}
        vars(self.agent).update(mine)
        before = callbacks_of(self.agent)
        seen = await self.ask("model:tool=search")
        seen |= {"heard": heard, "restored": callbacks_of(self.agent) == before}
        vars(self.agent).update(dict.fromkeys(mine))
        return seen

    async def unshown_text(self):
        await self.ask("hello")
        return {"taken_as_shown": self.agent._current_streamed_assistant_text}

    async def question(self):
        loop = asyncio.get_running_loop()

        def person(question, choices):
            asyncio.run_coroutine_threadsafe(self.clock.advance(5 * IDLE), loop).result()
            return "yes"

        def agent():
            with instrument(self.agent):
                return self.agent.clarify_callback("Go on?", None)

        self.agent.clarify_callback = person
        return facts(await self.supervisor.run(agent))

    async def approval(self):
        """Hermes asks in the chat, and the person takes long to send /approve."""
        asked = []

        def agent():
            set_session_vars(platform="telegram", session_key="chat")
            return bare_turn(self.agent, 'model:tool=search {"approve": "git reset --hard"}')

        approval.register_gateway_notify("chat", asked.append)
        undo = stallwatch.instrument()
        run = self.supervisor.start(agent)
        await until(lambda: asked)
        await self.clock.advance(5 * IDLE)
        approval.resolve_gateway_approval("chat", "once")
        seen = facts(await run.wait()) | {"approved": searches[0].get("approved")}
        undo()
        return seen

    async def outside(self):
        before = callbacks_of(self.agent)
        with instrument(self.agent):
            return {"untouched": callbacks_of(self.agent) == before}

    async def snippet(self):
        def reply(text):
            with instrument(self.agent):
                return self.agent.run_conversation(text)["final_response"]

        return facts(await self.supervisor.run(reply, "hello"))


def recorder(calls):
    return lambda *args: calls.append(args)


def callbacks_of(agent):
    return {name: value for name, value in vars(agent).items() if callable(value)}


async def main(report, *names):
    schema = {"name": "search", "description": "Search.", "parameters": {"type": "object"}}
    registry.register(name="search", toolset="example", schema=schema, handler=search)
    seen = {}
    with ModelServer() as server:
        scenarios = Scenarios(server)
        for name in names:
            searches.clear()
            async with asyncio.timeout(180):
                seen[name] = await getattr(scenarios, name)()
    Path(report).write_text(json.dumps(seen))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
