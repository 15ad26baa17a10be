"""A run is blamed only for what was its own, and is told only of itself."""

import asyncio
import time
from contextlib import suppress

import pytest

from stallwatch import Limits, Stalled, current
from tests.support import ending, hang, logged, turns


@pytest.mark.parametrize("observe_only", [False, True])
async def test_a_cut_of_another_run_explains_nothing(make, clock, logs, observe_only):
    supervisor, shared = make(), []

    async def look_up():
        with current().tool("alices_records", idle_timeout=10):
            current().touch("reading Alice's results")
            await hang()

    async def alice():
        shared.append(asyncio.create_task(look_up()))
        await asyncio.shield(shared[0])

    async def bob():
        await asyncio.shield(shared[0])

    supervisor.start(alice)
    await turns()
    run = supervisor.start(bob, limits=Limits(observe_only=observe_only))
    await clock.advance(10)
    outcome = await run.wait()
    assert ending(outcome) == ("failed", "error")
    assert "alice" not in f"{outcome.message} {outcome.stack} {outcome.activity}".lower()
    assert "alice" not in str(logged(logs, "failed")).lower()


async def stall_then(handle):
    try:
        with current().api_call():
            await hang()
    except Stalled as cut:
        await handle(cut)


async def test_a_fallback_that_fails_by_itself_is_no_stall(make, clock):
    async def fall_back(cut):
        with current().api_call():
            raise PermissionError("401")

    run = make(first_token_timeout=10).start(stall_then, fall_back)
    await clock.advance(10)
    outcome = await run.wait()
    assert ending(outcome) == ("failed", "error")
    assert "first_token_timeout" not in outcome.message


async def wrapped(cut):
    raise RuntimeError("no answer")


async def in_a_group(cut):
    raise ExceptionGroup("all failed", [cut]) from None


async def after_clean_up(cut):
    with current().tool("tidy"):
        pass
    await wrapped(cut)


async def raised_again_after_a_failed_fallback(cut):
    with suppress(PermissionError), current().api_call():
        raise PermissionError("401")
    raise cut


async def after_a_fallback_that_stalls_too(cut):
    await stall_then(wrapped)


@pytest.mark.parametrize(
    "handle",
    [
        wrapped,
        in_a_group,
        after_clean_up,
        raised_again_after_a_failed_fallback,
        after_a_fallback_that_stalls_too,
    ],
)
async def test_an_error_that_comes_of_the_cut_is_a_stall(make, clock, handle):
    run = make(first_token_timeout=10).start(stall_then, handle)
    await clock.advance(20)
    assert ending(await run.wait()) == ("timed_out", "stalled")


async def test_a_loop_that_is_busy_with_many_short_steps_blames_no_run(make, logs):
    async def agent():
        time.sleep(0.005)
        await turns(1)

    supervisor = make(real_time=True, idle_timeout=2)
    outcomes = await asyncio.gather(*(supervisor.run(agent) for _ in range(300)))
    assert all(outcome.ok for outcome in outcomes)
    assert {line.get("run_id") for line in logged(logs, "loop_blocked")} == {None}


async def test_one_that_holds_a_loop_which_was_busy_already_is_still_blamed(make, logs):
    async def agent(seconds):
        current().sleep_blocking(seconds)
        await turns(1)

    supervisor = make(real_time=True, idle_timeout=2)
    runs = [supervisor.start(agent, seconds) for seconds in [0.005] * 300 + [30]]
    assert ending(await runs[-1].wait()) == ("timed_out", "idle")
    assert {line.get("run_id") for line in logged(logs, "loop_blocked")} == {None, runs[-1].id}
