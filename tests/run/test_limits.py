import asyncio

import pytest

from stallwatch import ConfigError, Limits, current
from tests.support import ending, hang, hang_in_tool, kinds, started, turns


async def test_an_agent_that_stays_active_for_ten_times_the_limit_completes(supervisor, clock):
    async def work():
        for _ in range(11):
            await clock.sleep(1799)
            current().touch("step")
        return "report"

    run = supervisor.start(work)
    await clock.advance(11 * 1799)
    outcome = await run.wait()
    assert (outcome.value, outcome.message, outcome.elapsed) == ("report", "", 11 * 1799)


async def test_a_silent_agent_is_interrupted_at_the_limit_and_not_before(supervisor, clock):
    run, agent = await started(supervisor)
    await clock.advance(100)
    agent.tracker.touch()
    await clock.advance(1799.9)
    assert (run.state, agent.tracker.interrupted) == ("running", False)
    await clock.advance(0.2)
    outcome = await run.wait()
    assert ending(outcome) == ("timed_out", "idle")
    assert (outcome.elapsed, outcome.liveness, outcome.error) == (1900, "exited", None)
    assert (agent.cancels, agent.tracker.interrupted) == (1, True)


async def test_with_zero_nothing_ever_times_out(make, clock):
    supervisor = make(idle_timeout=0, notify_interval=0)
    silent, _ = await started(supervisor)
    asking, agent = await started(supervisor)
    with agent.tracker.waiting("approval"):
        await clock.advance("365 days")
    assert (silent.state, asking.state) == ("running", "running")


async def test_pings_alone_end_at_the_progress_limit(supervisor, clock):
    run, agent = await started(supervisor)
    for _ in range(36):
        assert run.state == "running"
        agent.tracker.keepalive("ping")
        await clock.advance(100)
    assert ending(await run.wait()) == ("timed_out", "progress")


async def test_failing_retries_are_signs_of_life_but_no_progress(supervisor, clock):
    async def retry_forever():
        while True:
            try:
                async with current().api_call():
                    await clock.sleep(700)
                    raise ConnectionError
            except ConnectionError:
                pass

    run = supervisor.start(retry_forever)
    await clock.advance(5000)
    outcome = await run.wait()
    assert (outcome.reason, outcome.elapsed) == ("progress", 3600)
    assert outcome.activity.api_call_count == 6


async def test_a_tool_that_fails_is_progress(supervisor, clock):
    run, agent = await started(supervisor)
    await clock.advance(1000)
    with pytest.raises(KeyError), agent.tracker.tool("lookup"):
        raise KeyError
    assert run.activity.seconds_since_progress == 0


async def test_the_total_limit_ends_a_busy_agent(make, clock):
    run, agent = await started(make(total_timeout="1h"))
    for _ in range(6):
        agent.tracker.touch()
        await clock.advance(600)
    assert ending(await run.wait()) == ("timed_out", "total")


@pytest.mark.parametrize(("quiet_for", "limit"), [("2h", 7200), (60, 1800), (0, 1800)])
async def test_a_quiet_tool_gets_the_longer_of_two_limits(supervisor, clock, quiet_for, limit):
    run = supervisor.start(lambda: hang_in_tool("build", quiet_for=quiet_for))
    await clock.advance("3h")
    assert (await run.wait()).elapsed == limit


@pytest.mark.parametrize("quiet_for", ["unlimited", float("inf")])
async def test_a_tool_may_be_quiet_without_limit(supervisor, clock, events, quiet_for):
    run, agent = await started(supervisor, limits=Limits(notify_interval=0))
    with agent.tracker.tool("build", quiet_for=quiet_for):
        await clock.advance("30 days")
    assert (run.state, kinds(events)) == ("running", ["started"])


async def test_the_usual_limit_is_back_as_soon_as_a_quiet_tool_ends(make, clock):
    run, agent = await started(make(notify_interval=0, idle_warning=0))
    with agent.tracker.tool("build", quiet_for="10h"):
        await clock.advance(2000)
    await clock.advance("10h")
    assert (await run.wait()).elapsed == 3800


async def test_an_approval_answered_after_three_limits_resumes(make, clock, events):
    run, agent = await started(make(total_timeout=2000))
    async with agent.tracker.waiting("approval"):
        await clock.advance(3 * 1800)
    assert kinds(events) == ["started", "waiting"]
    await clock.advance(1799)
    agent.finish()
    assert (await run.wait()).ok


@pytest.mark.parametrize(
    ("idle", "limit", "ends"), [(1800, None, 18000), (60, None, 7200), (1800, 30, 30), (0, 30, 30)]
)
async def test_an_approval_never_answered_ends_as_wait(make, clock, idle, limit, ends):
    async def ask():
        with current().waiting("approval", limit):
            await hang()

    run = make(idle_timeout=idle).start(ask)
    await clock.advance("10h")
    outcome = await run.wait()
    assert (*ending(outcome), outcome.elapsed) == ("timed_out", "wait", ends)


