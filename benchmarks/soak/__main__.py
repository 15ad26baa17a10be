"""A long, seeded mix of healthy and faulty runs, which must all end right and leave nothing."""

import argparse
import asyncio
import os
import resource
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import AsyncExitStack
from itertools import islice

import structlog

from stallwatch import Settings, Supervisor, instrument

from ..redis_server import redis_server
from .agents import FOREVER, LIMIT
from .census import Census, Counts
from .chats import serve
from .jobs import Job, deal
from .referee import Referee
from .shared import Shared, shared_things

SLOTS, SLOTS_WITH_A_STORE = 550, 10
"""So few that runs often have to queue for one."""
GRACE = 10.0
MOST_DESCRIPTORS_OF_STORES = 40
MOST_NEW_BLOCKS = 200_000
"""Room for what is bounded but slow to fill, such as each supervisor's list of pauses."""


class Soak:
    def __init__(self, sqlite_path: str, redis_url: str, referee: Referee, shared: Shared) -> None:
        self.referee, self._shared, self._census = referee, shared, Census(sqlite_path, redis_url)
        self._before = self._census.take()
        # Two supervisors share each store, as two processes would.
        stores = {"no store": [None], "SQLite": [sqlite_path] * 2, "Redis": [redis_url] * 2}
        self._gateways = {name: list(map(self._supervisor, each)) for name, each in stores.items()}
        self._supervisors = [each for sharing in self._gateways.values() for each in sharing]

    def _supervisor(self, store: str | None) -> Supervisor:
        graces = {"interrupt_grace": GRACE, "terminate_grace": GRACE, "kill_wait": GRACE}
        # The lease outlasts two stops, as docs/store.md asks.
        settings = Settings(
            idle_timeout=LIMIT,
            max_concurrent=SLOTS_WITH_A_STORE if store else SLOTS,
            store=store,
            lease_timeout=6 * GRACE,
            **graces,
        )
        return Supervisor(settings, on_event=self.referee.on_event)

    async def run(self, jobs: Iterator[Job], runs: int) -> None:
        check = self.referee.check
        async with AsyncExitStack() as stack:
            for supervisor in self._supervisors:
                await stack.enter_async_context(supervisor)
            warm = await self._round(islice(jobs, runs // 10))
            growth = await self._round(jobs) - warm
            print(f"Memory: {warm} blocks after a tenth of the runs, and {growth:+} at the end")
            check(growth <= MOST_NEW_BLOCKS, "memory grows with the runs")
        after = await self._census.once(self._before.__eq__)
        print(f"Before: {self._before}\nAfter:  {after}")
        check(after == self._before, "counts are not back after the shutdown")
        check(self.referee.endings.total() == runs, "runs with no outcome")

    async def _round(self, jobs: Iterator[Job]) -> int:
        """Carries out the jobs, and checks what is left. Gives the blocks of memory then in use."""
        chats = serve(jobs, self._gateways, self.referee, self._shared)
        await self._until_done(asyncio.create_task(chats))
        counts = await self._census.once(self._is_at_rest)
        self.referee.check(self._is_at_rest(counts), f"runs or counts need a shutdown: {counts}")
        blocks = sys.getallocatedblocks()
        for store in ("SQLite", "Redis"):
            await self.referee.judge_records(store, self._gateways[store][0])
        return blocks

    async def _until_done(self, chats: asyncio.Task[None]) -> None:
        """Shows progress, and gives up if there is none."""
        done = self.referee.endings.total()
        while (await asyncio.wait([chats], timeout=FOREVER / 2))[1]:
            done, earlier = self.referee.endings.total(), done
            print(f"{time.strftime('%X')} {done} runs, at most {_peak_mb()} MB", flush=True)
            if done == earlier:
                stuck = [run.summary for each in self._supervisors for run in each.runs()]
                raise TimeoutError(f"no run has ended for a minute: {stuck[:10]}")
        chats.result()

    def _is_at_rest(self, counts: Counts) -> bool:
        """Shutdown must not be what clears up. Only idle threads and open stores wait for it."""
        self._shared.dismiss_workers()
        return (
            all(
                counts[name] == self._before[name] for name in ("tasks", "descriptors", "processes")
            )
            and counts["descriptors of stores"] <= MOST_DESCRIPTORS_OF_STORES
            and not any(supervisor.runs() for supervisor in self._supervisors)
        )


def _peak_mb() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024


def _listed(counts: Counter[str]) -> str:
    return ", ".join(f"{count} {name}" for name, count in counts.most_common()) or "none"


async def main(seed: int, runs: int, sqlite_path: str, redis_url: str) -> bool:
    referee, began = Referee(), time.monotonic()
    structlog.configure(processors=[referee.on_log])
    asyncio.get_running_loop().set_exception_handler(
        lambda loop, error: referee.check(False, f"{error['message']}: {error.get('exception')!r}")
    )
    instrument()
    async with shared_things(referee.check) as shared:
        await Soak(sqlite_path, redis_url, referee, shared).run(deal(seed, runs), runs)

    own, children = sum(os.times()[:2]), sum(os.times()[2:4])
    print(f"Seed {seed}: {runs} runs in {time.monotonic() - began:.0f} s, at most {_peak_mb()} MB")
    print(f"CPU: {own:.0f} s, and {children:.0f} s in child processes")
    print(f"Mix: {_listed(referee.mix)}\nLogged: {_listed(referee.log_lines)}")
    for ending, count in referee.endings.most_common():
        print(f"{count:8} {ending}")
    print(f"The latest verdict came {referee.latest_verdict:.1f} s after its limit")
    print(f"Faults: {referee.faults.total() or 'none'}")
    for fault, count in referee.faults.most_common():
        print(f"{count:8} {fault}")
    return not referee.faults


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--runs", type=int, default=100_000, help="default: %(default)s")
    parser.add_argument("--seed", type=int, default=1, help="default: %(default)s")
    options = parser.parse_args()
    if options.runs < 1:
        parser.error("--runs must be at least 1")
    with tempfile.TemporaryDirectory() as folder, redis_server(folder) as url:
        passed = asyncio.run(main(options.seed, options.runs, f"{folder}/soak.db", url))
    sys.exit(0 if passed else 1)
