import os
from pathlib import Path

import pytest

from stallwatch._config import Settings, origins


@pytest.fixture(params=["environment", "dotenv"])
def with_variables(request, load, monkeypatch):
    def with_variables(config="", **variables):
        if request.param == "dotenv":
            return load(config, "".join(f"{name}={value}\n" for name, value in variables.items()))
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        return load(config)

    return with_variables


@pytest.mark.parametrize(
    ("name", "field", "value"),
    [
        ("HERMES_AGENT_TIMEOUT", "idle_timeout", 2),
        ("TASK_TIMEOUT_HOURS", "idle_timeout", 7200),
        ("HERMES_AGENT_TIMEOUT_WARNING", "idle_warning", 2),
        ("HERMES_AGENT_NOTIFY_INTERVAL", "notify_interval", 2),
        ("HERMES_MAX_ITERATIONS", "max_iterations", 2),
        ("AGENT_CHECK_INTERVAL_MINUTES", "poll_interval", 120),
    ],
)
def test_variables_that_gateways_already_use_work(with_variables, name, field, value):
    settings = with_variables(**{name: "2"})
    assert getattr(settings, field) == value
    assert origins(settings)[field].name == name


def test_our_own_variable_beats_an_alias(with_variables):
    assert with_variables(STALLWATCH_IDLE_TIMEOUT="1", HERMES_AGENT_TIMEOUT="2").idle_timeout == 1


def test_the_case_of_a_name_is_ignored(with_variables):
    assert with_variables(stallwatch_Idle_Timeout="1").idle_timeout == 1


def test_an_empty_variable_is_unset(with_variables):
    settings = with_variables("agent: {idle_timeout: 7}", STALLWATCH_IDLE_TIMEOUT=" ")
    assert settings.idle_timeout == 7


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("STALLWATCH_IDLE_TIMOUT", "STALLWATCH_IDLE_TIMEOUT"),
        ("STALWATCH_IDLE_TIMEOUT", "STALLWATCH_IDLE_TIMEOUT"),
        ("STALLWATCH_GATEWAY_TIMEOUT", "STALLWATCH_IDLE_TIMEOUT"),
        ("STALLWATCH_KILL_WAIT_SECONDS", "STALLWATCH_KILL_WAIT"),
        ("HERMES_AGENT_TIMEUOT", "HERMES_AGENT_TIMEOUT"),
    ],
)
def test_a_misspelt_variable_sets_nothing_and_logs_the_right_name(
    with_variables, logs, name, meant
):
    assert with_variables(**{name: "SECRET"}).model_fields_set == set()
    [log] = logs
    assert (log["event"], log["log_level"]) == ("stallwatch.config.unknown_key", "warning")
    assert (log["key"], log["did_you_mean"]) == (name, meant)
    assert "SECRET" not in repr(log)


def test_other_variables_are_ignored_in_silence(with_variables, logs):
    others = ["HERMES_API_TIMEOUT", "HERMES_CRON_TIMEOUT", "IDLE_TIMEOUT", "STALLWATCH_PORT"]
    assert with_variables(**dict.fromkeys(others, "1")).model_fields_set == set()
    assert logs == []


def test_a_bad_variable_is_named_with_its_value_and_the_accepted_forms(refusal, monkeypatch):
    monkeypatch.setenv("TASK_TIMEOUT_HOURS", "1,5")
    assert refusal().startswith(
        "The environment variable TASK_TIMEOUT_HOURS is '1,5': expected a number of hours"
    )


def test_a_bad_value_in_dotenv_is_named_with_its_line(refusal):
    assert refusal("", "KEY=SECRET\n\n\nHERMES_AGENT_TIMEOUT=soon\n").startswith(
        ".env, line 4: HERMES_AGENT_TIMEOUT is 'soon': expected a number of seconds"
    )


@pytest.mark.parametrize(
    "dotenv",
    [
        "export HERMES_AGENT_TIMEOUT=600",
        "HERMES_AGENT_TIMEOUT='10 min'",
        '  HERMES_AGENT_TIMEOUT = "600"  # ten minutes',
        "HERMES_AGENT_TIMEOUT=600 # ten minutes",
        "BASE=10\nHERMES_AGENT_TIMEOUT=${BASE}m",
        "HERMES_AGENT_TIMEOUT=${NOT_DEFINED:-600}",
        "HERMES_AGENT_TIMEOUT=5\nHERMES_AGENT_TIMEOUT=600",
        "source other.env\nHERMES_AGENT_TIMEOUT=600\nBARE",
        'HERMES_AGENT_TIMEOUT=600\nPEM="a\nHERMES_AGENT_TIMEOUT=5\nb"',
    ],
)
def test_dotenv_is_read_as_a_shell_would_have_it(load, dotenv):
    assert load("", dotenv).idle_timeout == 600


def test_a_reference_in_dotenv_prefers_the_environment(load, monkeypatch):
    monkeypatch.setenv("BASE", "7")
    assert load("", "BASE=1\nHERMES_AGENT_TIMEOUT=${BASE}").idle_timeout == 7


def test_references_that_double_on_every_line_stay_small(load):
    assert (
        len(load("", "A=x\n" + "A=${A}${A}\n" * 24 + "STALLWATCH_RETRY_HINT=${A}").retry_hint)
        < 5000
    )


@pytest.mark.parametrize(
    ("dotenv", "line"),
    [
        ("KEY=SECRET\nHERMES_AGENT_TIMEOUT: 600", 2),
        ("set HERMES_AGENT_TIMEOUT=600", 1),
        ("$env:HERMES_AGENT_TIMEOUT=600", 1),
        ('HERMES_AGENT_TIMEOUT="600\nKEY=SECRET', 1),
        ('HERMES_AGENT_TIMEOUT="600\nKEY=SECRET"', 1),
        ('KEY="SECRET\nHERMES_AGENT_TIMEOUT=600\nOTHER="SECRET"', 2),
        ("HERMES_AGENT_TIMEOUT=600KEY=SECRET", 1),
        ("KEY=SECRET\nHERMES_AGENT_TIMEOUT=${KEY}", 2),
    ],
)
def test_a_broken_line_of_ours_is_refused_without_showing_other_values(refusal, dotenv, line):
    assert refusal("", dotenv).startswith(f".env, line {line}: HERMES_AGENT_TIMEOUT ")


def test_dotenv_is_the_one_beside_the_config_file_and_stays_out_of_the_environment():
    Path("etc").mkdir()
    Path("etc/config.yaml").touch()
    Path("etc/.env").write_text("HERMES_AGENT_TIMEOUT=1")
    Path(".env").write_text("HERMES_AGENT_TIMEOUT=2")
    assert Settings.load(Path("etc/config.yaml")).idle_timeout == 1
    assert "HERMES_AGENT_TIMEOUT" not in os.environ


def test_a_line_with_only_a_comment_after_the_name_is_unset(load):
    assert load("agent: {idle_timeout: 7}", "HERMES_AGENT_TIMEOUT= # seconds").idle_timeout == 7
