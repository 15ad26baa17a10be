import asyncio
import threading

import pytest

from stallwatch import current
from tests.support import ending, hang, logged, started, turns, until

TIMED_OUT = "Execution timed out (inactivity)"


class Agent:
    """An agent object of the kind that gateways have: it keeps its own account."""

    def __init__(self, clock, active_at=0.0):
        self.clock, self.active_at = clock, active_at
        self.interrupts, self.readers = [], set()
        self.began, self.done = threading.Event(), threading.Event()

    def get_activity_summary(self):
        self.readers.add(threading.current_thread())
        return {
            "seconds_since_activity": self.clock.now() - self.active_at,
            "last_activity_desc": "executing tool",
            "current_tool": "terminal",
            "api_call_count": 12,
            "max_iterations": 90,
        }

    def interrupt(self, reason):
        self.interrupts.append(reason)
        self.done.set()

    def chat(self, **options):
        current().follow(self, **options)
        self.began.set()
        self.done.wait(60)
        return "reply"


@pytest.fixture
async def supervisor(make):
    return make(idle_timeout=60)


@pytest.fixture
def agent(clock):
    agent = Agent(clock)
    yield agent
    agent.done.set()


async def chatting(supervisor, agent, **options):
    run = supervisor.start(lambda: agent.chat(**options))
    await until(agent.began.is_set)
    return run


async def test_a_followed_agent_that_stays_active_completes(supervisor, clock, agent):
    run = await chatting(supervisor, agent)
    for _ in range(11):
        await clock.advance(59)
        agent.active_at = clock.now()
    agent.done.set()
    assert ((await run.wait()).value, agent.interrupts) == ("reply", [])
    assert threading.main_thread() not in agent.readers


async def test_a_silent_one_is_interrupted_once_and_explained(supervisor, clock, agent):
    run = await chatting(supervisor, agent)
    await clock.advance(7)
    agent.active_at = 7
    await clock.advance(59.9)
    assert run.state == "running"
    await clock.advance(0.2)
    outcome = await run.wait()
    assert (outcome.reason, outcome.partial, agent.interrupts) == ("idle", "reply", [TIMED_OUT])
    for fact in ('"terminal"', "60 s ago", "12/90", "idle_timeout"):
        assert fact in outcome.message


async def test_with_zero_a_followed_agent_never_times_out(make, clock, agent):
    run = await chatting(make(idle_timeout=0), agent)
    await clock.advance(2000)
    assert (run.state, run.activity.seconds_since_activity > 1990) == ("running", True)


async def test_a_call_that_hangs_before_its_agent_exists_times_out(supervisor, clock, agent):
    built = threading.Event()

    def build_then_chat():
        built.wait(60)
        return agent.chat()

    run = supervisor.start(build_then_chat)
    await clock.advance(65)
    outcome = await run.wait()
    built.set()
    assert (outcome.reason, outcome.liveness, outcome.elapsed) == ("idle", "live", 65)
    await until(lambda: run.liveness == "exited")
    assert agent.interrupts == [TIMED_OUT]


async def test_idle_time_from_before_the_run_is_not_counted(supervisor, clock, agent):
    agent.active_at = -5000
    run = await chatting(supervisor, agent)
    await clock.advance(60)
    assert (await run.wait()).elapsed == 60


async def test_one_that_touches_itself_ends_at_the_progress_limit(supervisor, clock, agent):
    agent.get_activity_summary = lambda: {"seconds_since_activity": 0}
    run = await chatting(supervisor, agent, counts_as="keepalive")
    await clock.advance(120)
    assert ending(await run.wait()) == ("timed_out", "progress")


@pytest.mark.parametrize(
    "summary",
    [
        lambda: 1 / 0,
        lambda: None,
        dict,
        lambda: {"seconds_since_activity": None},
        lambda: {"seconds_since_activity": float("nan"), "api_call_count": "many"},
    ],
)
async def test_a_broken_summary_is_no_sign_of_life(supervisor, clock, agent, logs, summary):
    agent.get_activity_summary = summary
    run = await chatting(supervisor, agent)
    await clock.advance(60)
    assert ending(await run.wait()) == ("timed_out", "idle")
    assert len(logged(logs, "summary_failed")) <= 1


async def test_methods_that_block_freeze_nothing_and_are_called_once(supervisor, clock, agent):
    calls = []
    agent.get_activity_summary = lambda: (calls.append("summary"), agent.done.wait(60))
    agent.interrupt = lambda reason: (calls.append("interrupt"), agent.done.wait(60))
    run = await chatting(supervisor, agent)
    await clock.advance(65)
    assert (await run.wait()).liveness == "live"
    await until(lambda: calls == ["summary", "interrupt"])