async def test_overlapping_waits_are_taken_from_the_total_once(make, clock):
    run, agent = await started(make(total_timeout=100))
    first, second = agent.tracker.waiting("one"), agent.tracker.waiting("two")
    for step in (first.__aenter__(), second.__aenter__(), first.__aexit__(None, None, None)):
        await step
        await clock.advance(200)
    await second.__aexit__(None, None, None)
    await clock.advance(500)
    assert (await run.wait()).elapsed == 700


async def test_a_bad_duration_for_a_span_names_the_argument():
    with pytest.raises(ConfigError, match="quiet_for is 'soon'"):
        current().tool("build", quiet_for="soon")


async def test_a_runs_limits_inherit_and_then_derive(make):
    supervisor = make(notify_interval=5, interrupt_grace=1)
    limits = supervisor.start(hang, limits=Limits(idle_timeout="10m")).limits
    assert (limits.idle_timeout, limits.progress_timeout, limits.idle_warning) == (600, 1200, 300)
    assert (limits.notify_interval, limits.stop_budget, limits.startup_timeout) == (5, 13, None)


async def test_a_poll_interval_does_not_delay_the_verdict(make, clock):
    run = make(idle_timeout=100, poll_interval=30).start(hang)
    await clock.advance(500)
    assert (await run.wait()).elapsed == 100


async def test_keepalives_do_not_end_startup(make, clock):
    run, agent = await started(make(startup_timeout=60))
    await clock.advance(59)
    agent.tracker.keepalive()
    assert run.state == "starting"
    await clock.advance(1)
    assert ending(await run.wait()) == ("timed_out", "startup")


@pytest.mark.parametrize(
    "sign", [lambda t: t.ready(), lambda t: t.touch(), lambda t: t.tool("x").__enter__()]
)
async def test_ready_progress_and_spans_end_startup(make, clock, sign):
    run, agent = await started(make(startup_timeout=60))
    sign(agent.tracker)
    assert run.state == "running"
    await clock.advance(100)
    assert run.state == "running"


async def test_time_in_the_queue_is_taken_from_no_other_limit(make, clock):
    supervisor = make(idle_timeout=100, total_timeout=100, startup_timeout=100)
    _, first = await started(supervisor, session="a", limits=Limits(total_timeout=0))
    second = supervisor.start(hang, session="a")
    for _ in range(10):
        first.tracker.touch()
        await clock.advance(50)
    first.finish()
    await clock.advance(99)
    assert second.state == "starting"
    await clock.advance(1)
    assert (await second.wait()).elapsed == 100


async def test_limits_hold_in_real_time(make):
    supervisor = make(real_time=True, idle_timeout=1)

    async def work():
        for _ in range(100):
            current().touch()
            await asyncio.sleep(0.02)

    healthy, stuck = await asyncio.gather(supervisor.run(work), supervisor.run(hang))
    await turns()
    assert (healthy.state, stuck.state) == ("completed", "timed_out")
    assert stuck.elapsed >= 1


async def test_a_quiet_tool_has_its_whole_silence_however_late_it_is_entered(supervisor, clock):
    run, agent = await started(supervisor)
    await clock.advance(1500)
    with agent.tracker.tool("build", quiet_for="2h"):
        await clock.advance("3h")
    outcome = await run.wait()
    assert (outcome.reason, outcome.elapsed) == ("idle", 1500 + 7200)
    assert "raise the tool's quiet_for, or idle_timeout" in outcome.message


async def test_a_wait_may_be_unlimited(supervisor, clock):
    run, agent = await started(supervisor)
    with agent.tracker.waiting("your approval", "unlimited"):
        await clock.advance("30 days")
        assert run.summary == 'running for 720 h (waiting for "your approval")'


async def test_a_poll_interval_is_the_longest_time_between_looks(make, clock, inside):
    looks = []
    inside.on_each_look(lambda _: looks.append(clock.now()))
    make(poll_interval=30).start(hang)
    await clock.advance(100)
    assert looks == [30, 60, 90]


async def test_a_pause_is_credited_to_startup_but_not_to_the_total(make, clock, inside):
    supervisor = make()
    names = [f"{name}_timeout" for name in ("idle", "progress", "startup", "total")]
    runs = [supervisor.start(hang, limits=Limits(**{name: 60})) for name in names]
    inside.add_pause(supervisor, 10, 30)
    await clock.advance(100)
    assert [(await run.wait()).elapsed for run in runs] == [80, 80, 80, 60]
