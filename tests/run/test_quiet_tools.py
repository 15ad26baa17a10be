"""`quiet_tools` for spans, and the hint for an agent that nobody hears."""

import json
import pickle
from math import inf

import pytest

from stallwatch import Command, ConfigError, Limits, Settings, current
from tests.support import hang, hang_in_tool, logged

BOTH = {"build": 2700, "task": inf}


@pytest.fixture
def outcome_of(clock):
    async def outcome_of(supervisor, agent, **options):
        run = supervisor.start(agent, **options)
        await clock.advance("6h")
        return await run.wait()

    return outcome_of


@pytest.mark.parametrize(
    ("given", "read"),
    [
        ({"build": "45m", "task": "unlimited"}, BOTH),
        (" build = 45 min, task=never,", BOTH),
        ("a=b=5", {"a=b": 5}),
        ({"build": 0}, None),
        ({}, None),
        ("off", None),
    ],
)
def test_it_is_given_as_a_mapping_or_as_text(given, read):
    assert Limits(quiet_tools=given).quiet_tools == read


def test_it_is_read_from_a_file_and_from_a_variable(tmp_path, monkeypatch):
    config = tmp_path / "config.yaml"
    config.write_text("agent:\n  quiet_tools:\n    build: 45m\n    task: unlimited\n")
    assert Settings.load(config).quiet_tools == BOTH
    monkeypatch.setenv("STALLWATCH_QUIET_TOOLS", "Build=1h")
    assert Settings.load(config).quiet_tools == {"Build": 3600}


@pytest.mark.parametrize("given", ["build", "unlimited", "=5", ["build"], {5: 5}, 5, True])
def test_what_names_no_tool_is_refused(given):
    with pytest.raises(ConfigError, match=r"quiet_tools .* such as task=2h"):
        Limits(quiet_tools=given)


def test_a_bad_duration_is_refused_with_its_line_and_its_tool(tmp_path):
    (config := tmp_path / "config.yaml").write_text("agent:\n  quiet_tools: {build: soon}\n")
    with pytest.raises(ConfigError, match=r"line 2: agent.quiet_tools .* 'build' needs a duration"):
        Settings.load(config)


def test_limits_stay_frozen_and_hashable():
    limits = Limits(quiet_tools=BOTH)
    assert limits in {Limits(quiet_tools="task=unlimited,build=45m")}
    assert pickle.loads(pickle.dumps(limits)) == limits
    with pytest.raises(TypeError):
        limits.quiet_tools["build"] = 1


def test_unlimited_survives_json():
    assert Limits(**json.loads(Limits(quiet_tools=BOTH).model_dump_json())).quiet_tools == BOTH


@pytest.mark.parametrize(
    ("tool", "quiet_for", "elapsed", "advice"),
    [
        ("build", None, 2700, "raise the tool's time in quiet_tools"),
        ("build", "40m", 2700, "raise the tool's time in quiet_tools"),
        ("build", "2h", 7200, "raise the tool's quiet_for, or idle_timeout"),
        ("quick", None, 600, "raise idle_timeout"),
        ("other", None, 600, "raise idle_timeout"),
    ],
)
async def test_the_longest_limit_counts_and_is_the_one_named(
    make, outcome_of, tool, quiet_for, elapsed, advice
):
    async def agent():
        await hang_in_tool(tool, quiet_for=quiet_for)

    outcome = await outcome_of(make(idle_timeout="10m", quiet_tools="build=45m,quick=5s"), agent)
    assert outcome.elapsed == elapsed
    assert advice in outcome.message


async def test_an_unlimited_tool_is_left_to_the_total_limit(supervisor, outcome_of):
    limits = Limits(quiet_tools="terminal=unlimited", total_timeout="5h")
    assert (await outcome_of(supervisor, hang_in_tool, limits=limits)).reason == "total"


async def test_the_idle_limit_returns_when_the_tool_ends(make, clock, outcome_of):
    async def agent():
        with current().tool("task"):
            await clock.sleep(3600)
        await hang()

    outcome = await outcome_of(make(idle_timeout="10m", quiet_tools=BOTH), agent)
    assert outcome.elapsed == 4200


async def test_a_run_that_reported_nothing_gets_a_hint_in_the_log(supervisor, outcome_of, logs):
    await outcome_of(supervisor, hang)
    assert "instrument() may be missing" in logged(logs, "timed_out")[0]["hint"]


async def test_a_run_that_reported_something_gets_no_hint(supervisor, outcome_of, logs):
    await outcome_of(supervisor, hang_in_tool)
    assert "hint" not in logged(logs, "timed_out")[0]


async def test_a_silent_command_gets_no_hint(make, logs):
    await make(real_time=True, idle_timeout=0.05).run(Command(["sleep", "60"]))
    assert "hint" not in logged(logs, "timed_out")[0]
