import asyncio

import pytest

from stallwatch import SessionBusy
from tests.support import Puppet, answer, ending, hang, kinds, logged, started, turns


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
async def test_leases_are_revoked_held_or_awaited_but_no_task_is(make, revoke, reason):
    supervisor = make(interrupt_grace=1)  # Its clock never moves, and still nothing hangs.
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


class Saver:
    """A handler that saves what its stopped run left, and takes until `may_save` over that."""

    def __init__(self, supervisor):
        self.agent, self.history, self.lease = Puppet(stubborn=True), [], None
        self.is_saving, self.may_save = False, asyncio.Event()
        self.task = asyncio.create_task(self._handle(supervisor))

    async def _handle(self, supervisor):
        async with supervisor.lock("a") as self.lease:
            outcome = await supervisor.run(self.agent, session=self.lease)
            self.is_saving = True
            await self.may_save.wait()
            if self.lease.held:
                self.history.append(outcome.partial)

    async def read(self):
        return list(self.history)


async def stopped_saver(supervisor, stop):
    """Gives a saver that has begun to save, and the task of the call that stopped its run."""
    saver = Saver(supervisor)
    await turns()
    stopping = asyncio.create_task(stop(saver))
    await turns()
    saver.agent.finish("half")
    await turns()
    assert saver.is_saving
    return saver, stopping


async def test_after_a_cancel_the_holder_saves_before_the_session_passes_on(supervisor):
    saver, _ = await stopped_saver(supervisor, lambda _: supervisor.cancel("a"))
    following = supervisor.start(saver.read, session="a")
    await turns()
    saver.may_save.set()
    assert (await following.wait()).value == ["half"]


async def test_a_holder_that_is_replaced_saves_before_the_session_passes_on(supervisor):
    saver, newer = await stopped_saver(
        supervisor, lambda saver: supervisor.run(saver.read, session="a", if_busy="replace")
    )
    saver.may_save.set()
    assert (await newer).value == ["half"]


async def test_a_cancel_returns_after_the_save_so_that_a_reset_is_not_undone(supervisor):
    async def reset(saver):
        await supervisor.cancel("a")
        saver.history.clear()

    saver, resetting = await stopped_saver(supervisor, reset)
    assert not resetting.done()
    saver.may_save.set()
    await asyncio.gather(resetting, saver.task)
    assert saver.history == []


@pytest.mark.parametrize(("grace", "allowed"), [(20, 20), (0.5, 2)])
async def test_a_holder_that_hangs_in_its_save_loses_the_session(make, clock, grace, allowed):
    supervisor = make(interrupt_grace=grace)
    saver, cancelling = await stopped_saver(supervisor, lambda _: supervisor.cancel("a"))
    await clock.advance(allowed - 0.5)
    assert saver.lease.held
    following = supervisor.start(answer, session="a", if_busy="replace")  # It adds no time.
    await clock.advance(0.5)
    assert (saver.lease.held, following.state, await cancelling) == (False, "completed", True)
    saver.task.cancel()


async def test_a_cancel_does_not_cut_into_a_save_that_had_begun(supervisor):
    saver, _ = await stopped_saver(supervisor, lambda _: turns())
    cancelling = asyncio.create_task(supervisor.cancel("a"))
    await turns()
    saver.may_save.set()
    assert (await cancelling, len(saver.history)) == (True, 1)


async def test_a_holder_that_cancels_its_own_session_can_save_but_run_no_more(supervisor):
    async with supervisor.lock("a") as lease:
        await started(supervisor, session=lease)
        assert await supervisor.cancel("a")
        assert lease.held
        assert ending(await supervisor.run(answer, session=lease)) == ("rejected", "evicted")


async def test_a_holder_that_has_had_no_run_loses_the_session_at_once(supervisor):
    (holder,) = await handlers(supervisor, 1)
    cancelling = asyncio.create_task(supervisor.cancel("a"))
    await turns()
    assert (cancelling.done(), holder.lease.held) == (True, False)
    await holder.leave()


async def test_a_shutdown_with_no_drain_does_not_wait_for_a_save(supervisor):
    saver, _ = await stopped_saver(supervisor, lambda _: supervisor.cancel("a"))
    closing = asyncio.create_task(supervisor.shutdown())
    await turns()
    assert not saver.lease.held
    await closing
    saver.task.cancel()
