import os
import subprocess
import sys
from pathlib import Path

import pytest

from stallwatch import Settings
from stallwatch._cli import logs as cli_logs

FILE = "agent:\n  gateway_timeout: 2h"


def test_a_variable_that_hides_the_files_value_wins_and_both_are_named(load, logs):
    assert load(FILE, "HERMES_AGENT_TIMEOUT=600").idle_timeout == 600
    assert logs == [
        {
            "event": "stallwatch.config.hidden_value",
            "log_level": "warning",
            "key": "HERMES_AGENT_TIMEOUT",
            "source": ".env",
            "line": 1,
            "value": 600,
            "hidden_key": "agent.gateway_timeout",
            "hidden_source": "config.yaml",
            "hidden_line": 2,
            "hidden_value": 7200,
        }
    ]


def test_of_two_variables_the_one_that_counts_is_named(load, logs, monkeypatch):
    monkeypatch.setenv("STALLWATCH_IDLE_TIMEOUT", "off")
    load(FILE, "HERMES_AGENT_TIMEOUT=600")
    assert [log["key"] for log in logs] == ["STALLWATCH_IDLE_TIMEOUT"]


def test_the_same_value_in_other_words_hides_nothing(load, logs):
    load("agent: {gateway_timeout: 66m}", "TASK_TIMEOUT_HOURS=1.1")
    assert logs == []


def test_a_variable_that_an_argument_overrides_hides_nothing(load, logs):
    load(FILE, "HERMES_AGENT_TIMEOUT=600", idle_timeout=5)
    assert logs == []


def test_a_hidden_store_is_named_without_its_password(load, logs):
    load("agent:\n  store: redis://:SECRET@a", "STALLWATCH_STORE=redis://:SECRET@b")
    assert [log["hidden_key"] for log in logs] == ["agent.store"]
    assert "SECRET" not in repr(logs)


@pytest.mark.parametrize(
    ("limit", "events"),
    [(899, ["late_warning"]), (900, ["late_warning"]), (901, []), ("off", [])],
)
def test_an_idle_warning_that_the_limit_would_precede_is_warned_of(logs, limit, events):
    Settings(idle_warning=900, idle_timeout=limit)
    assert [log["event"].removeprefix("stallwatch.config.") for log in logs] == events


@pytest.mark.parametrize(
    ("config", "dotenv", "line"),
    [
        (
            FILE,
            "HERMES_AGENT_TIMEOUT=0",
            ".env, line 1: HERMES_AGENT_TIMEOUT (off) overrides a different value: "
            "agent.gateway_timeout (2 h) in config.yaml, line 2.",
        ),
        (
            "agent: {store: a.db}",
            "STALLWATCH_STORE=b.db",
            ".env, line 1: STALLWATCH_STORE overrides a different value: "
            "agent.store in config.yaml, line 1.",
        ),
        (
            "agent: {idle_warning: 1h}",
            "",
            "config.yaml, line 1: agent.idle_warning (1 h) never warns, "
            "as the idle limit stops the run first, after 30 min.",
        ),
        (
            "agent: {timeout: 120}",
            "",
            "config.yaml, line 1: agent.timeout is ignored, as it could mean either of two limits. "
            "Write agent.idle_timeout for the longest silence, "
            "or agent.total_timeout for the longest turn.",
        ),
        (
            "agent: {inactivity_timeout: PT2M}",
            "",
            "config.yaml, line 1: agent.inactivity_timeout is ignored, as its value is not a "
            "duration. Write a duration such as 30m, here or as agent.idle_timeout.",
        ),
        (
            "agent:\n  quiet_tools:\n  build: 1h",
            "",
            "config.yaml, line 3: agent.build is ignored, as it belongs "
            "indented under agent.quiet_tools:",
        ),
        (
            b"agent: {retry_hint: \xe9}",
            "",
            "config.yaml, line 1: agent.retry_hint is ignored, as it is not UTF-8.",
        ),
    ],
)
async def test_the_command_line_words_each_warning(load, config, dotenv, line):
    lines = []
    with cli_logs.shown_by(lines.append):
        load(config, dotenv)
    assert lines == [line]


def test_a_warning_does_not_raise_when_standard_error_cannot_be_written():
    Path("config.yaml").write_text("agent: {gateway_timout: 1, max_turns: 7}")
    script = """if True:
        import os
        from stallwatch import Settings
        print(Settings.load("config.yaml").max_iterations)  # A broken pipe.
        os.close(2)
        print(Settings.load("config.yaml").max_iterations)
    """
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        done = subprocess.run([sys.executable, "-c", script], stdout=subprocess.PIPE, stderr=pipe)
    assert done.stdout.splitlines() == [b"7", b"7"]
