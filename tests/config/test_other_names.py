"""Keys that an operator would guess, and that a gateway may also use for itself."""

import pytest

from stallwatch._config import origins


@pytest.mark.parametrize(
    "line",
    [
        "inactivity_timeout: 120",
        "Inactivity-Timeout: 2m",
        "inactivity_timeout_seconds: 120",
        "inactivity_timeout_ms: 120000",
        "idle_timeout_minutes: 2",
        "idle_timeout_hours: 2 min",
        "idleTimeout: 2m",
        "idleTimeoutSeconds: 120",
        "inactivityTimeoutMs: 120000",
    ],
)
def test_a_key_that_can_only_mean_the_idle_limit_sets_it(load, logs, line):
    settings = load(f"agent:\n  {line}")
    assert settings.idle_timeout == 120
    assert origins(settings)["idle_timeout"].name == f"agent.{line.partition(':')[0]}"
    assert logs == []


@pytest.mark.parametrize("key", ["idle_timeout", "gateway_timeout"])
def test_a_documented_name_wins_over_a_guessed_one(load, key):
    assert load(f"agent:\n  {key}: 600\n  inactivity_timeout: 5").idle_timeout == 600


@pytest.mark.parametrize("value", ["{soft: SECRET}", "${SECRET}", "!env SECRET", "true", "1,800"])
def test_a_gateways_own_form_of_such_a_key_is_named_and_stops_nothing(load, logs, value):
    assert load(f"agent:\n  inactivity_timeout: {value}").idle_timeout == 1800
    [log] = logs
    assert log["event"] == "stallwatch.config.not_a_duration"
    assert (log["key"], log["line"]) == ("agent.inactivity_timeout", 2)
    assert "SECRET" not in repr(log)


def test_a_thousands_separator_between_braces_sets_no_limit_of_one_second(load):
    assert load("agent: {inactivity_timeout: 1,800}").model_fields_set == set()


@pytest.mark.parametrize(
    "key",
    [
        *("timeout", "timeout_seconds", "timeoutSeconds", "TIMEOUT-MS", "agent_timeout"),
        *("turn_timeout_s", "time_limit", "max_execution_time", "max_runtime", "stall_timeout_ms"),
    ],
)
def test_a_key_that_could_mean_either_limit_sets_nothing_and_is_told_both(load, logs, key):
    assert load(f"agent:\n  {key}: SECRET").model_fields_set == set()
    [log] = logs
    assert (log["event"], log["key"]) == ("stallwatch.config.unclear_key", f"agent.{key}")
    assert "agent.idle_timeout" in log["hint"]
    assert "agent.total_timeout" in log["hint"]
    assert "SECRET" not in repr(log)


@pytest.mark.parametrize(
    ("config", "dotenv", "arguments"),
    [
        ("agent: {timeout: 120, idle_timeout: 5m}", "", {}),
        ("agent: {timeout: 120, total_timeout: off}", "", {}),
        ("agent: {timeout: 120}", "HERMES_AGENT_TIMEOUT=300", {}),
        ("agent: {timeout: 120}", "", {"idle_timeout": 300}),
        ("agent: {timeout: }", "", {}),
        ("timeout: 120\nagent: {http: {timeout: 120}}", "TIMEOUT=120", {}),
    ],
)
def test_a_timeout_that_is_plainly_the_gateways_own_is_not_mentioned(
    load, logs, config, dotenv, arguments
):
    load(config, dotenv, **arguments)
    assert logs == []


@pytest.mark.parametrize(
    ("key", "meant"),
    [("hedge", "hedge_after"), ("hedging", "hedge_after"), ("observe", "observe_only")],
)
def test_a_guess_at_a_switch_is_told_the_settings_name(load, logs, key, meant):
    assert load(f"agent:\n  {key}: off").model_fields_set == set()
    assert [log["did_you_mean"] for log in logs] == [f"agent.{meant}"]


@pytest.mark.parametrize("name", ["TIMEOUT", "TIMEOUT_SECONDS", "INACTIVITY_TIMEOUT"])
def test_such_a_variable_with_our_prefix_is_told_what_to_write(load, logs, name):
    assert load("", f"STALLWATCH_{name}=120").model_fields_set == set()
    [log] = logs
    assert "STALLWATCH_IDLE_TIMEOUT" in log.get("hint", log.get("did_you_mean"))
