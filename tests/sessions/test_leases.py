import asyncio

import pytest

from stallwatch import SessionBusy
from tests.support import answer, ending, hang, kinds, logged, started, turns


class Handler:
    """Holds a lock in a task of its own, until it is told to leave."""

    def __init__(self, supervisor, **options):
        self.lease = None
        self._leave = asyncio.Event()
        self.task = asyncio.create_task(self._hold(supervisor, options))

    async def _hold(self, supervisor, options):
        async with supervisor.lock("a", **options) as self.lease:
            await self._leave.wait()

    async def leave(self):
        self._leave.set()
        await self.task


async def handlers(supervisor, count):
    made = [Handler(supervisor) for _ in range(count)]
    await turns()
    return made


async def test_a_lock_holds_the_session_between_its_runs(supervisor):
    async with supervisor.lock("a") as lease:
        outsider = asyncio.create_task(supervisor.run(answer, session="a"))
        for _ in range(2):
            outcome = await supervisor.run(answer, session=lease)
            assert (outcome.ok, outcome.session, lease.held) == (True, "a", True)
        assert not outsider.done()
    assert ((await outsider).ok, lease.held) == (True, False)
    assert ending(await supervisor.run(answer, session=lease)) == ("rejected", "evicted")


async def test_runs_on_a_lease_are_serial_and_end_with_the_block(supervisor, clock):
    async with supervisor.lock("a") as lease:
        first, agent = await started(supervisor, session=lease, stubborn=True)
        second = supervisor.start(answer, session=lease)
        assert second.state == "queued"
    after = supervisor.start(answer, session="a")
    await clock.advance(4)
    assert (first.state, second.state, after.state) == ("cancelled", "cancelled", "queued")
    agent.finish()
    assert (await after.wait()).ok


async def test_a_task_cannot_wait_for_its_own_lock(supervisor):
    async with supervisor.lock("a"):
        with pytest.raises(RuntimeError, match="session=lease"):
            await supervisor.run(answer, session="a")
        with pytest.raises(RuntimeError, match="locked by this task"):
            await supervisor.lock("a").__aenter__()


async def test_a_stale_holder_is_evicted_and_cannot_free_its_successor(
    supervisor, clock, events, logs
):
    stale, successor = await handlers(supervisor, 2)
    await clock.advance(100)
    run, agent = await started(supervisor, session=stale.lease)
    agent.tracker.touch("wrote the reply")
    agent.finish()
    await clock.advance(1799)
    assert (stale.lease.held, successor.lease) == (True, None)
    await clock.advance(1)
    assert (stale.lease.held, successor.lease.held, stale.task.done()) == (False, True, False)
    assert successor.lease.token > stale.lease.token
    assert (events[-1].kind, events[-1].session) == ("evicted", "a")
    (entry,) = logged(logs, "evicted")
    assert (entry["age"], entry["seconds_since_activity"]) == (1900, 1800)
    assert entry["last_activity_desc"] == "wrote the reply"

    assert ending(await supervisor.run(answer, session=stale.lease)) == ("rejected", "evicted")
    await stale.leave()
    assert successor.lease.held
    assert (await supervisor.run(answer, session="a", if_busy="reject")).reason == "busy"
    assert run.state == "completed"
    await successor.leave()


async def test_a_holder_whose_run_works_for_a_hundred_limits_is_not_evicted(
    supervisor, clock, events
):
    async with supervisor.lock("a") as lease:
        run, agent = await started(supervisor, session=lease)
        for _ in range(101):
            agent.tracker.touch()
            await clock.advance(1799)
        agent.finish()
        assert ((await run.wait()).ok, lease.held) == (True, True)
    assert "evicted" not in kinds(events)


async def test_with_the_idle_limit_off_nobody_is_evicted(make, clock):
    async with make(idle_timeout=0).lock("a") as lease:
        await clock.advance("365 days")
        assert lease.held


@pytest.mark.parametrize(
    ("settings", "options", "says"),
    [
        ({}, {"if_busy": "reject"}, "busy"),
        ({"queue_timeout": 10}, {}, "after waiting 10 s"),
        ({"max_queued": 1}, {}, "overloaded"),
    ],
)
async def test_a_waiter_that_does_not_get_the_session_is_told(make, clock, settings, options, says):
    supervisor = make(**settings)
    for _ in range(2):
        supervisor.start(hang, session="a")
    waiter = Handler(supervisor, **options)
    await clock.advance(10)
    with pytest.raises(SessionBusy, match=says):
        await waiter.task


@pytest.mark.parametrize(
    ("revoke", "reason"),
    [
        (lambda s: s.cancel("a"), "requested"),
        (lambda s: s.shutdown(), "shutdown"),
        (lambda s: s.run(answer, session="a", if_busy="replace"), "superseded"),
    ],
)
async def test_leases_are_revoked_held_or_awaited_but_no_task_is(supervisor, revoke, reason):
    holder, waiter = await handlers(supervisor, 2)
    run, _ = await started(supervisor, session=holder.lease)
    await revoke(supervisor)
    assert (holder.lease.held, holder.task.done(), supervisor.runs()) == (False, False, [])
    assert (await run.wait()).reason == reason
    with pytest.raises(SessionBusy) as refused:
        await waiter.task
    assert refused.value.reason == reason
    await holder.leave()


@pytest.mark.parametrize("granted", [False, True])
async def test_a_waiter_that_is_cancelled_holds_nothing(supervisor, granted):
    async with supervisor.lock("a"):
        (waiter,) = await handlers(supervisor, 1)
        if not granted:
            waiter.task.cancel()
            await turns()
    waiter.task.cancel()
    await turns()
    assert (await supervisor.run(answer, session="a", if_busy="reject")).ok


async def test_a_lease_is_for_its_own_supervisor(make):
    async with make().lock("a") as lease:
        with pytest.raises(ValueError, match="another Supervisor"):
            await make().run(answer, session=lease)
