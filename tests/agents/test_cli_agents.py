"""Real agent programs against the scripted model server."""

import asyncio
import json

import pytest

from examples.model_server import REPLY, ModelServer, OpenAI
from stallwatch import Limits, Supervisor
from stallwatch.testing import ManualClock
from tests.agents import loopback
from tests.agents.cli_agents import BIN, Agent
from tests.agents.dialects import EveryDialect
from tests.support import until
from tests.workers.process.support import is_running

pytestmark = pytest.mark.skipif(not loopback.available(), reason="needs a network namespace")
every_agent = pytest.mark.parametrize(
    "agent", ["pi", "acp", "opencode", "claude", "codex", "gemini"], indirect=True
)
SHELL = {"claude": "Bash", "codex": "commandExecution", "gemini": "execute"}
ABORTED = {"claude": 1}
LIMITS = Limits(startup_timeout=100, interrupt_grace=20, terminate_grace=20)


@pytest.fixture
def agent(request, tmp_path):
    assert (BIN / "pi").exists(), "run tests/agents/install_cli_agents.sh, or `make test-agents`"
    server = ModelServer(handler=EveryDialect)
    with loopback.isolated(server) as prefix:
        yield Agent(request.param, prefix, server, tmp_path)


async def run(command):
    async with Supervisor() as supervisor:
        return await supervisor.run(command, limits=LIMITS)


async def time_out(command, stuck, silence="31m"):
    """Run a command until `stuck(run)`, and then let its idle limit pass."""
    clock = ManualClock()
    async with Supervisor(clock=clock) as supervisor:
        started = supervisor.start(command, limits=LIMITS)
        await until(lambda: stuck(started) or started.liveness == "exited", 90)
        await asyncio.sleep(1)  # For the lines that are on their way.
        await clock.advance(silence)
        return await started.wait()


@every_agent
async def test_a_run_with_a_tool_call_completes(agent, tmp_path, monkeypatch):
    monkeypatch.setenv("PWD", str(tmp_path))
    agent.env["PWD"] = str(tmp_path)  # As if copied from the gateway's environment.
    chunks = []
    outcome = await run(agent.command(agent.shell("echo made > file"), on_output=chunks.append))
    assert outcome.value.text == "".join(chunks) == REPLY
    assert (outcome.value.exit_code, outcome.liveness) == (0, "exited")
    assert (agent.cwd / "file").read_text() == "made\n"
    assert any(SHELL.get(agent.name, "bash") in span for span in outcome.activity.trail)


@every_agent
async def test_a_hung_tool_times_out_and_leaves_no_process(agent):
    pids = agent.cwd / "pids"
    command = agent.command(
        agent.shell("setsid sleep 55 & echo $$ $! > new; mv new pids; sleep 55")
    )
    outcome = await time_out(command, lambda _: pids.exists())
    assert (outcome.reason, outcome.liveness) == ("idle", "exited")
    assert [is_running(int(pid)) for pid in pids.read_text().split()] == [False, False]
    assert outcome.partial.agent_session_id
    assert "sleep" not in outcome.message
    if agent.protocol != "opencode":
        assert SHELL.get(agent.name, "bash") in outcome.message
        assert outcome.partial.exit_code == ABORTED.get(agent.name, 0)  # It needed no signal.


@every_agent
async def test_a_hung_stream_times_out_and_its_session_can_be_resumed(agent):
    session, remembered = None, "first model:hang"
    if agent.name == "gemini":  # It forgets a cancelled turn, and a session that has no other.
        remembered = "The word is marzipan."
        session = (await run(agent.command(remembered))).value.agent_session_id
    command = agent.command("first model:hang", resume=session)
    outcome = await time_out(command, lambda _: agent.server.stalls)
    assert (outcome.reason, outcome.liveness) == ("idle", "exited")
    assert outcome.activity.current_tool is None
    if agent.protocol != "opencode":
        assert outcome.partial.text.startswith("Hello")
        assert outcome.partial.exit_code == ABORTED.get(agent.name, 0)

    resumed = await run(agent.command("second", resume=outcome.partial.agent_session_id))
    assert resumed.value.text == REPLY
    assert remembered in json.dumps(agent.server.requests[-1].body)


@every_agent
async def test_resume_continues_the_same_conversation(agent):
    first = (await run(agent.command("The word is marzipan."))).value
    second = (await run(agent.command("Which word?", resume=first.agent_session_id))).value
    assert (second.agent_session_id, second.text) == (first.agent_session_id, REPLY)
    last = agent.server.requests[-1]
    assert "Which word?" in last.prompt
    assert "marzipan" in json.dumps(last.body)


