import asyncio
import os
from pathlib import Path

from stallwatch import Supervisor
from tests.cli.support import agent, sh
from tests.support import answer
from tests.workers.process.support import is_running


def test_a_hung_agent_times_out_and_continue_finishes_its_work(cli, monkeypatch, tmp_path):
    monkeypatch.setenv("TASK_TIMEOUT_HOURS", "0.001")
    script = "if test -f half; then cat half - > whole; else echo 1 > half; sleep 60; fi"
    result = cli("run", "--session", "repo#14", "--prompt", "2", "--meta", "k=v", *sh(script))
    assert result.status == 124
    assert "3.6 s with no activity (TASK_TIMEOUT_HOURS)" in result.err
    assert "stallwatch continue 'repo#14'\n" in result.err
    assert [record["state"] for record in cli.records()] == ["timeout"]
    assert os.listdir() == ["half"]

    monkeypatch.chdir(tmp_path)
    assert cli("continue", "repo#14") == (0, "", "")
    assert Path("work/whole").read_text() == "1\n2"
    record = cli.record("repo#14")
    assert (record["state"], record["metadata"]) == ("completed", {"k": "v"})


def test_the_limits_are_kept_unless_a_flag_overrides_them(cli):
    cli("run", "--session", "s", "--total-timeout", "0.05", "--", "sleep", "0.5")
    assert "0.05 s in all (the limit of the run that this continues)" in cli("continue", "s").err
    assert cli("continue", "s", "--total-timeout", "0").status == 0


def test_the_agents_own_session_is_resumed_with_a_new_prompt(cli):
    cli("run", "--session", "s", "--prompt", "first", *agent("acp", "answer"))
    result = cli("continue", "s", "--prompt", "second")
    assert (result.status, result.out) == (0, "You said second.\n\nDone.\n")
    assert "session/load" in result.err


def test_an_active_session_is_refused_until_its_owner_is_dead(cli):
    owner, pid = cli.hanging("s")
    assert f"still active (pid {owner.pid} " in cli.refusal(125, "continue", "s")
    owner.kill()
    owner.wait()
    result = cli("continue", "s", "--total-timeout", "0.05", "--queue-timeout", "10")
    assert result.err.startswith("stallwatch: Reaped s as lost")
    assert "in all (--total-timeout)" in result.err
    assert not is_running(pid)


async def test_a_session_that_a_gateway_has_locked_is_refused(cli):
    await asyncio.to_thread(cli, "run", "--session", "s", "--", "true")
    async with Supervisor() as supervisor, supervisor.lock("s"):
        assert "in use" in await asyncio.to_thread(cli.refusal, 125, "continue", "s")


async def test_a_run_that_was_not_a_command_is_refused(cli):
    async with Supervisor() as supervisor:
        await supervisor.run(answer, session="s")
    assert "not a command" in await asyncio.to_thread(cli.refusal, 125, "continue", "s")


def test_a_directory_that_is_gone_is_refused(cli, monkeypatch, tmp_path):
    cli("run", "--session", "s", "--", "true")
    monkeypatch.chdir(tmp_path)
    os.rmdir("work")
    assert "work is gone" in cli.refusal(125, "continue", "s")


def test_a_prompt_too_long_to_keep_has_to_be_given_again(cli):
    cli("run", "--session", "s", "--prompt", "x" * 40_000, "--", "cat")
    assert "--prompt" in cli.refusal(125, "continue", "s")
    assert cli("continue", "s", "--prompt", "y").out == "y"
