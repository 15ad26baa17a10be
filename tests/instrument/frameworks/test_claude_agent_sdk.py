"""The real Claude Agent SDK under `instrument()`, with a scripted program."""

import asyncio
import shlex
import sys
from pathlib import Path

import pytest

from stallwatch import Limits, Supervisor, current
from stallwatch.testing import ManualClock
from tests.support import kinds, turns, until
from tests.workers.process import fake_agent
from tests.workers.process.support import is_running


def scripted(folder, script):
    program, argv = folder / "claude", [sys.executable, fake_agent.__file__, "claude", script]
    program.write_text(f"#!/bin/sh\necho $$ > pid\nexec {shlex.join(argv)}\n")
    program.chmod(0o755)
    return program


@pytest.mark.usefixtures("instrumented")
async def test_a_stuck_tool_is_named_and_its_program_is_stopped(tmp_path):
    sdk = pytest.importorskip("claude_agent_sdk")
    program, messages, events = scripted(tmp_path, "stuck"), [], []

    async def agent():
        options = sdk.ClaudeAgentOptions(cli_path=program, cwd=tmp_path)
        async for message in sdk.query(prompt="hello", options=options):
            messages.append(message)

    clock = ManualClock()
    async with Supervisor(clock=clock, on_event=events.append) as supervisor:
        # A cut could only cancel the SDK's reader, and so no step limit applies.
        started = supervisor.start(agent, limits=Limits(interrupt_grace=20, tool_idle_timeout=10))
        await until(lambda: started.activity.current_tool)
        await clock.advance(10)
        await turns(20)
        await clock.advance("31m")
        outcome = await started.wait()
    assert (outcome.reason, outcome.liveness) == ("idle", "exited")
    assert "bash" in outcome.message
    assert "stalled" not in kinds(events)
    assert not is_running(int((tmp_path / "pid").read_text()))
    assert not any(isinstance(message, sdk.StreamEvent) for message in messages)


@pytest.mark.usefixtures("instrumented")
async def test_a_shared_clients_question_belongs_to_the_run_that_prompted(tmp_path, supervisor):
    sdk = pytest.importorskip("claude_agent_sdk")
    asked_in = []

    async def can_use_tool(*question):
        asked_in.append(current())
        return sdk.PermissionResultAllow()

    async def agent(client):
        await client.query("hello")
        await until(lambda: asked_in)
        return current()

    program = scripted(tmp_path, "ask")
    options = sdk.ClaudeAgentOptions(cli_path=program, cwd=tmp_path, can_use_tool=can_use_tool)
    async with sdk.ClaudeSDKClient(options) as client:
        outcome = await supervisor.run(agent, client)
    assert asked_in == [outcome.value]


@pytest.fixture
async def shared(instrumented, tmp_path, monkeypatch):
    """Makes a client of a program that takes many turns."""
    sdk = pytest.importorskip("claude_agent_sdk")
    monkeypatch.setenv("CLAUDE_AGENT_SDK_SKIP_VERSION_CHECK", "1")
    program, script = tmp_path / "claude", Path(__file__).with_name("claude_program.py")
    program.write_text(f"#!/bin/sh\nexec {shlex.join([sys.executable, '-S', str(script)])}\n")
    program.chmod(0o755)
    return lambda **more: sdk.ClaudeSDKClient(sdk.ClaudeAgentOptions(cli_path=program, **more))


async def turn(client, *prompts):
    for prompt in prompts:
        await client.query(prompt)
    return [getattr(each, "result", None) async for each in client.receive_response()]


async def next_two(supervisor, client):
    runs = (supervisor.run(turn, client, text) for text in ("two", "three"))
    return [(await asyncio.wait_for(run, 30)).value for run in runs]


ANSWERS = [[None, "answer to two"], [None, "answer to three"]]  # Each begins with an `init`.


@pytest.mark.parametrize("prompts", [["hang"], ["hang", "queued"]], ids=["one", "two"])
@pytest.mark.parametrize("options", [{}, {"wait_for_background_agents": True}], ids=str)
async def test_after_a_stop_a_shared_client_answers_the_next_message(
    supervisor, shared, prompts, options
):
    async with shared(**options) as client:
        run = supervisor.start(turn, client, *prompts)
        await until(lambda: run.activity.current_tool)
        await turns(20)
        run.cancel()
        await run.wait()
        assert await next_two(supervisor, client) == ANSWERS


async def test_a_stop_at_any_moment_of_a_prompt_leaves_the_client_in_step(supervisor, shared):
    async with shared() as client:
        for count in range(8):
            run = supervisor.start(turn, client, "one")
            await turns(count)
            run.cancel()
            await run.wait()
            assert await next_two(supervisor, client) == ANSWERS


async def test_the_rest_of_a_stopped_turn_can_still_be_read_before_the_next(supervisor, shared):
    async with shared() as client:
        run = supervisor.start(turn, client, "hang")
        await until(lambda: run.activity.current_tool)
        run.cancel()
        await run.wait()
        assert (await asyncio.wait_for(turn(client), 30))[-1] == "aborted"
        assert await next_two(supervisor, client) == ANSWERS
