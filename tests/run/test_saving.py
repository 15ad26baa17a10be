"""What lets a slow turn go on, and what the model is told."""

import asyncio
import contextlib
import threading

import pytest

from stallwatch import ConfigError, Limits, Stalled, current
from tests.support import answer, hang, hang_in_tool, started, turns


async def in_call(name):
    with current().api_call(name):
        await hang()


@pytest.mark.parametrize(
    ("name", "seconds"), [("o3-pro-2025", 1200), ("o3-mini", 300), ("o3[x]", 90), ("gpt", 60)]
)
@pytest.mark.parametrize("limits", [{}, {"first_token_timeout": 60}])
async def test_a_quiet_model_may_be_silent_for_longer(make, clock, name, seconds, limits):
    models = {"o3-*": "5m", "o3-pro*": "20m", "*[x]": 90}
    run = make(idle_timeout=60, quiet_models=models, **limits).start(in_call, name)
    await clock.advance("1h")
    outcome = await run.wait()
    assert outcome.elapsed == seconds
    assert ("raise the model's time in quiet_models" in outcome.message) == (name != "gpt")


async def test_quiet_tools_takes_a_pattern(make, clock):
    run = make(idle_timeout=60, quiet_tools="mcp_*=5m").start(hang_in_tool, "mcp_crawl")
    await clock.advance("1h")
    assert (await run.wait()).elapsed == 300


async def test_a_tools_own_timeout_of_the_same_length_comes_first(make):
    async def agent():
        with current().tool("search"), contextlib.suppress(TimeoutError):
            await asyncio.wait_for(hang(), 2)
        return "answered without it"

    assert (await make(idle_timeout=2, real_time=True).run(agent)).ok


def test_the_derived_limits():
    assert Limits(idle_timeout=60, tool_idle_timeout=200).progress_timeout == 400
    assert [Limits(idle_timeout=idle).hedge_after for idle in (60, "1h", 0)] == [30, 300, None]


@pytest.mark.parametrize(
    "limit", ["idle_timeout", "progress_timeout", "total_timeout", "tool_idle_timeout"]
)
async def test_no_limit_ends_a_run_that_is_extended(make, clock, limit):
    run = make(**{limit: 60}).start(hang_in_tool)
    await clock.advance(50)
    assert await asyncio.to_thread(run.extend, "5m")
    assert run.extend(1)
    await clock.advance("1h")
    outcome = await run.wait()
    assert (outcome.state, outcome.elapsed) == ("timed_out", 350)
    assert not run.extend("5m")


async def test_a_queued_run_can_be_extended(make, clock):
    supervisor = make(queue_timeout=60)
    _, first = await started(supervisor, session="a")
    run = supervisor.start(answer, session="a")
    run.extend(100)
    await clock.advance(99)
    first.finish()
    assert (await run.wait()).ok


async def test_an_extension_that_is_no_duration_is_refused(supervisor):
    run, _ = await started(supervisor)
    with pytest.raises(ConfigError, match="duration is 'soon'"):
        run.extend("soon")


@pytest.mark.parametrize("observe_only", [False, True])
async def test_the_model_gets_each_note_once(make, clock, observe_only):
    limits = {"total_timeout": 100, "repeat_limit": 6, "observe_only": observe_only}
    _, puppet = await started(make(**limits))
    tracker, notes = puppet.tracker, []
    for _ in range(5):
        tracker.tool_result("search", "cats", "nothing")
        notes.append(tracker.model_notes())
    for seconds in (79, 1, 1):
        await clock.advance(seconds)
        notes.append(tracker.model_notes())
    assert [len(each) for each in notes] == ([0] * 8 if observe_only else [0, 0, 0, 1, 0, 0, 1, 0])
    assert observe_only or ("3 times" in notes[3][0] and "20 s" in notes[6][0])
    assert current().model_notes() == ()


async def test_the_next_turn_can_be_told_which_tools_were_under_way(supervisor):
    async def agent():
        with current().tool("done already"):
            pass
        await asyncio.gather(hang_in_tool("pay"), hang_in_tool("mail"))

    run = supervisor.start(agent)
    await turns()
    run.cancel()
    note = (await run.wait()).model_note
    assert 'may have taken effect: "pay", "mail".' in note
    assert "was stopped" in note
    assert "still be going on" not in note
    assert (await supervisor.run(answer)).model_note == ""


async def test_the_next_turn_is_told_of_work_that_goes_on(supervisor, clock):
    released = threading.Event()
    run = supervisor.start(released.wait)
    await clock.advance("1h")
    note = (await run.wait()).model_note
    released.set()
    assert "may still be going on" in note


async def test_a_cut_tools_error_is_in_the_catalogues_words(make, clock):
    async def agent():
        with pytest.raises(Stalled) as cut:
            await hang_in_tool("pay")
        return str(cut.value)

    supervisor = make(tool_idle_timeout=10)
    words = {"note_tool_cut": "{name}: nach {limit} gestoppt"}
    runs = [supervisor.start(agent), supervisor.start(agent, messages=words)]
    await clock.advance(10)
    english, german = [(await run.wait()).value for run in runs]
    assert "may have taken effect" in english
    assert german == "pay: nach 10 s gestoppt"