@every_agent
async def test_resuming_an_unknown_session_fails(agent):
    outcome = await run(agent.command("Hello", resume="ses_unknown"))
    assert (outcome.state, outcome.liveness, agent.server.requests) == ("failed", "exited", [])


@every_agent
async def test_an_error_from_the_model_fails_the_run(agent):
    outcome = await run(agent.command("model:error=400"))
    assert (outcome.state, outcome.reason, outcome.liveness) == ("failed", "error", "exited")


@pytest.mark.parametrize("agent", ["acp", "opencode"], indirect=True)
async def test_a_tool_that_needs_permission_is_not_run_and_nothing_hangs(agent):
    agent.configure_opencode(permission={"bash": "ask"})
    outcome = await run(agent.command(agent.shell("touch file")))
    # `opencode run` refuses the tool itself, and exits without an answer.
    assert outcome.reason == (None if agent.protocol == "acp" else "exited")
    assert any("bash" in span for span in outcome.activity.trail)
    assert not (agent.cwd / "file").exists()


@pytest.mark.parametrize("agent", ["opencode"], indirect=True)
async def test_opencode_is_not_taken_for_done_when_it_compacts(agent, monkeypatch):
    closing = OpenAI.closing

    def overflowing(self):
        if self.finish == "tool_calls":
            self.usage = {"prompt_tokens": 99_900, "completion_tokens": 1, "total_tokens": 99_901}
        return closing(self)

    monkeypatch.setattr(OpenAI, "closing", overflowing)
    outcome = await run(agent.command(agent.shell("true")))
    assert agent.server.requests[-1].prompt.startswith("Continue")
    assert outcome.ok
    assert outcome.activity.api_call_count == len(agent.server.requests) == 3


@pytest.mark.parametrize("agent", ["claude", "codex", "gemini"], indirect=True)
async def test_a_request_for_permission_is_declined_and_the_run_goes_on(agent):
    agent.ask_before_commands()
    outcome = await run(agent.command(agent.shell("touch file")))
    assert outcome.value.text == REPLY
    assert not (agent.cwd / "file").exists()


def subagent(agent, prompt, **more):
    tool, kind = ("Agent", "general-purpose") if agent.name == "claude" else ("task", "general")
    arguments = json.dumps({"description": "Look", "prompt": prompt, "subagent_type": kind, **more})
    return f"model:tool={tool} " + arguments.replace("model:", "model\\u003a")


@pytest.mark.parametrize(
    ("agent", "more"),
    [
        ("acp", {}),
        ("claude", {"run_in_background": True}),
        ("claude", {"run_in_background": False}),
    ],
    indirect=["agent"],
)
async def test_a_subagent_is_allowed_four_idle_limits(agent, more):
    command = agent.command(subagent(agent, "model:hang", **more))
    outcome = await time_out(command, lambda _: agent.server.stalls, "121m")
    assert (outcome.reason, outcome.liveness) == ("idle", "exited")
    assert "after 2 h" in outcome.message
    assert "hides that work" in outcome.message


@pytest.mark.parametrize("agent", ["claude"], indirect=True)
async def test_claude_code_is_not_done_until_its_background_subagent_is(agent):
    outcome = await run(agent.command(subagent(agent, "model:slow=1", run_in_background=True)))
    assert outcome.value.text == f"{REPLY}\n\n{REPLY}"


@pytest.mark.parametrize("agent", ["claude"], indirect=True)
async def test_claude_code_completes_though_it_leaves_a_server_running(agent):
    arguments = {"command": "echo $$ > pid; sleep 55", "run_in_background": True}
    outcome = await run(agent.command(f"model:slow=1 model:tool=Bash {json.dumps(arguments)}"))
    assert outcome.ok
    assert outcome.elapsed < 50
    assert not is_running(int((agent.cwd / "pid").read_text()))


@pytest.mark.parametrize("agent", ["pi"], indirect=True)
@pytest.mark.parametrize(("body", "text"), [("pi.sendUserMessage(words)", REPLY), ("", "")])
async def test_a_pi_command_lasts_for_any_turn_that_it_starts(agent, body, text):
    extension = agent.cwd / "ask.js"
    command = f"{{ handler: async (words) => {{ {body} }} }}"
    extension.write_text(f'export default (pi) => {{ pi.registerCommand("ask", {command}) }}')
    agent.argv += ["-e", extension]
    assert (await run(agent.command("/ask Hello"))).value.text == text
