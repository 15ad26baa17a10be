"""What it costs to run a function in an interpreter of its own."""

import asyncio
import subprocess
import sys
import time
import timeit
from itertools import pairwise

from stallwatch import Isolated, Supervisor, current

from .costs import medians


async def no_op() -> list[float]:
    """From the call to the outcome, and the same for an interpreter that only imports asyncio."""

    async def ours() -> float:
        began = time.perf_counter()
        assert (await supervisor.run(Isolated(lambda: None))).ok
        return time.perf_counter() - began

    async def bare() -> float:
        began = time.perf_counter()
        await asyncio.to_thread(subprocess.run, [sys.executable, "-c", "import asyncio"])
        return time.perf_counter() - began

    async with Supervisor() as supervisor:
        return await medians(ours, bare, rounds=15)


async def touch() -> list[float]:
    def cost() -> float:
        return min(timeit.repeat(current().touch, number=20_000, repeat=9)) / 20_000

    async with Supervisor() as supervisor:
        return [(await supervisor.run(agent)).value for agent in (Isolated(cost), cost)]


async def large_value() -> list[float]:
    """The event loop's longest pause while 100 MB come back, and the whole run's length."""
    async with Supervisor() as supervisor:
        run = supervisor.start(Isolated(lambda: [f"{n:0100}" for n in range(1_000_000)]))
        ending, turns = asyncio.ensure_future(run.wait()), [time.perf_counter()]
        while not ending.done():
            await asyncio.sleep(0.001)
            turns.append(time.perf_counter())
        assert ending.result().ok
    return [max(after - before for before, after in pairwise(turns)), turns[-1] - turns[0]]
