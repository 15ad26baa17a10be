"""`repeat_limit` and `repeat_exempt`, with steps that an agent or a program reports."""

import json
import sys
import uuid

import pytest

from benchmarks.repetition import measure
from stallwatch import Command, ConfigError, Limits, Settings, current
from tests.support import ROOT, ending, kinds, started


@pytest.fixture
def take(make, clock):
    async def take(tools, notify=None, **settings):
        run, puppet = await started(make(**settings), notify=notify)
        for tool in tools:
            puppet.tracker.tool_result(tool, {"key": "SECRET"}, "SECRET")
            await clock.advance(0)
        puppet.finish()
        return await run.wait()

    return take


async def test_at_the_limit_the_run_is_stopped_and_the_tools_are_named(take, logs):
    outcome = await take("ab" * 3, repeat_limit=4)
    assert ending(outcome) == ("timed_out", "repetition")
    assert '"a", "b" (4 in a row)' in outcome.message
    assert "repeat_exempt" in outcome.message
    assert "SECRET" not in f"{outcome} {outcome.activity} {logs}"


async def test_below_the_limit_it_is_warned_once_and_goes_on(take):
    notices = []
    outcome = await take("a" * 10, notices.append, repeat_limit=10)
    assert outcome.ok
    assert kinds(notices) == ["repeat_warning"]
    assert notices[0].activity.repeats == 5


async def test_an_exempt_tool_neither_counts_nor_resets(take):
    assert (await take("aapppqa", repeat_limit=9, repeat_exempt="p,q")).activity.repeats == 2


async def test_a_new_step_cannot_outrun_the_verdict(make, clock):
    run, puppet = await started(make(repeat_limit=2))
    for tool in "aaab":
        puppet.tracker.tool_result(tool, 1, 1)
    await clock.advance(0)
    assert (await run.wait()).reason == "repetition"


async def test_an_argument_that_looks_like_langchains_id_is_compared(make):
    async def agent():
        for _ in range(3):
            current().tool_result("delete", {"id": f"lc_{uuid.uuid4()}"}, "ok")

    assert (await make(repeat_limit=9).run(agent)).activity.repeats == 0


async def test_with_the_limit_off_nothing_is_hashed(make):
    read = []

    class Value:
        def __repr__(self):
            read.append(self)
            return ""

    async def agent():
        current().tool_result("a", Value(), Value())

    await make().run(agent)
    assert read == []
    await make(repeat_limit=5).run(agent)
    assert len(read) == 2


def test_they_are_read_from_a_file_and_from_variables(tmp_path, monkeypatch):
    (file := tmp_path / "config.yaml").write_text("agent:\n  repeat_exempt: [a, b]\n")
    monkeypatch.setenv("STALLWATCH_REPEAT_LIMIT", "10")
    settings = Settings.load(file)
    assert settings.repeat_exempt == ("a", "b")
    assert settings.repeat_limit == 10


def test_the_config_that_the_guide_recommends_loads(tmp_path, logs):
    section = (ROOT / "docs/index.md").read_text().partition("## Which limit to set")[2]
    (file := tmp_path / "config.yaml").write_text(section.split("```")[1].removeprefix("yaml"))
    assert Settings.load(file).repeat_limit == 10
    assert logs == []


@pytest.mark.parametrize("value", [5, [1], {"a": 1}, True])
def test_what_is_no_list_of_tools_is_refused(value):
    with pytest.raises(ConfigError, match=r"repeat_exempt.*tool names"):
        Limits(repeat_exempt=value)


def pi(call):
    yield {"type": "response", "id": "s", "success": True}
    yield {"type": "tool_execution_start", "toolCallId": call, "toolName": "ls", "args": {}}
    yield {"type": "tool_execution_end", "toolCallId": call, "result": "x"}


def opencode(call):
    yield {"type": "tool_use", "part": {"callID": call, "tool": "ls", "state": {"output": "x"}}}


def acp(call):
    yield {"id": 1, "result": {}}
    yield {"id": 2, "result": {"sessionId": "s"}}
    for update in (
        {"sessionUpdate": "tool_call", "title": "ls", "rawInput": {}},
        {"sessionUpdate": "tool_call_update", "status": "completed", "rawOutput": "x"},
    ):
        yield {"method": "session/update", "params": {"update": {"toolCallId": call, **update}}}


def claude(call):
    yield {"type": "control_response", "response": {"request_id": "stallwatch-initialize"}}
    use = {"type": "tool_use", "id": call, "name": "ls", "input": {}}
    yield {"type": "assistant", "message": {"content": [use]}}
    result = {"type": "tool_result", "tool_use_id": call, "content": "x"}
    yield {"type": "user", "message": {"content": [result]}}


def codex(call):
    yield {"id": 1, "result": {}}
    yield {"id": 2, "result": {"thread": {"id": "t"}}}
    item = {"type": "mcpToolCall", "id": call, "tool": "ls", "arguments": {}}
    yield {"method": "item/started", "params": {"item": item}}
    yield {"method": "item/completed", "params": {"item": item | {"durationMs": call}}}


@pytest.mark.parametrize("lines", [pi, opencode, acp, claude, codex])
async def test_a_program_that_loops_is_stopped(make, lines):
    output = "\n".join(json.dumps(line) for call in "123" for line in lines(call))
    argv = [sys.executable, "-Suc", f"import time; print({output!r}); time.sleep(99)"]
    supervisor = make(real_time=True, repeat_limit=2, interrupt_grace=0, idle_timeout=20)
    outcome = await supervisor.run(Command(argv, protocol=lines.__name__, prompt="go"))
    assert '"ls" (2 in a row)' in outcome.message


async def test_the_benchmark_counts_the_runs_that_are_stopped():
    runs = [{"source": "s", "success": False, "steps": [[t, 0, 0] for t in "aaaaa"]}]
    runs.append({"source": "s", "success": True, "steps": [[t, 0, 0] for t in "aaaab"]})
    rows = await measure(runs, 4)
    assert rows["s", "failed"]["stopped"] == 1
    assert rows["s", "successful"]["stopped"] == 0
