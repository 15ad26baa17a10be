import os
import re
import shlex
from importlib.metadata import version
from pathlib import Path

import pytest

from stallwatch import Limits, Settings
from stallwatch._cli.arguments import parse
from stallwatch._cli.commands import COMMANDS
from tests.support import ROOT


def settings_shown(result):
    rows = [re.split(r"  +", line) for line in result.out.splitlines()[1:]]
    return {name: (value, source) for name, source, value in rows}


def test_config_shows_each_value_and_its_source_and_no_secret(cli, monkeypatch):
    Path("config.yaml").write_text("token: SECRET\nagent:\n  key: SECRET\n  gateway_timeout: 90\n")
    Path(".env").write_text("API_KEY=SECRET\nSTALLWATCH_KILL_WAIT=12.5\n")
    monkeypatch.setenv("STALLWATCH_STORE", "redis://:SECRET@127.0.0.1:1/0")
    result = cli("config")
    shown = settings_shown(result)
    assert list(shown) == list(Settings.model_fields)
    assert shown["idle_timeout"] == ("1 min 30 s", "agent.gateway_timeout in config.yaml")
    assert shown["progress_timeout"] == ("3 min", "default: 2 x idle")
    assert shown["kill_wait"] == ("12.5 s", "STALLWATCH_KILL_WAIT in .env")
    assert shown["store"] == ("redis://***@127.0.0.1:1/0", "STALLWATCH_STORE in the environment")
    assert "SECRET" not in result.out + result.err


@pytest.mark.parametrize("words", ["--config a.yaml config", "config --config a.yaml"])
def test_a_named_config_file_is_read_and_its_slips_go_to_standard_error(cli, words):
    Path("a.yaml").write_text("agent:\n  max_turns: 9\n  gateway_timout: 5\n")
    result = cli(*words.split())
    assert settings_shown(result)["max_iterations"][0] == "9"
    assert re.fullmatch(r"stallwatch: a.yaml, line 3: .*did you mean \S*_timeout\?\n", result.err)


def test_config_says_what_a_derived_value_comes_from(cli):
    Path("config.yaml").write_text("agent:\n  idle_timeout: 2m\n  tool_idle_timeout: 5m\n")
    shown = settings_shown(cli("config"))
    assert shown["progress_timeout"] == ("10 min", "default: 2 x tool_idle_timeout")
    assert shown["hedge_after"] == ("1 min", "default: idle / 2, at most 5 min")


def test_config_does_not_pass_its_own_default_store_off_as_a_gateways(cli, monkeypatch):
    monkeypatch.delenv("STALLWATCH_STORE")
    assert settings_shown(cli("config"))["store"][1] == "default; a gateway has none"


def test_the_default_store_is_in_the_users_state_directory(cli, monkeypatch, tmp_path):
    monkeypatch.delenv("STALLWATCH_STORE")
    store = Path(settings_shown(cli("config"))["store"][0])
    assert store.is_relative_to(tmp_path)
    assert (store.parent.name, store.exists()) == ("stallwatch", False)
    cli("run", "--", "true")
    assert store.exists()


@pytest.mark.parametrize(
    ("words", "status", "said"),
    [
        ("", 2, "name a command"),
        ("frob", 2, "invalid choice"),
        ("status --jso", 2, "--jso"),
        ("status nobody", 1, "No session is named nobody"),
        ("cancel nobody", 1, "No session is named nobody"),
        ("continue nobody", 125, "No session is named nobody"),
        ("config --config nowhere.yaml", 1, "nowhere.yaml"),
        ("run", 125, "Name a program"),
        ("run --frob -- true", 125, "--frob"),
        ("run --idle-timeout 1:30 -- true", 125, "--idle-timeout: got '1:30', expected"),
        ("run --meta key -- true", 125, "KEY=VALUE"),
        ("run --session '' -- true", 125, "empty"),
        ("run --protocol frob -- true", 125, "opencode"),
    ],
)
def test_a_mistake_is_one_line_and_a_status(cli, words, status, said):
    assert said in cli.refusal(status, *shlex.split(words))


def test_a_bad_duration_in_a_variable_is_one_line(cli, monkeypatch):
    monkeypatch.setenv("TASK_TIMEOUT_HOURS", "soon")
    assert "TASK_TIMEOUT_HOURS is 'soon'" in cli.refusal(125, "run", "--", "true")


@pytest.mark.parametrize("store", ["../file/store.db", "../file", ".."])
def test_an_unusable_store_is_found_before_anything_runs(cli, monkeypatch, store):
    Path("../file").write_text("not a database, and not a directory" * 10)
    monkeypatch.setenv("STALLWATCH_STORE", store)
    assert "Cannot use the store" in cli.refusal(125, "run", "--", "touch", "ran")
    assert os.listdir() == []
    for words in ["status"], ["cancel", "s"], ["reap"]:
        assert "Cannot use the store" in cli.refusal(1, *words)


def test_a_redis_that_is_read_only_or_down_is_found_before_anything_runs(cli, redis_server):
    with redis_server.client() as client:
        client.config_set("min-replicas-to-write", 1)
    lines = [cli.refusal(125, "run", "--", "touch", "ran")]
    redis_server.stop()
    lines.append(cli.refusal(125, "run", "--", "touch", "ran"))
    assert all(line.startswith("stallwatch: Cannot use the store redis://***@") for line in lines)
    assert os.listdir() == []


def test_the_version_is_the_packages(cli):
    assert cli("--version") == (0, f"stallwatch {version('stallwatch')}\n", "")


def test_every_example_in_the_help_and_the_manual_parses(cli):
    texts = [cli(name, "--help").out for name in COMMANDS] + [cli("--help").out]
    for text in [*texts, (ROOT / "docs/cli.md").read_text()]:
        examples = re.findall(r"(?m)^(?:  |\$ )stallwatch (.*)", text.replace("\\\n", ""))
        assert examples
        assert all(parse(COMMANDS, shlex.split(each)).name in COMMANDS for each in examples)


def test_every_limit_that_applies_to_a_program_has_a_flag():
    step_limits = {"first_token_timeout", "call_idle_timeout", "tool_idle_timeout"}
    for field in (
        Limits.model_fields.keys() - step_limits - {"observe_only", "hedge_after", "quiet_models"}
    ):
        text, value = ("task=7", {"task": 7}) if field == "quiet_tools" else ("7", 7)
        value = ("7",) if field == "repeat_exempt" else value
        args = parse(COMMANDS, ["continue", "s", f"--{field.replace('_', '-')}", text])
        assert getattr(args, field) == value
    assert parse(COMMANDS, ["continue", "s", "--observe-only"]).observe_only is True
