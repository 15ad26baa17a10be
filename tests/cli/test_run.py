import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.cli.support import HANG, agent, sh, until
from tests.workers.process.support import is_running


def test_a_healthy_run_passes_its_bytes_through_and_adds_nothing(cli, monkeypatch):
    monkeypatch.setenv("STALLWATCH_NOTIFY_INTERVAL", "0.01")
    result = cli("run", *sh(r"printf 'a\377\033[1m\r\n'; sleep 0.1; printf 'b\0' >&2"))
    assert result == (0, "a\udcff\x1b[1m\r\n", "b\0")


def test_a_notice_is_printed_if_a_flag_asks_for_it(cli):
    result = cli("run", "--idle-warning", "0.05", "--idle-timeout", "1", "--", "sleep", "60")
    assert "stallwatch: The agent has shown no activity" in result.err


@pytest.mark.parametrize(
    ("script", "status", "said"),
    [("exit 7", 7, ""), ("kill -PIPE $$", 141, ""), ("kill -KILL $$", 137, "sh: Killed")],
)
def test_the_status_is_the_childs(cli, script, status, said):
    assert cli("run", *sh(script)) == (status, "", said and f"stallwatch: {said}\n")


def test_a_program_that_cannot_run_is_126_or_127(cli):
    Path("not-executable").touch()
    assert "No such file" in cli.refusal(127, "run", "--", "./missing")
    assert "Permission denied" in cli.refusal(126, "run", "--", "./not-executable")


@pytest.mark.parametrize("separator", [["--"], []])
def test_everything_after_the_program_is_its_own(cli, separator):
    words = ["--session", "--", "--help", "$HOME", ""]
    assert cli("run", *separator, "printf", "%s,", *words).out == "--session,--,--help,$HOME,,"


def test_the_prompt_is_a_plain_childs_input(cli):
    assert cli("run", "--prompt", "héllo", "--", "cat").out == "héllo"


def test_with_no_prompt_the_child_converses_on_our_terminal(cli):
    keyboard, terminal = os.openpty()
    process = cli.start("run", *sh("test -t 0 && echo ready; read x; echo got $x"), stdin=terminal)
    assert process.stdout.readline() == b"ready\n"
    os.write(keyboard, b"it\n")
    assert process.stdout.read() == b"got it\n"
    os.close(keyboard)
    os.close(terminal)


def test_output_keeps_a_run_alive_past_its_idle_limit(cli):
    script = "for i in $(seq 25); do echo; sleep 0.1; done"
    assert cli("run", "--idle-timeout", "2", *sh(script)) == (0, "\n" * 25, "")


def test_a_timeout_names_the_setting_in_effect(cli, monkeypatch):
    def first_line(*flags):
        result = cli("run", *flags, "--", "sleep", "60")
        assert (result.status, result.out) == (124, "")
        assert "/reset" not in result.err
        # A variable that hides the value in the file is warned of before the run.
        return next(line for line in result.err.splitlines() if "overrides" not in line)

    Path("config.yaml").write_text("agent:\n  gateway_timeout: 0.1\n")
    assert first_line().endswith("0.1 s with no activity (agent.gateway_timeout in config.yaml).")
    monkeypatch.setenv("HERMES_AGENT_TIMEOUT", "0.2")
    assert first_line().endswith("0.2 s with no activity (HERMES_AGENT_TIMEOUT).")
    assert first_line("--total-timeout", "50ms").endswith("0.05 s in all (--total-timeout).")


@pytest.mark.parametrize("session", ["it's $(touch x) #1", "-x", "a\x1b[2J\n'\\é"])
def test_a_shell_reads_the_suggested_command_back_as_the_same_session(cli, session):
    Path("my config.yaml").touch()
    options = ["--config", "my config.yaml", f"--session={session}", "--idle-timeout", "0.05"]
    err = cli("run", *options, "--", "sleep", "60").err
    assert "\x1b" not in err
    hint = err.partition("To continue: stallwatch ")[2].splitlines()[0]
    words = subprocess.check_output(["bash", "-c", rf"printf '%s\0' {hint}"], text=True)
    *words, last = words.split("\0")[:-1]
    assert (words[:3], last) == (["continue", "--config", "my config.yaml"], session)
    assert cli(*words, last).status == 124


def test_our_words_begin_on_a_line_of_their_own(cli):
    assert cli("run", *sh("printf half >&2; kill $$")).err == "half\nstallwatch: sh: Terminated\n"


