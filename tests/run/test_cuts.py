"""A block that stalls is cut alone, and the run goes on."""

import asyncio
import subprocess
import time
from functools import partial
from types import SimpleNamespace

import pytest

from stallwatch import Command, Stalled, current
from tests.support import ending, hang, hang_in_tool, kinds, logged, turns, until


async def caught(awaitable):
    try:
        return await awaitable
    except Stalled:
        await turns(3)  # A cancellation that had leaked would arrive here.
        return "cut", asyncio.current_task().cancelling()


async def after(clock, run, seconds):
    await turns()
    await clock.advance(seconds)
    return await run.wait()


async def test_of_two_tools_only_the_silent_one_is_cut(make, clock, events, logs):
    async def work():
        with current().tool("busy"):
            for _ in range(5):
                await clock.sleep(6)
                current().touch()
        return "done"

    async def agent():
        return await asyncio.gather(caught(hang_in_tool()), caught(work()))

    outcome = await after(clock, make(tool_idle_timeout=10).start(agent), 30)
    assert outcome.value == [("cut", 0), "done"]
    assert [e.activity.current_tool for e in events if e.kind == "stalled"] == ["terminal"]
    assert "hang_in_tool" in logged(logs, "stalled")[0]["stack"]


async def test_an_uncaught_cut_ends_the_run_with_a_diagnosis(make, clock):
    outcome = await after(clock, make(tool_idle_timeout=10).start(hang_in_tool), 10)
    assert ending(outcome) == ("timed_out", "stalled")
    assert 'stuck on the tool "terminal"' in outcome.message
    assert "raise tool_idle_timeout" in outcome.message
    assert "hang_in_tool" in outcome.stack


@pytest.mark.parametrize(("options", "at"), [({"quiet_for": 50}, 50), ({"idle_timeout": 3}, 3)])
async def test_a_span_can_change_its_limit(make, clock, options, at):
    run = make(tool_idle_timeout=10).start(partial(hang_in_tool, **options))
    assert (await after(clock, run, 60)).elapsed == at


@pytest.mark.parametrize(("has_content", "at"), [(False, 60), (True, 6)])
async def test_each_phase_of_a_call_has_its_limit(make, clock, has_content, at):
    async def agent():
        with current().api_call():
            await clock.sleep(1)
            (current().touch if has_content else current().keepalive)()
            await hang()

    supervisor = make(idle_timeout=40, first_token_timeout=60, call_idle_timeout=5)
    outcome = await after(clock, supervisor.start(agent), 100)
    assert (outcome.reason, outcome.elapsed) == ("stalled", at)


async def test_endless_retries_still_end_the_run(make, clock):
    async def agent():
        while True:
            await caught(hang_in_tool())

    run = make(idle_timeout=12, tool_idle_timeout=10).start(agent)
    outcome = await after(clock, run, 100)
    assert (outcome.reason, outcome.elapsed) == ("progress", 30)


async def test_a_wait_pauses_its_tool(make, clock):
    async def agent():
        with current().tool("ask"):
            with current().waiting("a person"):
                await clock.sleep(95)
            await hang()

    assert (await after(clock, make(tool_idle_timeout=10).start(agent), 200)).elapsed == 105


async def test_a_child_run_pauses_its_tool(make, clock):
    supervisor = make(tool_idle_timeout=10)

    async def agent():
        with current().tool("delegate"):
            return (await supervisor.run(clock.sleep, 95, parent=current())).ok

    assert (await after(clock, supervisor.start(agent), 100)).value is True


async def test_a_report_outside_any_span_counts_for_all(make, clock):
    async def agent():
        tool = asyncio.create_task(hang_in_tool())
        await clock.sleep(8)
        current().touch()
        await tool

    assert (await after(clock, make(tool_idle_timeout=10).start(agent), 30)).elapsed == 18


async def test_a_block_at_a_yield_is_not_cut_until_it_resumes(make, clock):
    async def deltas():
        with current().tool("stream"):
            yield
            await hang()

    async def agent():
        async for _ in deltas():
            await clock.sleep(35)

    outcome = await after(clock, make(tool_idle_timeout=10).start(agent), 60)
    assert (outcome.reason, outcome.elapsed) == ("stalled", 40)


@pytest.mark.parametrize("when", ["a turn before", "just before", "just after"])
@pytest.mark.parametrize("rival", ["end", "cancel"])
async def test_a_cut_that_races_leaks_no_cancellation(make, clock, inside, rival, when):
    done = asyncio.get_running_loop().create_future()

    def act():
        if rival == "cancel":
            run.cancel()
        elif not done.done():
            done.set_result("done")

    async def tool():
        with current().tool("slow"):
            if when == "just after":
                current().on_interrupt(act)
            result = await done
        await turns(3)
        return result

    if when == "just before":
        inside.at(clock, 10, act)
    run = make(tool_idle_timeout=10).start(caught, tool())
    await turns()
    if when == "a turn before":
        await clock.advance(9.999)
        act()
    outcome = await after(clock, run, 10)
    if rival == "cancel":
        assert (outcome.state, outcome.partial) == ("cancelled", None)
    else:
        assert outcome.value == ("done" if when == "a turn before" else ("cut", 0))


