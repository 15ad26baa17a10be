"""With `observe_only`, each verdict is told and none is acted on."""

import asyncio
import random
import threading
import time
from collections import Counter
from contextlib import suppress

import pytest

from stallwatch import ConfigError, Limits, Settings, Stalled, Supervisor, current
from stallwatch._core.activity import Reading
from stallwatch._core.deadlines import next_deadline, withheld_after
from stallwatch._core.pauses import Pauses
from stallwatch.testing import ManualClock
from tests.support import answer, ending, hang, hang_in_tool, kinds, logged, started, turns, until

CHOICES = {
    "idle_timeout": [0, 50, 50],
    "progress_timeout": [0, 30, 80],
    "total_timeout": [0, 0, 60, 300],
    "startup_timeout": [0, 0, 25],
    "first_token_timeout": [0, 0, 20, 70],
    "call_idle_timeout": [0, 0, 15],
    "tool_idle_timeout": [0, 0, 35],
    "repeat_limit": [0, 2],
}
NO_LIMITS = Limits(**dict.fromkeys(CHOICES, 0))


def withheld(events):
    return [event for event in events if event.kind == "would_time_out"]


def reasons(events):
    return [event.reason for event in withheld(events)]


async def random_agent(supervisor, clock, dice, depth=0):
    tracker = current()
    for _ in range(dice.randint(1, 8 >> depth)):
        await clock.sleep(dice.expovariate(1 / 14))
        spans = [
            tracker.api_call(),
            tracker.tool("read"),
            tracker.tool("build", quiet_for=90),
            tracker.waiting("approval", 30),
        ]
        if (choice := dice.randrange(9 if depth < 2 else 5)) < 3:
            [tracker.touch, tracker.keepalive, tracker.keepalive][choice]()
        elif choice == 3:
            tracker.tool_result("read", {}, "the same")
        elif choice == 4:
            await supervisor.run(clock.sleep, dice.uniform(0, 80), parent=tracker, limits=NO_LIMITS)
        else:
            with suppress(Stalled), spans[choice - 5]:
                await random_agent(supervisor, clock, dice, depth + 1)
    return tracker.interrupted


async def first_verdict(seed, observe_only):
    """When it came, with its reason; its message, unless it is a cut; and the outcome."""
    clock, dice, verdicts = ManualClock(), random.Random(seed), []

    def on_event(event):
        if event.run_id == run.id and event.reason is not None:
            verdicts.append((clock.now(), event.reason, event.reason == "stalled" or event.message))

    limits = {field: dice.choice(values) for field, values in CHOICES.items()}
    settings = Settings(**limits, notify_interval=0, observe_only=observe_only)
    async with Supervisor(settings, on_event=on_event, clock=clock) as supervisor:
        run = supervisor.start(random_agent, supervisor, clock, dice)
        await clock.advance(100_000)
        return verdicts[:1], await run.wait()


async def test_the_first_verdict_of_any_agent_is_told_when_it_would_have_been_enforced(logs):
    seen = Counter()
    for seed in range(100):
        enforced, _ = await first_verdict(seed, observe_only=False)
        observed, outcome = await first_verdict(seed, observe_only=True)
        assert observed == enforced, seed
        was_interrupted = outcome.value
        assert not was_interrupted, seed
        seen.update(reason for _, reason, _ in observed)
    assert seen.keys() == {"idle", "progress", "total", "startup", "wait", "stalled", "repetition"}


async def test_a_withheld_verdict_has_the_message_and_the_stack(make, clock, events, logs):
    notices = []
    run = make(observe_only=True).start(hang_in_tool, session="a", notify=notices.append)
    await clock.advance("5h")
    [event], [line] = withheld(events), logged(logs, "would_time_out")
    assert run.state == "running"
    assert event.message.startswith("The agent timed out after 30 min with no activity.")
    assert "in hang_in_tool" in event.stack
    assert event.outcome is None
    assert line["diagnosis"].endswith(event.message.splitlines()[-1])
    assert (line["run_id"], line["reason"], line["limit"]) == (run.id, "idle", 1800)
    assert line["stack"] == event.stack
    assert set(kinds(notices)) == {"still_working"}


async def test_a_warning_reaches_only_on_event_and_promises_no_stop(make, clock, events):
    make(observe_only=True, notify_interval=0).start(hang)
    await clock.advance(900)
    assert events[-1].message == "The agent has shown no activity for 15 min."


async def test_the_next_verdict_needs_new_progress_and_is_then_on_time(make, clock, events):
    _, agent = await started(make(observe_only=True, idle_timeout=60, idle_warning=0))
    await clock.advance(1000)
    agent.tracker.keepalive()
    await clock.advance(1007)
    assert reasons(events) == ["idle"]
    agent.tracker.touch()
    await clock.advance(59)
    assert reasons(events) == ["idle"]
    await clock.advance(1)
    assert reasons(events) == ["idle", "idle"]


async def test_the_total_limit_and_one_wait_are_told_once(make, clock, events):
    _, agent = await started(make(observe_only=True, total_timeout=100))

    async def work():
        for _ in range(20):
            await clock.advance(500)
            agent.tracker.touch()

    await work()
    with agent.tracker.waiting("approval", 60):
        await work()
    await work()
    assert reasons(events) == ["total", "wait"]


def test_the_startup_limit_is_told_once_to_a_program_that_makes_progress_but_is_not_ready():
    limits, reading = Limits(idle_timeout=0, startup_timeout=60), Reading(0, 0, 0, ready=False)
    told = withheld_after(next_deadline(limits, reading, Pauses()), reading, 60)
    later = reading._replace(alive_at=70, progress_at=70, withheld=told)
    assert next_deadline(limits, later, Pauses()) is None


