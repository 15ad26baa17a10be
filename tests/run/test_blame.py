"""A run is blamed only for what was its own, and is told only of itself."""

import asyncio

import pytest

from stallwatch import Limits, current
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
