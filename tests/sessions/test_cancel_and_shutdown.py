import asyncio

import anyio
import pytest

from stallwatch import SessionBusy
from tests.support import Puppet, answer, ending, hang, started, turns


async def test_repeated_cancels_interrupt_once(supervisor):
    run, agent = await started(supervisor, stubborn=True)
    assert run.cancel()
    await turns()
    assert not run.cancel()
    await turns()
    agent.finish()
    assert (ending(await run.wait()), agent.cancels) == (("cancelled", "requested"), 1)


@pytest.mark.parametrize("by", ["asyncio", "anyio"])
async def test_a_cancelled_caller_leaves_at_once_and_the_stop_goes_on(supervisor, clock, by):
    agent, scope = Puppet(stubborn=True), anyio.CancelScope()

    async def handler():
        with scope:
            await supervisor.run(agent, session="a")

    task = asyncio.create_task(handler())
    await turns()
    (run,) = supervisor.runs()
    (task if by == "asyncio" else scope).cancel()
    await turns()
    assert (task.done(), task.cancelled(), run.state) == (True, by == "asyncio", "cancelled")

    successor = supervisor.start(answer, session="a")
    await clock.advance(4)
    assert (successor.state, agent.cancels) == ("queued", 1)
    await clock.advance(1)
    assert ((await successor.wait()).ok, (await run.wait()).liveness) == (True, "live")
    agent.finish()


async def test_cancelling_wait_leaves_the_run_alone(supervisor):
    run, agent = await started(supervisor)
    impatient, patient = asyncio.create_task(run.wait()), asyncio.create_task(run.wait())
    await turns()
    impatient.cancel()
    await turns()
    agent.finish()
    assert (await patient).ok


async def test_shutdown_drops_the_queued_drains_the_running_and_ignores_the_abandoned(
    supervisor, clock
):
    abandoned, stubborn = await started(supervisor, stubborn=True)
    abandoned.cancel()
    await clock.advance(5)
    quick, quick_agent = await started(supervisor, session="a")
    queued = supervisor.start(never := Puppet(), session="a")
    slow, _ = await started(supervisor)

    closing = asyncio.create_task(supervisor.shutdown(drain=30))
    await clock.advance(29)
    assert ending(await supervisor.run(answer)) == ("rejected", "closed")
    with pytest.raises(SessionBusy, match="shutting down"):
        await supervisor.lock("b").__aenter__()
    quick_agent.finish()
    await turns()
    assert (quick.state, slow.state, closing.done()) == ("completed", "running", False)
    await clock.advance(1)
    await closing
    assert {ending(await run.wait()) for run in (queued, slow)} == {("cancelled", "shutdown")}
    assert (never.tracker, supervisor.runs()) == (None, [abandoned])
    await supervisor.shutdown()
    stubborn.finish()


async def test_a_drain_ends_as_soon_as_the_last_handler_has_saved(supervisor):
    agent, saved = Puppet(), []

    async def handler():
        async with supervisor.lock("a") as lease:
            outcome = await supervisor.run(agent, session=lease)
            await turns(50)
            saved.append((outcome.value, lease.held))

    task = asyncio.create_task(handler())
    await turns()
    closing = asyncio.create_task(supervisor.shutdown(drain="1h"))
    await turns()
    agent.finish("reply")
    await closing
    assert saved == [("reply", True)]
    await task


async def test_a_drain_does_not_wait_for_its_callers_own_lease(supervisor):
    async with supervisor.lock("a") as lease:
        supervisor.start(answer, session=lease)
        await supervisor.shutdown(drain="1h")
        assert not lease.held


async def test_a_second_shutdown_can_cut_the_drain_short_but_not_prolong_it(supervisor, clock):
    run = supervisor.start(hang)
    calls = [asyncio.create_task(supervisor.shutdown(drain)) for drain in (600, 10, 900)]
    await clock.advance(10)
    await asyncio.gather(*calls)
    assert (await run.wait()).elapsed == 10


async def test_a_cancelled_shutdown_still_happens(supervisor, clock):
    run = supervisor.start(hang)
    closing = asyncio.create_task(supervisor.shutdown(10))
    await turns()
    closing.cancel()
    await clock.advance(10)
    assert (await run.wait()).reason == "shutdown"


async def test_a_thousand_stuck_runs_take_one_grace_to_shut_down(supervisor, clock, logs):
    agents = [Puppet(stubborn=True) for _ in range(1000)]
    runs = [supervisor.start(agent) for agent in agents]
    await turns()
    closing = asyncio.create_task(supervisor.shutdown())
    await clock.advance(5)
    await closing
    assert {(run.state, run.liveness) for run in runs} == {("cancelled", "live")}
    for agent in agents:
        agent.finish()
    await turns()


async def test_leaving_the_block_finishes_the_stop_even_in_a_cancelled_scope(supervisor):
    async def clean_up_slowly():
        try:
            await hang()
        finally:
            await turns(50)

    with anyio.CancelScope() as scope:
        async with supervisor:
            run = supervisor.start(clean_up_slowly)
            await turns()
            scope.cancel()
            await hang()
    assert (run.state, run.liveness) == ("cancelled", "exited")


async def test_a_drain_waits_for_a_handler_that_is_already_saving(supervisor):
    saving = asyncio.Event()

    async def handler():
        async with supervisor.lock("a") as lease:
            await supervisor.run(answer, session=lease)
            saving.set()
            await turns(50)
            return lease.held

    task = asyncio.create_task(handler())
    await saving.wait()
    await supervisor.shutdown(drain=30)
    assert task.result() is True


async def test_an_unlimited_drain_cancels_nothing(make, clock):
    supervisor = make(idle_timeout=0, notify_interval=0)
    run, agent = await started(supervisor)
    closing = asyncio.create_task(supervisor.shutdown("unlimited"))
    await clock.advance("30 days")
    agent.finish()
    await closing
    assert run.state == "completed"


async def test_a_test_that_never_advances_its_clock_still_leaves_the_block(supervisor):
    async with supervisor:
        run, agent = await started(supervisor, stubborn=True)
    assert (await run.wait()).liveness == "live"
    agent.finish()