async def test_retries_that_stall_with_no_progress_between_are_told_once(make, clock, events):
    _, agent = await started(make(observe_only=True, first_token_timeout=10))
    for _ in range(3):
        with suppress(OSError), agent.tracker.api_call():
            await clock.advance(30)
            raise OSError
    assert reasons(events) == ["stalled"]


async def test_each_streak_of_repeats_is_told_once(make, clock, events):
    notices = []
    supervisor = make(observe_only=True, repeat_limit=4)
    run, agent = await started(supervisor, notify=notices.append)
    for result in [*"a" * 12, *"b" * 7]:
        with agent.tracker.tool("read"):
            agent.tracker.tool_result("read", {}, result)
        await clock.advance(1)
    assert reasons(events) == ["repetition", "repetition"]
    assert run.activity.repeats == 6
    assert notices == []


async def test_a_stalled_step_is_told_once_for_each_silence_and_goes_on(make, clock, events):
    async def slow_tool():
        with current().tool("slow"):
            await clock.sleep(100)
            current().touch()
            await clock.sleep(100)
        return "finished"

    async def busy_tool():
        with current().tool("busy"):
            for _ in range(200):
                await clock.sleep(1)
                current().touch()

    async def agent():
        return (await asyncio.gather(slow_tool(), busy_tool()))[0]

    run = make(observe_only=True, tool_idle_timeout=10).start(agent)
    await clock.advance(200)
    assert (await run.wait()).value == "finished"
    assert reasons(events) == ["stalled", "stalled"]
    assert [event.activity.current_tool for event in withheld(events)] == ["slow", "slow"]
    assert "stalled" not in kinds(events)


async def test_a_followed_agent_that_hangs_is_told_once_and_never_interrupted(make, events):
    class Agent:
        began, interrupts = time.monotonic(), 0

        def get_activity_summary(self):
            return {"seconds_since_activity": time.monotonic() - self.began}

        def interrupt(self, reason):
            self.interrupts += 1

    run, puppet = await started(make(real_time=True, observe_only=True, idle_timeout=0.1))
    puppet.tracker.follow(followed := Agent())
    await until(lambda: withheld(events))
    await asyncio.sleep(0.5)
    puppet.finish()
    assert (await run.wait()).ok
    assert reasons(events) == ["idle"]
    assert followed.interrupts == 0


async def test_the_stack_has_a_thread_that_the_agent_waits_for(make, clock, events):
    entered, release = threading.Event(), threading.Event()

    def in_a_thread():
        with current().tool("slow"):
            entered.set()
            release.wait()

    run = make(observe_only=True).start(lambda: asyncio.to_thread(in_a_thread))
    await until(entered.is_set)
    await clock.advance(1800)
    release.set()
    assert (await run.wait()).ok
    assert "in in_a_thread" in withheld(events)[0].stack


async def test_an_agent_that_blocks_the_loop_is_told_of_before_it_finishes(make, events, inside):
    async def block():
        deadline = time.monotonic() + 30
        while not inside.has_withheld(run) and time.monotonic() < deadline:
            time.sleep(0.01)

    run = make(real_time=True, observe_only=True, idle_timeout=0.3).start(block)
    assert (await run.wait()).ok
    await turns()
    assert kinds(events) == ["started", "would_time_out", "finished"]
    assert "in block" in events[1].stack


async def test_an_idle_lock_is_told_of_and_keeps_its_session(make, clock, events, logs):
    supervisor = make(observe_only=True)

    async def handler():
        async with supervisor.lock("a") as lease:
            await clock.sleep("5h")
            return await supervisor.run(answer, session=lease)

    task = asyncio.create_task(handler())
    await clock.advance("5h")
    assert (await task).ok
    [event] = withheld(events)
    assert (event.run_id, event.session, event.reason) == (None, "a", "evicted")
    assert "in handler" in logged(logs, "would_time_out")[0]["stack"]


async def test_cancel_and_the_queue_limit_work_as_ever(make, clock):
    supervisor = make(observe_only=True, queue_timeout=60)
    first, second = (supervisor.start(hang, session="a") for _ in range(2))
    await clock.advance("1h")
    assert ending(await second.wait()) == ("timed_out", "queue")
    await supervisor.cancel("a")
    assert ending(await first.wait()) == ("cancelled", "requested")


async def test_a_reader_that_takes_nothing_still_ends_a_stream(make, clock):
    async def agent():
        yield "never read"
        await hang()

    async with make(observe_only=True).stream(agent) as stream:
        await clock.advance(1800)
        assert ending(await stream.run.wait()) == ("timed_out", "wait")


async def test_one_run_can_be_observed_or_enforced_against_the_settings(make, clock):
    observed = make().start(hang, limits=Limits(observe_only=True))
    enforced = make(observe_only=True).start(hang, limits=Limits(observe_only="off"))
    await clock.advance(1800)
    assert (observed.state, enforced.state) == ("running", "timed_out")


@pytest.mark.parametrize("word", ["true", "Yes", "on", "1"])
def test_it_is_switched_on_by_a_variable(monkeypatch, word):
    monkeypatch.setenv("STALLWATCH_OBSERVE_ONLY", word)
    assert Settings().observe_only is True


def test_a_word_that_is_neither_on_nor_off_is_refused():
    with pytest.raises(ConfigError, match="observe_only is 'maybe': expected true"):
        Limits(observe_only="maybe")
