"""Each race is driven in both orders, at the very same moment on the manual clock."""

import asyncio
import threading

import pytest

from stallwatch import Limits, current
from tests.support import Puppet, answer, ending, hang, kinds, started, turns


@pytest.mark.parametrize(
    ("limit", "sign", "reason"),
    [("startup_timeout", "ready", "startup"), ("idle_timeout", "touch", "idle")],
)
@pytest.mark.parametrize("sign_first", [True, False])
async def test_a_sign_counts_only_before_the_last_look(
    make, clock, limit, sign, reason, sign_first, inside
):
    agent = Puppet()

    def give_sign():
        getattr(agent.tracker, sign)()

    if sign_first:
        inside.at(clock, 60, give_sign)
    run = make(idle_warning=0, **{limit: 60}).start(agent)
    if not sign_first:
        inside.at(clock, 60, give_sign)
    await clock.advance(60)
    if sign_first:
        assert run.state == "running"
    else:
        assert ending(await run.wait()) == ("timed_out", reason)


@pytest.mark.parametrize("frees_at", [59.999, 60])
@pytest.mark.parametrize("slot_first", [True, False])
async def test_an_entry_that_expired_in_the_queue_never_starts(make, clock, frees_at, slot_first):
    supervisor = make(max_concurrent=1, interrupt_grace=frees_at)
    holder, hog = await started(supervisor, stubborn=True)
    if slot_first:
        holder.cancel()  # Its slot is freed when it is abandoned.
    agent = Puppet()
    waiter = supervisor.start(agent, limits=Limits(queue_timeout=60))
    holder.cancel()
    await clock.advance(60)
    hog.finish()
    if frees_at < 60:
        assert waiter.state == "running"
    else:
        outcome = await waiter.wait()
        assert (*ending(outcome), outcome.elapsed, agent.tracker) == ("timed_out", "queue", 0, None)


async def test_completion_before_cancel_stands(supervisor):
    run, agent = await started(supervisor)
    agent.finish("reply")
    await asyncio.sleep(0)
    assert run.cancel() is False
    assert (await run.wait()).value == "reply"


async def test_cancel_before_completion_stands_and_keeps_the_result(supervisor):
    run, agent = await started(supervisor, stubborn=True)
    agent.finish("reply")
    assert run.cancel() is True
    outcome = await run.wait()
    assert (*ending(outcome), outcome.partial) == ("cancelled", "requested", "reply")


async def test_a_thread_that_has_returned_cannot_be_cancelled_by_a_slow_loop(supervisor):
    run = supervisor.start(lambda: "reply")
    while run.state == "running":  # The loop is given no turn.
        threading.Event().wait(0.001)
    assert run.cancel() is False
    assert (await run.wait()).value == "reply"


async def test_a_run_cancelled_before_its_first_step_never_calls_the_agent(supervisor):
    agent = Puppet()
    run = supervisor.start(agent)
    run.cancel()
    outcome = await run.wait()
    assert (outcome.state, outcome.liveness, agent.tracker) == ("cancelled", "exited", None)


async def test_a_queued_run_cancelled_in_a_thread_as_its_turn_comes_never_starts(supervisor):
    first, agent = await started(supervisor, session="a")
    second = supervisor.start(late := Puppet(), session="a")
    third = supervisor.start(answer, session="a")
    agent.finish()
    thread = threading.Thread(target=second.cancel)
    thread.start()
    thread.join()
    states = [(await run.wait()).state for run in (first, second, third)]
    assert (states, late.tracker) == (["completed", "cancelled", "completed"], None)


async def test_of_many_threads_that_cancel_only_one_ends_the_run(supervisor):
    runs = [supervisor.start(hang) for _ in range(200)]
    await turns()
    answers = await asyncio.gather(
        *(asyncio.to_thread(lambda: [run.cancel() for run in runs]) for _ in range(4))
    )
    assert [sum(each) for each in zip(*answers, strict=True)] == [1] * 200
    assert {(await run.wait()).state for run in runs} == {"cancelled"}


@pytest.mark.parametrize("state", ["completed", "failed", "timed_out", "cancelled", "rejected"])
async def test_late_events_change_nothing_after_a_final_state(supervisor, clock, events, state):
    if state == "rejected":
        await supervisor.shutdown()
    run, agent = await started(supervisor, session="a", stubborn=True)
    if state == "timed_out":
        await clock.advance(1805)
    elif state == "cancelled":
        run.cancel()
        await clock.advance(5)
    else:
        agent.finish(KeyError() if state == "failed" else "reply")
    outcome = await run.wait()
    await turns()
    before = kinds(events)

    tracker = agent.tracker or current()
    tracker.touch("late")
    tracker.keepalive()
    tracker.ready()
    assert (run.cancel(), await supervisor.cancel("a")) == (False, False)
    await clock.advance("2h")
    await supervisor.shutdown()
    assert kinds(events) == before
    agent.finish(ValueError())
    await turns()
    assert (run.state, await run.wait(), run.activity) == (state, outcome, outcome.activity)
    assert kinds(events).count("finished") == 1


async def test_a_run_that_turns_ready_during_its_startup_verdict_is_still_watched(
    make, clock, inside
):
    run, agent = await started(make(startup_timeout=60, idle_timeout=100))

    def touch(assessment):
        if [verdict.reason for verdict in assessment.verdicts] == ["startup"]:
            agent.tracker.touch()  # As a thread could: it takes no lock.

    inside.on_each_look(touch)
    await clock.advance(160)
    assert (run.state, (await run.wait()).reason) == ("timed_out", "idle")