@pytest.mark.parametrize(
    ("stop", "text"),
    [
        (lambda s: s.cancel("a"), "Stop requested"),
        (lambda s: s.shutdown(), "Gateway shutting down"),
    ],
)
async def test_a_task_hears_the_control_string_before_its_cancel(supervisor, agent, stop, text):
    heard = []

    async def chat():
        current().follow(agent)
        agent.began.set()
        try:
            await hang()
        finally:
            heard.extend(agent.interrupts)

    supervisor.start(chat, session="a")
    await until(agent.began.is_set)
    await stop(supervisor)
    assert agent.interrupts == [text]
    assert heard == [text]


async def test_an_interrupt_that_blocks_does_not_hold_back_the_cancel(supervisor, agent):
    agent.interrupt = lambda reason: agent.done.wait(60)
    run, puppet = await started(supervisor)
    puppet.tracker.follow(agent)
    run.cancel()
    await until(lambda: puppet.cancels)
    agent.done.set()
    assert (await run.wait()).liveness == "exited"


@pytest.mark.parametrize("result", ["done", KeyError()])
async def test_it_is_never_interrupted_after_the_agent_has_returned(supervisor, agent, result):
    run, puppet = await started(supervisor)
    puppet.tracker.follow(agent)
    puppet.finish(result)
    await asyncio.sleep(0)
    run.cancel()
    await supervisor.shutdown()
    assert agent.interrupts == []


async def test_following_twice_interrupts_once(supervisor, agent):
    run, puppet = await started(supervisor)
    puppet.tracker.follow(agent)
    puppet.tracker.follow(agent)
    run.cancel()
    await run.wait()
    assert agent.interrupts == ["Stop requested"]


def test_what_cannot_be_followed_is_refused(agent):
    with pytest.raises(TypeError, match="get_activity_summary"):
        current().follow(object())
    with pytest.raises(ValueError, match="counts_as"):
        current().follow(agent, counts_as="ping")
    agent.get_activity_summary = hang
    with pytest.raises(TypeError, match="cannot be async"):
        current().follow(agent)


async def test_an_agent_built_late_in_a_thread_of_a_cancelled_task_is_interrupted(
    supervisor, agent
):
    building, built = threading.Event(), threading.Event()

    def build_then_chat():
        building.set()
        built.wait(60)
        agent.chat()

    run = supervisor.start(asyncio.to_thread, build_then_chat)
    await until(building.is_set)
    run.cancel()
    await run.wait()
    built.set()
    assert await until(lambda: agent.interrupts) == ["Stop requested"]


async def test_with_no_grace_the_interrupt_still_comes_before_the_cancel(make, agent):
    supervisor = make(interrupt_grace=0)
    for _ in range(10):
        run, puppet = await started(supervisor)
        puppet.tracker.follow(agent)
        run.cancel()
        await run.wait()
    await until(lambda: len(agent.interrupts) == 10, patience=5)


async def test_an_agent_that_returns_as_it_is_cancelled_is_not_interrupted(supervisor, agent):
    run = await chatting(supervisor, agent)
    thread = threading.Thread(target=run.cancel)
    thread.start()
    thread.join()
    agent.done.set()
    while run.liveness == "live":  # The loop, which would send the interrupt, is given no turn.
        threading.Event().wait(0.001)
    assert ((await run.wait()).state, agent.interrupts) == ("cancelled", [])


async def test_a_wake_up_does_not_overtake_a_summary_being_read(supervisor, clock, agent, inside):
    run, puppet = await started(supervisor)
    await clock.advance(59.5)
    reading, answer = threading.Event(), threading.Event()

    def slow_summary():
        reading.set()
        answer.wait(60)
        return {"seconds_since_activity": 0}

    agent.get_activity_summary = slow_summary
    puppet.tracker.follow(agent)
    await until(reading.is_set)
    inside.skip(clock, 0.6)
    inside.ask_for_a_look(run)
    await turns()
    answer.set()
    await clock.advance(0)
    assert run.state == "running"


async def test_a_summary_with_no_idle_time_is_reported_once(supervisor, clock, agent, logs):
    agent.get_activity_summary = lambda: {"secs_since_activity": 0}
    await chatting(supervisor, agent)
    await clock.advance(30)
    (entry,) = logged(logs, "summary_failed")
    assert "no seconds_since_activity" in entry["exception"]


async def test_having_no_thread_to_read_a_summary_with_is_not_the_agents_silence(
    supervisor, clock, agent, logs, monkeypatch
):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    run, puppet = await started(supervisor)
    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", refuse)
        puppet.tracker.follow(agent)
        await clock.advance(600)
    assert run.state == "running"
    assert len(logged(logs, "summary_failed")) == 1
    agent.get_activity_summary = lambda: {"seconds_since_activity": clock.now()}
    await clock.advance(60)
    assert run.state == "timed_out"
