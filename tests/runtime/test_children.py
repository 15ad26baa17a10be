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
