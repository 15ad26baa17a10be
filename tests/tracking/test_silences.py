"""`longest_silence`, for each source of activity."""

import asyncio
import random
import sys
import time
from contextvars import Context

import pytest

from stallwatch import Command, Isolated, current
from tests.support import Puppet, answer, hang, hang_in_tool, started, turns, until


def reference(timeline):
    """From (seconds running, quiet_for, is excused) for each stretch between two signs."""
    counted = (length for length, quiet, excused in timeline if not excused and length > quiet)
    return max(counted, default=0)


@pytest.mark.parametrize("seed", range(40))
async def test_it_matches_a_plain_calculation_for_any_agent(make, clock, inside, seed):
    dice, supervisor = random.Random(seed), make(idle_timeout=0, notify_interval=0)
    run, agent = await started(supervisor)
    tracker, opened, timeline = agent.tracker, [], []

    async def open_one(kind):
        if kind == "child":
            _, child = await started(supervisor, parent=tracker)
            return child.finish
        span = {
            "call": tracker.api_call(),
            "tool": tracker.tool("read"),
            "wait": tracker.waiting("approval"),
        }.get(kind) or tracker.tool("build", quiet_for=kind)
        span.__enter__()
        return lambda: span.__exit__(dice.choice([None, OSError]), None, None)

    for step in range(40):
        length = dice.expovariate(1 / (1 + step))
        await clock.advance(length / 2)
        if dice.random() < 0.2:
            inside.add_pause(supervisor, clock.now(), clock.now() + 500)
            await clock.advance(500)
        await clock.advance(length / 2)
        kinds = [kind for kind, _ in opened]
        quiet = max((kind for kind in kinds if isinstance(kind, int)), default=0)
        timeline.append((length, quiet, "wait" in kinds or "child" in kinds))
        assert run.activity.longest_silence == pytest.approx(reference(timeline))
        if (choice := dice.random()) < 0.3:
            kind = dice.choice(["call", "tool", "wait", "child", 10, 60])
            opened.append((kind, await open_one(kind)))
        elif choice < 0.7 and opened:
            opened.pop(dice.randrange(len(opened)))[1]()
            await turns()
        else:
            dice.choice([tracker.touch, tracker.keepalive])()
    agent.finish()
    assert (await run.wait()).activity.longest_silence == pytest.approx(reference(timeline))


async def test_it_counts_from_the_start_up_to_the_end_and_not_in_the_queue(supervisor, clock):
    async def slow_to_begin():
        await clock.sleep(70)
        current().touch()
        await clock.sleep(5)

    async def slow_to_end():
        current().touch()
        await clock.sleep(30)

    agents = (slow_to_begin, slow_to_end, answer, hang)
    runs = [supervisor.start(agent, session="a") for agent in agents]
    await clock.advance(5000)
    assert [(await run.wait()).activity.longest_silence for run in runs] == [70, 30, 0, 1800]


async def test_the_record_has_it_and_the_longest_time_without_progress(
    make, clock, inside, tmp_path
):
    supervisor = make(store=tmp_path / "store")

    async def agent():
        for _ in range(6):
            await clock.sleep(20)
            current().keepalive()
        with current().waiting("approval"):
            await clock.sleep(900)
        with current().tool("build", quiet_for=600):
            await clock.sleep(590)

    run = supervisor.start(agent, session="a")
    await until(lambda: run.state == "running")
    await clock.advance(2000)
    assert (await run.wait()).ok
    assert (await supervisor.record("a")).longest_silence == 20
    assert (await inside.row(supervisor, "a")).details["longest_without_progress"] == 120


async def test_a_lack_of_progress_that_lasts_to_the_end_is_recorded(make, clock, inside, tmp_path):
    supervisor = make(store=tmp_path / "store")
    run = supervisor.start(agent := Puppet(), session="a")
    await until(lambda: agent.tracker)
    for _ in range(6):
        await clock.advance(20)
        agent.tracker.keepalive()
    await clock.advance(5)
    agent.finish()
    await run.wait()
    assert (await inside.row(supervisor, "a")).details["longest_without_progress"] == 125


async def test_only_the_silence_after_retry_after_counts(supervisor, clock):
    run, agent = await started(supervisor)
    (call := agent.tracker.begin("model")).answered(429, retry_after=90)
    call.end(OSError())
    await clock.advance(100)
    agent.tracker.touch()
    assert run.activity.longest_silence == 10


