import asyncio

from stallwatch import Limits, current
from tests.support import Puppet, answer, ending, hang, started, turns


async def test_a_session_runs_one_at_a_time_in_order_beside_other_sessions(supervisor):
    agents = [Puppet() for _ in range(3)]
    runs = [supervisor.start(agent, session="a") for agent in agents]
    assert (await supervisor.run(answer, session="b")).ok
    for index, agent in enumerate(agents):
        assert [run.state for run in runs[index:]] == ["running"] + ["queued"] * (2 - index)
        agent.finish()
        await runs[index].wait()


async def test_reject_refuses_only_while_the_session_is_busy(supervisor):
    run, agent = await started(supervisor, session="a")
    refused = await supervisor.run(answer, session="a", if_busy="reject")
    assert (*ending(refused), refused.elapsed, refused.liveness) == (
        "rejected",
        "busy",
        0,
        "exited",
    )
    agent.finish()
    await run.wait()
    assert (await supervisor.run(answer, session="a", if_busy="reject")).ok


async def test_replace_supersedes_all_and_starts_when_the_stop_has_ended(supervisor, clock):
    running, agent = await started(supervisor, session="a", stubborn=True)
    queued = supervisor.start(never := Puppet(), session="a")
    newest = supervisor.start(answer, session="a", if_busy="replace")
    await clock.advance(4)
    assert newest.state == "queued"
    await clock.advance(1)
    assert (await newest.wait()).ok
    assert {ending(await run.wait()) for run in (running, queued)} == {("cancelled", "superseded")}
    assert never.tracker is None
    agent.finish()


async def test_cancel_ends_a_sessions_runs_and_returns_when_they_have_stopped(supervisor, clock):
    running, agent = await started(supervisor, session="a", stubborn=True)
    queued = supervisor.start(never := Puppet(), session="a")
    other = supervisor.start(hang, session="b")
    first, second = (asyncio.ensure_future(supervisor.cancel("a")) for _ in range(2))
    await clock.advance(4)
    assert (first.done(), second.done()) == (False, False)
    agent.finish()
    assert (await first, await second, await supervisor.cancel("a")) == (True, False, False)
    assert (running.state, queued.state, other.state) == ("cancelled", "cancelled", "running")
    assert (agent.cancels, never.tracker, supervisor.runs("a")) == (1, None, [])


async def test_cancel_from_inside_the_run_returns_at_once(supervisor):
    async def stop_myself():
        return await supervisor.cancel("a")

    outcome = await supervisor.run(stop_myself, session="a")
    assert (outcome.state, outcome.partial) == ("cancelled", True)


async def test_a_run_cannot_wait_for_its_own_session(supervisor):
    async def again(**options):
        return await supervisor.run(answer, session="a", **options)

    async def lock():
        async with supervisor.lock("a"):
            pass

    async def through_a_child():
        return (await supervisor.run(again, parent=current())).value

    for agent in (again, lock, lambda: supervisor.run_blocking(answer, session="a")):
        assert "never end" in str((await supervisor.run(agent, session="a")).error)
    assert "never end" in str((await supervisor.run(through_a_child, session="a")).error.__cause__)
    refused = (await supervisor.run(lambda: again(if_busy="reject"), session="a")).value
    assert refused.reason == "busy"


async def test_a_run_can_queue_its_own_follow_up(supervisor):
    async def follow_up():
        return supervisor.start(answer, session="a")

    run = (await supervisor.run(follow_up, session="a")).value
    assert (await run.wait()).ok


async def test_slots_go_first_in_first_out_and_not_to_runs_waiting_for_a_session(make):
    supervisor = make(max_concurrent=2)
    agents = [Puppet() for _ in range(5)]
    runs = [supervisor.start(a, session=s) for a, s in zip(agents, "aabcd", strict=True)]

    def running():
        return [index for index, run in enumerate(runs) if run.state == "running"]

    assert running() == [0, 2]
    for finished, then in ((0, [2, 3]), (2, [3, 4]), (3, [1, 4])):
        agents[finished].finish()
        await turns()
        assert running() == then


async def test_a_full_queue_rejects_only_what_would_have_to_wait(make):
    supervisor = make(max_queued=2)
    runs = [supervisor.start(hang, session="a") for _ in range(4)]
    assert [run.state for run in runs] == ["running", "queued", "queued", "rejected"]
    assert (await runs[3].wait()).reason == "overloaded"
    assert (await supervisor.run(answer, session="b")).ok
    assert (await supervisor.run(answer, session="a", if_busy="replace")).ok


async def test_a_replacement_that_is_rejected_supersedes_nothing(make):
    supervisor = make(max_queued=1)
    runs = [supervisor.start(hang, session=session) for session in "aab"]
    assert (await supervisor.run(answer, session="b", if_busy="replace")).reason == "overloaded"
    assert runs[2].state == "running"


async def test_too_many_abandoned_runs_reject_new_ones_until_one_exits(make):
    supervisor = make(max_abandoned=2, interrupt_grace=0)
    for _ in range(2):
        run, agent = await started(supervisor, stubborn=True)
        run.cancel()
        assert (await run.wait()).liveness == "live"
    assert ending(await supervisor.run(answer)) == ("rejected", "overloaded")
    agent.finish()
    await turns()
    assert (await supervisor.run(answer)).ok


async def test_thousands_of_entries_can_expire_as_one_place_frees(make, clock, logs):
    supervisor = make(interrupt_grace=10)
    holder, agent = await started(supervisor, session="a", stubborn=True)
    holder.cancel()
    limits = Limits(queue_timeout=10)
    runs = [supervisor.start(answer, session="a", limits=limits) for _ in range(2000)]
    await clock.advance(10)
    assert {run.state for run in runs} == {"timed_out"}
    agent.finish()


async def test_retrying_a_rejection_does_not_starve_the_loop(supervisor):
    supervisor.start(answer, session="a")
    tries = [await supervisor.run(answer, session="a", if_busy="reject") for _ in range(10)]
    assert tries[-1].ok


async def test_cancelling_a_session_starts_none_of_its_queue(make, events):
    supervisor = make(max_concurrent=1)
    _, parent = await started(supervisor)
    supervisor.start(hang, session="a")
    child = supervisor.start(hang, session="a", parent=parent.tracker)
    await supervisor.cancel("a")
    await turns()
    assert [event.kind for event in events if event.run_id == child.id] == ["queued", "finished"]
