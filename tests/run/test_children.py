import asyncio
import contextvars

import pytest

from stallwatch import Limits, Supervisor, current
from tests.support import answer, ending, hang, run_script, started, turns


async def test_a_parent_is_not_idle_while_its_child_works(supervisor, clock):
    parent, above = await started(supervisor)
    await clock.advance(1000)
    child, below = await started(supervisor, parent=above.tracker)
    for _ in range(10):
        below.tracker.touch()
        await clock.advance(1000)
    below.finish()
    assert (await child.wait()).ok
    await clock.advance(1800)
    outcome = await parent.wait()
    assert (outcome.reason, outcome.elapsed) == ("idle", 12800)


async def test_a_stuck_child_times_out_by_its_own_limits_and_the_parent_goes_on(supervisor, clock):
    async def delegate():
        outcome = await supervisor.run(hang, parent=current(), limits=Limits(idle_timeout="2h"))
        return outcome.reason, outcome.elapsed

    run = supervisor.start(delegate)
    await clock.advance("2h")
    assert (await run.wait()).value == ("idle", 7200)


async def test_a_child_takes_no_slot(make):
    supervisor = make(max_concurrent=1)

    def delegate():
        return supervisor.run_blocking(answer, "from below", parent=current()).value

    assert (await supervisor.run(delegate)).value == "from below"


@pytest.mark.parametrize("how", ["completes", "fails", "is cancelled"])
async def test_children_end_with_their_parent_and_before_its_outcome(supervisor, how):
    parent, above = await started(supervisor)
    child, below = await started(supervisor, parent=above.tracker, session="a")
    queued = supervisor.start(answer, parent=above.tracker, session="a")
    grandchild, _ = await started(supervisor, parent=below.tracker)
    if how == "is cancelled":
        parent.cancel()
    else:
        above.finish(KeyError() if how == "fails" else "done")
    await parent.wait()
    assert supervisor.runs() == []
    late = supervisor.start(answer, parent=above.tracker)
    for run in (child, queued, grandchild, late):
        assert ending(await run.wait()) == ("cancelled", "parent")


async def test_an_awaited_child_gives_its_parent_as_the_reason(supervisor):
    async def delegate():
        await supervisor.run(hang, parent=current())

    parent = supervisor.start(delegate)
    await turns()
    _, child = supervisor.runs()
    parent.cancel()
    assert (await child.wait()).reason == "parent"


async def test_a_parent_waits_for_a_slow_child_no_longer_than_its_own_budget(supervisor, clock):
    parent, above = await started(supervisor)
    limits = Limits(interrupt_grace="1h")
    _, below = await started(supervisor, parent=above.tracker, limits=limits, stubborn=True)
    parent.cancel()
    await clock.advance(100)
    assert (await parent.wait()).elapsed == parent.limits.stop_budget
    below.finish()


async def test_nothing_is_a_child_implicitly(supervisor):
    async def spawn():
        return supervisor.start(hang)

    other = (await supervisor.run(spawn)).value
    await turns()
    assert other.state == "running"
    assert (await supervisor.run(answer, parent=current())).ok


async def test_run_blocking_carries_the_threads_context(supervisor):
    job = contextvars.ContextVar("job")

    def cron():
        job.set("nightly")
        return supervisor.run_blocking(job.get, session="a")

    async with supervisor:
        assert (await asyncio.to_thread(cron)).value == "nightly"


async def test_run_blocking_refuses_where_it_could_only_hang(supervisor):
    with pytest.raises(RuntimeError, match="async with"):
        await asyncio.to_thread(Supervisor().run_blocking, answer)
    async with supervisor:
        with pytest.raises(RuntimeError, match="own event loop"):
            supervisor.run_blocking(answer)


def test_run_blocking_does_not_outlive_the_loop():
    source = """
        supervisor, began = Supervisor(), threading.Event()
        def cron():
            for _ in range(2):
                try:
                    supervisor.run_blocking(lambda: (began.set(), time.sleep(99)))
                except RuntimeError as error:
                    print(error)
                ended.wait()
        async def main():
            await supervisor.__aenter__()
            thread.start()
            await asyncio.to_thread(began.wait)
        thread, ended = threading.Thread(target=cron), threading.Event()
        run(main())
        ended.set()
    """
    assert run_script(source).count("event loop has ended") == 2