async def test_a_requested_tool_excuses_nothing_after_the_next_call_begins(make, clock):
    run, agent = await started(make(quiet_tools="build=600"))
    (call := agent.tracker.begin("model")).end()
    call.asked_for(["build"])
    await clock.advance(500)
    with agent.tracker.api_call():
        await clock.advance(40)
    assert run.activity.longest_silence == 40


async def test_a_run_that_ends_of_a_cut_has_the_silence_after_it_too(make, clock):
    async def agent():
        try:
            await hang_in_tool()
        finally:
            await clock.sleep(25)

    run = make(tool_idle_timeout=10).start(agent)
    await clock.advance(35)
    assert (await run.wait()).activity.longest_silence == 25


async def test_a_slow_reader_is_no_silence_of_the_agents_but_its_own_is(supervisor, clock):
    async def agent():
        yield "first"
        await clock.sleep(7)
        for number in range(200):
            yield str(number)

    async with supervisor.stream(agent) as stream:
        await clock.advance(1000)
        async for _ in stream:
            await clock.advance(0)
    assert stream.outcome.ok
    assert stream.outcome.activity.longest_silence == 7


async def test_a_followed_agents_silence_is_measured_to_its_own_time(supervisor, clock):
    class Agent:
        active_at = 0

        def get_activity_summary(self):
            return {"seconds_since_activity": clock.now() - self.active_at}

        def interrupt(self, reason): ...

    run, puppet = await started(supervisor)
    puppet.tracker.follow(agent := Agent())
    for silence in (13, 101, 22):
        await clock.advance(silence)
        agent.active_at = clock.now()
    puppet.finish()
    assert (await run.wait()).activity.longest_silence == 101


async def test_a_pause_is_left_out_even_if_the_agent_speaks_before_it_is_noticed(make):
    async def agent():
        current().touch()
        asyncio.get_running_loop().call_soon(time.sleep, 1.5, context=Context())
        await asyncio.sleep(0)
        current().touch()

    outcome = await make(real_time=True, idle_timeout=3).run(agent)
    assert outcome.activity.longest_silence < 0.75


async def test_an_agent_that_blocks_the_loop_itself_is_silent(make):
    async def agent():
        time.sleep(2)
        current().touch()

    outcome = await make(real_time=True, idle_timeout=1, observe_only=True).run(agent)
    assert outcome.activity.longest_silence > 1


async def test_a_span_that_was_entered_twice_excuses_nothing_once_it_is_left(supervisor, clock):
    run, agent = await started(supervisor)
    for span in (agent.tracker.waiting("approval"), agent.tracker.tool("build", quiet_for=600)):
        with span, span:
            await clock.advance(100)
    await clock.advance(50)
    agent.tracker.touch()
    assert run.activity.longest_silence == 50


@pytest.mark.parametrize("quiet_tools", ["build=1h", "another=1h"])
async def test_measuring_does_not_go_through_all_tools_for_each(make, clock, inside, quiet_tools):
    _, agent = await started(make(quiet_tools=quiet_tools))
    tools, readings = [agent.tracker.tool("build") for _ in range(100)], inside.count_readings()
    for tool in tools:
        inside.skip(clock, 1 / 64)
        tool.__enter__()
    for tool in tools:
        inside.skip(clock, 1 / 32)
        tool.__exit__(None, None, None)
    assert len(readings) < 10


@pytest.mark.parametrize("observe_only", [False, True])
async def test_tools_that_stall_together_are_read_together(make, clock, inside, logs, observe_only):
    async def agent():
        await asyncio.gather(*(hang_in_tool() for _ in range(100)), return_exceptions=True)

    make(tool_idle_timeout=10, observe_only=observe_only).start(agent)
    await clock.advance(9)
    readings = inside.count_readings()
    await clock.advance(1)
    assert 0 < len(readings) < 10


def pause_once():
    current().touch()
    time.sleep(1)


PAUSES_ONCE = "import time; print(flush=True); time.sleep(1); print('done')"


@pytest.mark.parametrize(
    "agent", [pause_once, Isolated(pause_once), Command([sys.executable, "-c", PAUSES_ONCE])]
)
async def test_threads_isolated_functions_and_commands_are_measured(make, agent):
    outcome = await make(real_time=True).run(agent)
    assert 0.5 < outcome.activity.longest_silence <= outcome.elapsed
