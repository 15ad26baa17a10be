"""The snippets of docs/adding-to-a-gateway.md, as written."""

import asyncio
import re
import threading

import pytest

import stallwatch
from stallwatch import RunError, Settings, current
from tests.support import ROOT, until

PAGE = (ROOT / "docs" / "adding-to-a-gateway.md").read_text(encoding="utf-8")
WRAPPING, *_, CEILING, FOLLOWING = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)


def paste(snippet, **names):
    exec(f"from stallwatch import *\n{snippet}", names)
    return names


async def test_the_first_snippet_obeys_the_config_file_and_logs_the_chat(
    make, clock, logs, monkeypatch, tmp_path
):
    async def turn(message):
        await asyncio.Event().wait()

    monkeypatch.chdir(tmp_path)
    (tmp_path / "config.yaml").write_text("agent:\n  idle_timeout: 10m\n")
    monkeypatch.setattr(stallwatch, "instrument", lambda: None)
    monkeypatch.setattr(stallwatch, "Supervisor", make)
    supervised_turn = paste(WRAPPING, stallwatch=stallwatch, turn=turn)["supervised_turn"]
    asking = asyncio.create_task(supervised_turn("chat-7", "hello"))
    await clock.advance("1h")
    assert "timed out after 10 min" in await asking
    assert [line["session"] for line in logs] == ["chat-7"]


async def test_the_ceiling_raises_timeout_error_for_an_agent_that_is_still_working(make, clock):
    async def reply(text):
        while True:
            await clock.sleep("9m")
            current().touch()

    asking = asyncio.create_task(paste(CEILING, supervisor=make(), reply=reply)["ask"]("hello"))
    await clock.advance("2h")
    with pytest.raises(TimeoutError, match="total time limit of 1 h"):
        await asking


async def test_the_agents_own_timeout_error_is_not_taken_for_the_ceiling(supervisor):
    async def reply(text):
        raise TimeoutError("the agent's own")

    with pytest.raises(RunError) as raised:
        await paste(CEILING, supervisor=supervisor, reply=reply)["ask"]("hello")
    assert str(raised.value.__cause__) == "the agent's own"


async def test_a_followed_agent_is_stopped_only_when_idle_for_the_old_setting(
    make, clock, tmp_path
):
    class Agent:
        active_at, is_blocked, freed, interrupts = 0, False, threading.Event(), ()

        def chat(self, text):
            self.is_blocked = True
            self.freed.wait()

        def get_activity_summary(self):
            return {"seconds_since_activity": clock.now() - self.active_at, "current_tool": "shell"}

        def interrupt(self, reason):
            self.interrupts += (reason,)
            self.freed.set()

    (config := tmp_path / "config.yaml").write_text("agent:\n  gateway_timeout: 60\n")
    agent = Agent()
    run = make(Settings.load(config)).start(
        paste(FOLLOWING, build_agent=lambda: agent)["reply"], ""
    )
    await until(lambda: agent.is_blocked)
    for _ in range(4):
        await clock.advance(20)
        agent.active_at = clock.now()
    assert run.state is stallwatch.State.RUNNING

    await clock.advance(62)
    message = (await run.wait()).message
    assert 'stuck on the tool "shell"' in message
    assert "agent.gateway_timeout in config.yaml" in message
    assert agent.interrupts == ("Execution timed out (inactivity)",)