async def test_a_parent_is_not_idle_while_its_child_is_queued(supervisor, clock):
    _, other = await started(supervisor, session="a", limits=Limits(idle_timeout=0))

    async def delegate():
        return (await supervisor.run(answer, session="a", parent=current())).value

    parent = supervisor.start(delegate)
    await clock.advance(3 * 1800)
    assert 'waiting for "a child run to start"' in parent.summary
    other.finish()
    assert (await parent.wait()).value == "done"


async def test_parents_whose_children_queue_behind_each_other_still_end(supervisor, clock):
    async def delegate(session):
        await supervisor.run(answer, session=session, parent=current())

    runs = [supervisor.start(delegate, other, session=own) for own, other in ("ab", "ba")]
    await clock.advance("5h")
    assert (await runs[0].wait()).reason == "wait"


@pytest.mark.parametrize("how", ["cancel", "total_timeout", "shutdown"])
@pytest.mark.parametrize("awaits", [True, False])
async def test_a_chain_of_2000_children_stops_at_once(supervisor, clock, logs, how, awaits):
    async def delegate(depth):
        if depth:
            child = supervisor.start(delegate, depth - 1, parent=current())
            await (child.wait() if awaits else hang())
        bottom.set()
        await hang()

    bottom = asyncio.Event()
    root = supervisor.start(delegate, 2000, session="a", limits=Limits(total_timeout=60))
    await bottom.wait()
    if how == "cancel":
        root.cancel()
    else:
        await (supervisor.shutdown() if how == "shutdown" else clock.advance(60))
    assert (await root.wait()).liveness == "exited"
    assert supervisor.runs() == []


@pytest.mark.parametrize("span", ["child", "waiting", "quiet tool"])
async def test_the_looks_at_a_run_do_not_grow_with_its_spans(supervisor, clock, inside, span):
    async def one(seconds):
        if span == "child":
            await supervisor.run(clock.sleep, seconds, parent=current())
        else:
            with current().waiting("you") if span == "waiting" else current().tool("build", "1h"):
                await clock.sleep(seconds)

    async def many():
        await asyncio.gather(*(one(seconds) for seconds in range(1, 101)))

    inside.on_each_look((looks := []).append)
    run = supervisor.start(many)
    await clock.advance(100)
    assert (await run.wait()).ok
    assert len(looks) <= 1


@pytest.fixture
async def blocked(supervisor):
    """Starts a child that stays in the queue."""
    await started(supervisor, session="busy", limits=Limits(idle_timeout=0))
    return lambda parent: supervisor.start(answer, session="busy", parent=parent)


@pytest.mark.parametrize(
    ("limit", "reason"), [("total_timeout", "total"), ("idle_timeout", "idle")]
)
async def test_a_queued_child_that_its_parent_does_not_await_suspends_no_limit(
    supervisor, clock, blocked, limit, reason
):
    parent, above = await started(supervisor, limits=Limits(**{limit: 60}))
    onlooker = asyncio.create_task(blocked(above.tracker).wait())
    await clock.advance(60)
    assert ending(await parent.wait()) == ("timed_out", reason)
    assert (await onlooker).reason == "parent"


async def test_a_queued_child_suspends_the_total_limit_just_while_it_is_awaited(
    supervisor, clock, blocked
):
    async def delegate():
        child = blocked(current())
        await clock.sleep(10)
        waiting = asyncio.create_task(child.wait())
        await clock.sleep(1000)
        waiting.cancel()
        await hang()

    parent = supervisor.start(delegate, limits=Limits(total_timeout=60))
    await clock.advance(2000)
    assert (await parent.wait()).elapsed == 1060


@pytest.mark.parametrize("between", [0, 600])
async def test_a_parent_that_polls_a_queued_child_reaches_the_limit_of_a_wait(
    supervisor, clock, blocked, between
):
    async def delegate():
        child = blocked(current())
        while True:
            waiting = asyncio.create_task(child.wait())
            await clock.sleep(7)
            waiting.cancel()
            await clock.sleep(between)

    parent = supervisor.start(delegate, limits=Limits(idle_timeout=720, notify_interval=0))
    await clock.advance(7200 + 607)
    assert parent.state == "timed_out"
    assert (await parent.wait()).reason == "wait"