def test_a_run_with_no_session_gets_one_that_can_be_continued(cli):
    cli("run", "--meta", "a=b=c", "--meta", "d=", "--", "echo", "hi")
    (record,) = cli.records()
    assert record["session"].startswith("echo-")
    assert record["metadata"] == {"a": "b=c", "d": ""}
    assert cli("continue", record["session"]) == (0, "hi\n", "")


def test_a_busy_session_is_waited_for(cli):
    _, pid = cli.hanging("s")
    result = cli("run", "--session", "s", "--queue-timeout", "2", "--", "echo", "ran")
    assert (result.status, result.out) == (124, "")
    assert "Session s is busy" in result.err
    assert "waiting for the session (--queue-timeout)" in result.err
    assert is_running(pid)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_stops_the_tree_gracefully(cli, number):
    script = f"trap 'echo bye; exit' TERM; sleep 60 & echo $!; kill -{number} {os.getpid()}; wait"
    result = cli("run", "--session", "s", *sh(script))
    grandchild, last_words = result.out.split()
    assert (result.status, last_words) == (128 + number, "bye")
    assert f"Stopped by {number.name}" in result.err
    assert not is_running(int(grandchild))
    assert cli.record("s")["state"] == "cancelled"


def test_a_second_ctrl_c_does_not_wait_out_the_grace(cli):
    script = "trap '' TERM; echo $$; exec sleep 100"
    process = cli.start("run", "--terminate-grace", "100", *sh(script))
    pid = int(process.stdout.readline())
    until(lambda: process.send_signal(signal.SIGINT) or not is_running(pid))
    assert b"Stopped by SIGINT" in process.stderr.readline()


def test_a_hangup_is_ignored_under_nohup(cli):
    script = sh("echo ready; read x; sleep 0.3; echo $x")
    process = cli.spawn(["nohup", sys.executable, "-m", "stallwatch", "run", *script])
    process.stdout.readline()
    process.send_signal(signal.SIGHUP)
    assert process.communicate(b"alive\n") == (b"alive\n", b"")


def test_ctrl_z_suspends_the_child_too(cli):
    def is_suspended():
        return psutil.Process(pid).status() == psutil.STATUS_STOPPED

    process = cli.start("run", "--", *HANG, process_group=0)
    pid = int(process.stdout.readline())
    process.send_signal(signal.SIGTSTP)
    assert os.WIFSTOPPED(os.waitpid(process.pid, os.WUNTRACED)[1])
    assert until(is_suspended)
    process.send_signal(signal.SIGCONT)
    assert until(lambda: not is_suspended())


@pytest.mark.parametrize("protocol", ["pi", "acp", "opencode"])
def test_a_protocol_shows_the_agents_text_and_not_its_json(cli, protocol):
    result = cli("run", "--prompt", "hi", *agent(protocol, "answer"))
    assert (result.status, result.out) == (0, "You said hi.\n\nDone.\n")


def test_a_piped_prompt_is_answered_without_escape_codes_on_a_terminal(cli):
    screen, terminal = os.openpty()
    process = cli.start("run", *agent("pi", "answer"), stdout=terminal)
    process.communicate(b"\x1b[2Jhi")
    assert os.read(screen, 1000).startswith(b"You said [2Jhi.")
    os.close(screen)
    os.close(terminal)


@pytest.mark.parametrize(
    ("script", "status", "why"), [("fail", 1, "credit"), ("crash", 3, "memory")]
)
def test_an_agents_failure_is_explained(cli, script, status, why):
    result = cli("run", "--prompt", "hi", *agent("pi", script))
    last = result.err.splitlines()[-1]
    assert (result.status, last[:11]) == (status, "stallwatch:")
    assert why in last


def test_with_the_store_off_a_run_leaves_nothing_to_continue(cli, monkeypatch, tmp_path):
    monkeypatch.setenv("STALLWATCH_STORE", "off")
    result = cli("run", "--idle-timeout", "0.05", "--", "sleep", "60")
    assert result.status == 124
    assert "continue" not in result.err
    assert [path.name for path in tmp_path.iterdir()] == ["work"]
    assert "STALLWATCH_STORE turns the store off" in cli.refusal(1, "status")


def test_its_own_lines_have_no_secret_of_the_programs_environment(cli, monkeypatch):
    monkeypatch.setenv("API_KEY", "made-up-value")
    script = 'echo "bad key $API_KEY" >&2; exit 3'
    result = cli("run", "--protocol", "pi", "--prompt", "hello", *sh(script))
    programs, ours = result.err.splitlines()
    assert programs == "bad key made-up-value"
    assert ours.endswith("before finishing its work: bad key ***")
