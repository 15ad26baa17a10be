import asyncio

from stallwatch._sharing.batch_writer import BatchWriter, Outages
from stallwatch._system.clock import LoopClock
from tests.support import turns


async def test_steps_never_overlap_when_the_next_falls_due_in_the_turn_that_ends_one():
    loop = asyncio.get_running_loop()
    clock, begun = LoopClock(loop), []

    async def step():
        begun.append(clock.now())
        if len(begun) > 1:
            await loop.create_future()
        loop.call_soon(clock.fire_next)  # As on a slow loop, before the task is seen to be done.
        return 100

    writer = BatchWriter(clock, step, Outages())
    writer.kick()
    await turns()
    writer.kick()
    await turns()
    await writer.close()
    assert len(begun) == 2
