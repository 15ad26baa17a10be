"""`Command` and `CommandResult` as values."""

import dataclasses
from pathlib import Path

import pytest

from stallwatch import Command, CommandResult


@pytest.mark.parametrize(
    ("argv", "options", "error", "says"),
    [
        ("pi --mode rpc", {}, TypeError, "shlex.split"),
        (Path("pi"), {}, TypeError, "must be a list"),
        ([], {}, ValueError, "program"),
        ([""], {}, ValueError, "program"),
        (["sleep", 5], {}, TypeError, r"argv\[1\]"),
        (["echo", "a\0"], {}, ValueError, "null"),
        (["pi"], {"protocol": "rpc"}, ValueError, "plain, pi, acp, opencode"),
        (["pi"], {"prompt": b"hi"}, TypeError, "prompt"),
        (["pi"], {"resume": "one"}, ValueError, "no session to resume"),
        (["pi"], {"protocol": "pi", "resume": "--help"}, ValueError, "agent_session_id"),
        (["pi"], {"cwd": 3}, TypeError, "cwd"),
        (["pi"], {"env": ["A=1"]}, TypeError, "mapping"),
        (["pi"], {"env": {"A": 1}}, TypeError, r"env\['A'\]"),
        (["pi"], {"env": {"A=B": "1"}}, ValueError, "name in env"),
        (["pi"], {"on_output": []}, TypeError, "callable"),
    ],
)
def test_a_bad_argument_is_a_clear_error_at_construction(argv, options, error, says):
    with pytest.raises(error, match=says):
        Command(argv, **options)


def test_the_prompt_and_the_environment_stay_out_of_the_repr():
    shown = repr(Command(["pi"], prompt="private words", env={"KEY": "secret"}))
    assert "'pi'" in shown
    assert not any(word in shown for word in ("private", "KEY", "secret"))


def test_a_command_does_not_change_with_what_it_was_made_from():
    argv, env = ["pi", Path("file")], {"A": "1"}
    command = Command(argv, env=env)
    argv.clear()
    env.clear()
    assert (command.argv, command.env) == (("pi", "file"), {"A": "1"})


@pytest.mark.parametrize(("value", "field"), [(Command(["pi"]), "cwd"), (CommandResult(), "text")])
def test_commands_and_results_are_frozen(value, field):
    with pytest.raises(dataclasses.FrozenInstanceError):
        setattr(value, field, "other")


def test_replace_gives_a_command_for_the_next_prompt():
    first = Command(["pi"], protocol="pi", prompt="one", env={"A": "1"})
    second = dataclasses.replace(first, prompt="two", resume="id")
    assert second == Command(["pi"], protocol="pi", prompt="two", resume="id", env={"A": "1"})
