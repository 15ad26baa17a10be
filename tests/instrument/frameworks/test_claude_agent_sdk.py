"""The real Claude Agent SDK under `instrument()`, with a scripted program."""

import shlex
import sys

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
