import asyncio
import json
import os
import re
from pathlib import Path

import pytest

from stallwatch import Settings, Supervisor, current
from stallwatch._store import open_store
from stallwatch.testing import ManualClock
from tests.store.support import row


def record(silences, state="completed", without_progress=0):
    """Runs of one session. A silence of None is a record of the last release."""

    def details(silence):
        longest = max(silence, without_progress)
        return {"longest_silence": silence, "longest_without_progress": longest}

    async def write():
        records = open_store(os.environ["STALLWATCH_STORE"], Settings().store_prefix).records
        kept = [{} if each is None else details(each) for each in silences]
        await records.write([row(os.urandom(8).hex(), state=state, details=each) for each in kept])
        await records.close()

    asyncio.run(write())


def followed(result):
    """The settings of an operator who pastes the end of the output into a new file."""
    Path("new.yaml").write_text(result.out.rpartition("\n\n")[2])
    return Settings.load("new.yaml")


def test_it_shows_the_silences_and_the_limits_and_ends_in_the_line_to_set(cli):
    Path("config.yaml").write_text("agent:\n  idle_timeout: 1m\n")
    record([7] * 16 + [20] * 3 + [100, None])
    record([9000], "timeout")
    assert cli("suggest") == (
        0,
        """\
The longest silence in each of 20 completed runs:

  5 s to 10 s     16  ########################################
  10 s to 30 s     3  ########
  30 s to 1 min    0
  1 min to 2 min   1  ###

Left out: 1 completed run from a stallwatch that recorded no silences.

                  SILENCE     NO PROGRESS  WOULD HAVE STOPPED
99th percentile   1 min 40 s  1 min 40 s
Present limits    1 min       2 min        1 of 20
Suggested limits  5 min       10 min       0 of 20

Set this in config.yaml:

agent:
  idle_timeout: 300
""",
        "",
    )


@pytest.mark.parametrize("kind", ["sqlite", "redis"])
def test_the_json_has_the_number_of_runs_and_a_limit_once_there_are_enough(cli, request, kind):
    if kind == "redis":
        request.getfixturevalue("redis_server")
    record([10] * 19 + [None])
    assert json.loads(cli("suggest", "--json").out) == {"runs": 19, "idle_timeout": None}
    record([20])
    assert json.loads(cli("suggest", "--json").out) == {"runs": 20, "idle_timeout": 60}


@pytest.mark.parametrize("count", [0, 19])
def test_with_too_few_runs_it_says_so_and_suggests_nothing(cli, count):
    record([10] * count)
    result = cli("suggest")
    assert result.status == 0
    assert result.out.endswith(f"a limit: {count} completed runs, and it takes 20.\n")


@pytest.mark.parametrize(("silence", "limit"), [(0, 1), (0.01, 1), (1234.5, 3704), (1e5, 3e5)])
def test_the_line_loads_as_the_limit_that_was_suggested(cli, silence, limit):
    record([silence] * 20)
    assert followed(cli("suggest")).idle_timeout == limit


def test_settings_keep_the_names_that_the_file_gives_them(cli):
    Path("a.yaml").write_text("agent:\n  gateway_timeout: 1800\n  gateway_timeout_warning: 900\n")
    record([10] * 20)
    result = cli("suggest", "--config", "a.yaml")
    assert result.out.endswith(
        "in a.yaml:\n\nagent:\n  gateway_timeout_warning: 15\n  gateway_timeout: 30\n"
    )
    assert followed(result).idle_timeout == 30


def test_a_progress_limit_that_would_stop_these_runs_is_raised_too(cli):
    Path("config.yaml").write_text("agent:\n  progress_timeout: 90\n")
    record([10] * 20, without_progress=100)
    result = cli("suggest")
    assert "agent.progress_timeout in config.yaml would leave too little room" in result.out
    assert "20 of 20" in result.out
    assert followed(result).progress_timeout == 300


def test_a_default_that_has_to_change_is_not_said_to_be_in_the_file(cli):
    Path("config.yaml").write_text("agent:\n  first_token_timeout: 60\n")
    record([10] * 20)
    assert "The default progress_timeout for that limit would leave" in cli("suggest").out


def test_a_variable_that_would_override_the_line_is_named(cli, monkeypatch):
    monkeypatch.setenv("TASK_TIMEOUT_HOURS", "1")
    record([10] * 20)
    result = cli("suggest")
    assert "Remove TASK_TIMEOUT_HOURS from the environment" in result.out
    assert result.out.endswith("\n  idle_timeout: 30\n")


def test_with_the_store_off_it_says_why_there_is_nothing_to_read(cli, monkeypatch):
    monkeypatch.setenv("STALLWATCH_STORE", "off")
    assert "STALLWATCH_STORE turns the store off" in cli.refusal(1, "suggest")


def test_an_operator_who_only_observes_is_told_how_to_enforce(cli):
    Path("config.yaml").write_text("agent:\n  observe_only: true\n")
    record([10] * 20)
    assert "also turn off agent.observe_only in config.yaml." in cli("suggest").out


def test_it_reads_what_a_gateway_has_recorded(cli):
    async def agent(seconds):
        await clock.sleep(seconds)
        for _ in range(9):
            current().keepalive()
            await clock.sleep(seconds)

    async def observe():
        async with Supervisor(Settings(observe_only=True, idle_timeout=5), clock=clock) as gateway:
            runs = [gateway.start(agent, seconds) for seconds in range(1, 21)]
            await clock.advance(200)
            for run in runs:
                await run.wait()

    clock = ManualClock()
    asyncio.run(observe())
    result = cli("suggest")
    assert re.search(r"99th percentile +20 s +3 min 20 s\n", result.out)
    assert followed(result).idle_timeout == 300