@pytest.mark.parametrize(("total", "cuts"), [(10, 1), (9.999, 0)])
async def test_a_verdict_is_not_swallowed_by_a_cut(make, clock, events, total, cuts):
    run = make(tool_idle_timeout=10, total_timeout=total).start(caught, hang_in_tool())
    outcome = await after(clock, run, 10)
    assert (outcome.reason, outcome.partial) == ("total", None)
    assert kinds(events).count("stalled") <= cuts


async def test_a_cut_in_a_thread_reaches_only_what_began_inside(make):
    calls = []

    def agent():
        tracker = current()
        tracker.on_interrupt(lambda: calls.append("outside"))
        with pytest.raises(Stalled), tracker.tool("sleep", idle_timeout=0.3):  # noqa: PT012
            tracker.on_interrupt(lambda: calls.append("inside"))
            tracker.sleep_blocking(60)
        tracker.checkpoint()
        return "went on"

    assert (await make(real_time=True).run(agent)).value == "went on"
    assert await until(lambda: calls) == ["inside"]


async def test_a_cut_stops_a_process_and_a_block_that_finishes_keeps_its_result(make):
    def agent():
        with current().tool("shell", idle_timeout=0.3), subprocess.Popen(["sleep", "60"]) as child:
            current().adopt(child)
            return child.wait()

    assert (await make(real_time=True, interrupt_grace=0).run(agent)).value < 0


async def test_a_block_that_blocks_the_loop_is_cut(make, logs):
    async def agent():
        began = time.monotonic()
        with pytest.raises(Stalled), current().tool("sync"):
            current().sleep_blocking(20)
        return time.monotonic() - began

    assert (await make(real_time=True, tool_idle_timeout=0.3).run(agent)).value < 20


async def test_a_followed_agents_progress_keeps_its_tool_from_a_cut(make):
    busy = SimpleNamespace(get_activity_summary=lambda: {"seconds_since_activity": 0}, interrupt=id)

    async def agent():
        with current().tool("delegate"):
            current().follow(busy)
            await asyncio.sleep(1.5)

    assert (await make(real_time=True, tool_idle_timeout=0.7).run(agent)).ok


async def test_a_cut_block_that_ends_in_another_thread_leaves_the_agent_free(make):
    def deltas():
        with current().tool("stream", idle_timeout=0.3):
            yield
            current().sleep_blocking(60)

    async def agent():
        next(stream := deltas())
        with pytest.raises(Stalled):
            await asyncio.to_thread(next, stream)
        current().checkpoint()

    assert (await make(real_time=True).run(agent)).ok


async def test_a_program_is_under_no_step_limit(make, clock):
    line = '{"type": "response", "id": "s", "success": true}\n'
    line += '{"type": "tool_execution_start", "toolCallId": "1", "toolName": "ls"}'
    command = Command(["sh", "-c", f"echo '{line}'; sleep 60"], protocol="pi", prompt="go")
    run = make(tool_idle_timeout=10, idle_timeout=50, interrupt_grace=0).start(command)
    await until(lambda: run.activity.current_tool)
    assert (await after(clock, run, 60)).reason == "idle"


async def test_a_tool_inside_a_call_stops_the_calls_clock(make, clock):
    async def agent():
        with current().api_call():
            current().touch()
            await caught(hang_in_tool())
            await hang()

    run = make(call_idle_timeout=5, tool_idle_timeout=30).start(agent)
    assert (await after(clock, run, 60)).elapsed == 35


async def test_a_streamed_item_is_progress_of_the_span_that_yields_it(make, clock):
    async def agent():
        with current().api_call():
            for _ in range(5):
                await clock.sleep(8)
                yield "word"
            await hang()

    supervisor = make(first_token_timeout=10, call_idle_timeout=15)
    async with supervisor.stream(agent) as stream:
        outcome = await after(clock, stream.run, 100)
    assert outcome.elapsed == 5 * 8 + 15


async def test_the_time_for_which_a_slow_reader_holds_a_span_back_is_not_its_silence(make, clock):
    async def agent():
        with current().tool("search"):
            for _ in range(64):  # As many as the buffer holds.
                yield "hit"
            await hang()

    async with make(tool_idle_timeout=10).stream(agent) as stream:
        await clock.advance(17)
        for _ in range(64):
            await anext(stream)
        outcome = await after(clock, stream.run, 100)
    assert outcome.elapsed == 17 + 10
