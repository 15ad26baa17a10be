"""The real Claude Agent SDK under `instrument()`, with the program that it bundles."""

import asyncio
import json
import os
import re
import shlex
from pathlib import Path

import claude_agent_sdk
import psutil
import pytest
from claude_agent_sdk import ClaudeAgentOptions, ClaudeSDKClient, query

import stallwatch
from examples.model_server import REPLY, Anthropic, Handler, ModelServer, read_tools
from stallwatch.testing import ManualClock
from tests.agents import loopback
from tests.agents.cli_agents import Agent
from tests.instrument.conftest import instrumented  # noqa: F401
from tests.support import until
from tests.workers.process.support import is_running

pytestmark = [
    pytest.mark.skipif(not loopback.available(), reason="needs a network namespace"),
    pytest.mark.usefixtures("instrumented"),
]
BUNDLED = Path(claude_agent_sdk.__file__).with_name("_bundled") / "claude"


class StrictHandler(Handler):
    """Refuses a history in which a call has no result. Asks for a prompt's tools all at once.

    If the last words are "Say" and one more, it says that one.
    """

    def stream(self, reply, words, script):
        request = self.server.requests[-1]
        contents = [message["content"] for message in request.body["messages"]]
        blocks = [block for each in contents if isinstance(each, list) for block in each]
        calls = {block["id"] for block in blocks if block["type"] == "tool_use"}
        if calls != {block["tool_use_id"] for block in blocks if block["type"] == "tool_result"}:
            return self.fail(400)
        said = [each["content"] for each in request.body["messages"] if each["role"] == "user"][-1]
        if word := re.search(
            r"Say (\w+)$", said if isinstance(said, str) else said[-1].get("text", "")
        ):
            return super().stream(Anthropic(word[1], "m", None), [word[1]], {})
        if len(tools := read_tools(request.prompt)) < 2 or not reply.call:
            return super().stream(reply, words, script)
        self.begin(200, "text/event-stream")
        self.write(reply.event("message_start", message={**reply.head, "content": []}))
        for index, (name, arguments) in enumerate(tools):
            block = {"type": "tool_use", "id": f"{reply.call['id']}_{index}", "name": name}
            delta = {"type": "input_json_delta", "partial_json": json.dumps(arguments)}
            self.write(reply.event("content_block_start", index=index, content_block=block))
            self.write(reply.event("content_block_delta", index=index, delta=delta))
            self.write(reply.event("content_block_stop", index=index))
        self.write(reply.event("message_delta", delta=reply.stop, usage=reply.usage))
        return self.end(reply.event("message_stop"))


@pytest.fixture
def agent(tmp_path, monkeypatch):
    for name in os.environ.keys() - {"PATH"}:  # The SDK passes the whole environment on.
        monkeypatch.delenv(name)
    server = ModelServer(handler=StrictHandler)
    with loopback.isolated(server) as prefix:
        program = tmp_path / "claude"
        program.write_text(f'#!/bin/sh\nexec {shlex.join([*prefix, str(BUNDLED)])} "$@"\n')
        program.chmod(0o755)
        yield Agent("claude", prefix, server, tmp_path)


def options(agent, **more):
    program = agent.cwd.with_name("claude")
    return ClaudeAgentOptions(
        cli_path=program, cwd=agent.cwd, env=agent.env, allowed_tools=["Bash"], **more
    )


async def ask(agent, prompt, messages, resume=None):
    async for message in query(prompt=prompt, options=options(agent, resume=resume)):
        messages.append(message)


async def run(*call):
    async with stallwatch.Supervisor() as supervisor:
        return await supervisor.run(*call)


async def time_out(stuck, *call):
    clock = ManualClock()
    async with stallwatch.Supervisor(clock=clock) as supervisor:
        started = supervisor.start(*call)
        await until(stuck, 90)
        await asyncio.sleep(1)  # For the lines that are on their way.
        await clock.advance("31m")
        return await started.wait()


def programs():
    children = psutil.Process().children(recursive=True)
    return [child for child in children if child.name() == "claude" and is_running(child.pid)]


async def test_a_tool_call_is_heard_and_the_agent_gets_the_messages_that_it_would_have(agent):
    inside, outside = [], []
    outcome = await run(ask, agent, agent.shell("true"), inside)
    await ask(agent, agent.shell("true"), outside)
    assert outcome.activity.api_call_count == 2
    assert any(span.startswith("tool Bash: done") for span in outcome.activity.trail)
    assert list(map(type, inside)) == list(map(type, outside))


async def test_a_hung_tool_times_out_and_leaves_no_process(agent):
    pids = agent.cwd / "pids"
    prompt = agent.shell("setsid sleep 55 & echo $$ $! > new; mv new pids; sleep 55")
    outcome = await time_out(pids.exists, ask, agent, prompt, [])
    assert (outcome.reason, outcome.liveness) == ("idle", "exited")
    assert outcome.activity.current_tool == "Bash"
    assert [is_running(int(pid)) for pid in pids.read_text().split()] == [False, False]
    assert programs() == []


async def test_a_hung_stream_times_out_and_its_session_can_be_resumed(agent):
    messages = []
    outcome = await time_out(lambda: agent.server.stalls, ask, agent, "first model:hang", messages)
    assert (outcome.reason, outcome.liveness) == ("idle", "exited")
    assert outcome.activity.last_activity_desc == "writing output"
    assert programs() == []

    await run(ask, agent, "second", messages, messages[0].data["session_id"])
    assert messages[-1].result == REPLY
    assert "first model:hang" in str(agent.server.requests[-1].body)


async def test_a_shared_client_has_its_turn_aborted_and_serves_the_next_run(agent):
    async def result():
        return [message async for message in client.receive_response()][-1]

    async def turn(prompt):
        await client.query(prompt)
        return await result()

    pid = agent.cwd / "pid"
    async with ClaudeSDKClient(options(agent)) as client:
        hung = await time_out(pid.exists, turn, agent.shell("echo $$ > pid; sleep 55"))
        assert hung.activity.current_tool == "Bash"
        assert (await asyncio.wait_for(result(), 30)).is_error
        await until(lambda: not is_running(int(pid.read_text())), 10)
        outcome = await run(turn, "Hello")
    assert outcome.value.result == REPLY
    # A program that was started outside any run sends whole messages only, and so shows no calls.
    assert outcome.activity.last_activity_desc == "writing output"


@pytest.mark.parametrize(
    ("stuck", "more"),
    [
        ("in a model call", {}),
        ("in a tool", {}),
        ("in a tool", {"wait_for_background_agents": True}),
        ("in one of two tools", {}),
        ("with a prompt queued", {}),
    ],
    ids=str,
)
async def test_after_a_stop_a_shared_client_answers_the_next_message(agent, stuck, more):
    async def turn(*prompts):
        for prompt in prompts:
            await client.query(prompt)
            await until(lambda: agent.server.requests, 90)
        return [message async for message in client.receive_response()][-1].result

    hung = agent.shell("touch began; sleep 55")
    prompts = {
        "in a model call": ["model:hang"],
        "in a tool": [hung],
        "in one of two tools": [f"{agent.shell('true')} {hung}"],
        "with a prompt queued": ["model:hang", hung],
    }[stuck]
    async with ClaudeSDKClient(options(agent, **more)) as client:
        await time_out(
            lambda: agent.server.stalls or (agent.cwd / "began").exists(), turn, *prompts
        )
        for word in ("two", "three"):
            assert (await asyncio.wait_for(run(turn, f"Say {word}"), 60)).value == word
    assert stuck.endswith(("tool", "tools")) or not (agent.cwd / "began").exists()
