"""A small gateway around one real `AIAgent`. test_hermes.py runs it in Hermes's own venv.

It plays each scenario against the example model server, and writes what it saw as JSON.
"""

import asyncio
import json
import re
import sys
import time
from pathlib import Path

from run_agent import AIAgent
from tools.registry import registry

from examples.model_server import ModelServer
from stallwatch import Limits, Settings, Supervisor, current
from stallwatch.integrations.hermes import instrument
from stallwatch.testing import ManualClock

DOCS = Path(__file__).parents[2] / "docs" / "integrations.md"
IDLE = 600
searches = []


def search(arguments, **kwargs):
    from tools.interrupt import is_interrupted

    searches.append(arguments)
    while arguments.get("hang") and not is_interrupted():
        time.sleep(0.01)
    return json.dumps({"found": True})


def turn(agent, text):
    with instrument(agent):
        return agent.run_conversation(text)["final_response"]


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
    }


async def until(condition):
    async with asyncio.timeout(60):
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
            enabled_toolsets=["example"],
            quiet_mode=True,
            skip_context_files=True,
            skip_memory=True,
        )

    async def ask(self, text):
        return facts(await self.supervisor.run(turn, self.agent, text))

    async def stopped(self, text, is_stuck):
        """Hermes's own clock is real, so on the manual one it always seems to have just touched."""
        run = self.supervisor.start(turn, self.agent, text)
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

    async def outside(self):
        before = callbacks_of(self.agent)
        with instrument(self.agent):
            return {"untouched": callbacks_of(self.agent) == before}

    async def snippet(self):
        [code] = re.findall(r"```python\n([^`]*integrations\.hermes[^`]*)```", DOCS.read_text())
        names = {"agent": self.agent}
        exec(code, names)
        return facts(await self.supervisor.run(names["reply"], "hello"))


def recorder(calls):
    return lambda *args: calls.append(args)


def callbacks_of(agent):
    return {name: value for name, value in vars(agent).items() if name.endswith("_callback")}


async def main(report, *names):
    schema = {"name": "search", "description": "Search.", "parameters": {"type": "object"}}
    registry.register(name="search", toolset="example", schema=schema, handler=search)
    seen = {}
    with ModelServer() as server:
        scenarios = Scenarios(server)
        for name in names:
            searches.clear()
            async with asyncio.timeout(60):
                seen[name] = await getattr(scenarios, name)()
    Path(report).write_text(json.dumps(seen))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
