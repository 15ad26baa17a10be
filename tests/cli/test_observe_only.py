import json
import re
import signal
from pathlib import Path

from tests.cli.support import agent, sh

RUNS_ON = " It is only observed, and runs on.\n"


def test_each_withheld_verdict_is_one_line_and_the_program_decides_the_status(cli):
    script = "read _; echo more; read _; exit 3"
    owner = cli.start("run", "--observe-only", "--idle-timeout", "0.3", *sh(script), bufsize=0)
    line = "stallwatch: Would have timed out after 0.3 s with no activity (--idle-timeout)."
    for _ in range(2):
        assert owner.stderr.readline().decode() == line + RUNS_ON
        owner.stdin.write(b"\n")
    assert owner.communicate(timeout=30) == (b"more\n", b"")
    assert owner.returncode == 3


def test_the_line_names_the_tool_and_ctrl_c_still_stops_it(cli):
    flags = ["--observe-only", "--idle-timeout", "1", "--prompt", "p"]
    owner = cli.start("run", *flags, "--quiet-tools", "bash=1.1", *agent("pi", "hang"))
    lines = (line.decode() for line in owner.stderr if b"--quiet-tools" in line)
    assert next(lines).endswith("no activity (--quiet-tools), in the tool bash." + RUNS_ON)
    owner.send_signal(signal.SIGINT)
    assert owner.wait(30) == 130


def test_a_withheld_verdict_on_repeats_gives_their_count(cli):
    part = {"tool": "ls", "state": {"status": "completed", "input": {}, "output": "x"}}
    steps = "\n".join(
        json.dumps({"type": "tool_use", "part": part | {"callID": id}}) for id in "abc"
    )
    flags = ["--observe-only", "--repeat-limit", "2", "--protocol", "opencode", "--prompt", "p"]
    result = cli("run", *flags, *sh(f"echo '{steps}'; sleep 0.5"))
    assert "after 2 repeated steps in a row (--repeat-limit)." + RUNS_ON in result.err


def test_continue_observes_as_the_last_run_did_unless_told_otherwise(cli):
    assert cli("run", "--session", "s", "--total-timeout", "0.05", "sleep", "0.5").status == 124
    result = cli("continue", "s", "--observe-only")
    assert result.status == 0
    assert result.err.startswith("stallwatch: Would have timed out after 0.05 s in all")
    assert cli("continue", "s").status == 0
    assert cli("continue", "s", "--no-observe-only").status == 124


def test_the_config_file_turns_it_on_and_config_says_so(cli):
    assert re.search(r"observe_only +default +false\n", cli("config").out)
    Path("config.yaml").write_text("agent:\n  observe_only: yes\n  idle_timeout: 0.05\n")
    assert re.search(r"observe_only +agent.observe_only in config.yaml +true\n", cli("config").out)
    result = cli("run", "--session", "s", "sleep", "0.5")
    assert result.err.endswith("(agent.idle_timeout in config.yaml)." + RUNS_ON)
    assert cli.record("s")["longest_silence"] > 0.25


def test_status_marks_a_run_as_only_observed_while_it_is_active(cli):
    cli.hanging("s", "--observe-only")
    assert " active (only observed) " in cli("status").out
    assert cli("cancel", "s").status == 0
    assert "observed" not in cli("status").out
