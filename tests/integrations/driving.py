"""Real sockets on a manual clock: time moves only when the client has seen what was sent."""

import asyncio
import gc

IDLE = 60
STEP = 40
ENDED = ("completed", "failed", "timed_out", "cancelled")


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.002)


class Bench:
    """A supervisor with an idle limit of `IDLE` seconds, its clock and a `PacedServer`."""

    def __init__(self, supervisor, clock, server):
        self.supervisor, self.clock, self.server = supervisor, clock, server
        self.start, self.run = supervisor.start, supervisor.run

    async def reach(self, run, condition):
        await until(lambda: condition() or run.state in ENDED)
        assert run.state not in ENDED, (await run.wait()).error

    async def time_out(self, run, condition=None):
        """Once the server has stalled, or `condition` holds, let the idle limit pass."""
        await self.reach(run, condition or (lambda: self.server.stalls))
        while run.state not in ENDED:  # again, if the client was still reading
            await self.clock.advance(IDLE - run.activity.seconds_since_activity)
        return await self.outcome(run)

    async def outcome(self, run):
        async with asyncio.timeout(60):
            return await run.wait()

    async def keep_pinging(self, run):
        """Have the server send a ping every `STEP` seconds, each seen, until the run ends."""
        await self.reach(run, lambda: self.server.stalls)
        for _ in range(10):
            self.server.tick()
            await self.reach(run, lambda: run.activity.seconds_since_activity == 0)
            await self.clock.advance(STEP)
            if run.state in ENDED:
                break
        return await self.outcome(run)

    async def work_slowly(self, run, deltas=8):
        """Let a `model:slow` reply take `deltas` steps, each seen as progress, and then finish."""
        await self.reach(run, lambda: self.server.requests)
        for _ in range(deltas):
            await self.clock.advance(STEP)
            self.server.tick()
            await self.reach(run, lambda: run.activity.seconds_since_progress == 0)
        self.server.tick(100)
        return await self.outcome(run)

    async def collected(self, reference):
        await self.clock.advance(0)  # until then the clock remembers the run's thread
        for _ in range(10):
            if reference() is None:
                return
            await asyncio.sleep(0.05)
            gc.collect()
        assert reference() is None
