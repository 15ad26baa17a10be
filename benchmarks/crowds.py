"""Thousands of runs at once. Each trial has a fresh process, so that none inherits a heap."""

import asyncio
import gc
import multiprocessing
import random
import statistics
import time
import tracemalloc
from collections.abc import Callable, Coroutine
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from stallwatch import Limits, Settings, Supervisor, current

from . import poll_loop
from .peers import filter_logging

CROWD = 10_000
PROBES = 200
ROUNDS = 3
LONG = 1800.0

Figures = dict[str, float]
Scenario = Callable[[bool], Coroutine[Any, Any, Figures]]


class Gateway:
    """Handlers whose agents wait. The agent and the handler are the same for both rivals."""

    def __init__(self, ours: bool, limit: float, **settings: Any) -> None:
        self.trackers: list[Any] = []
        self._limit = limit
        self._supervisor = Supervisor(Settings(idle_timeout=limit, **settings)) if ours else None

    async def agent(self, activity: poll_loop.Activity | None = None) -> None:
        self.trackers.append(activity or current())
        await asyncio.get_running_loop().create_future()

    async def handle(self, limit: float | None = None) -> float:
        """Gives the time at which the handler had the verdict in hand."""
        if self._supervisor is not None:
            limits = Limits(idle_timeout=limit) if limit else None
            assert (await self._supervisor.run(self.agent, limits=limits)).state == "timed_out"
            return time.monotonic()
        try:
            await poll_loop.supervise(self.agent, limit or self._limit)
        except TimeoutError:
            return time.monotonic()
        raise AssertionError("an agent that only waits has returned")

    async def arrive(self, seconds: float) -> list[asyncio.Task[float]]:
        """The crowd, spread over `seconds` so that the baseline's looks are spread too."""
        handlers, began = [], time.monotonic()
        for batch in range(1, 101):
            handlers += [asyncio.create_task(self.handle()) for _ in range(CROWD // 100)]
            await asyncio.sleep(began + seconds * batch / 100 - time.monotonic())
        await asyncio.sleep(0.1)
        return handlers


def p99(lateness: list[float]) -> float:
    assert min(lateness) >= 0, "a verdict came early"
    return statistics.quantiles(lateness, n=100)[-1]


async def memory(ours: bool) -> Figures:
    gateway = Gateway(ours, LONG)
    tracemalloc.start()
    handlers = await gateway.arrive(0)
    gc.collect()
    return {"memory": tracemalloc.get_traced_memory()[0] / len(handlers)}


async def waiting(ours: bool) -> Figures:
    """The CPU that a quiet crowd takes, and then how late single verdicts are in its midst."""
    gateway = Gateway(ours, LONG)
    handlers = await gateway.arrive(0)
    # So sudden an arrival leaves a full collection owing, which chance would put among the probes.
    gc.collect()
    began = time.process_time()
    await asyncio.sleep(poll_loop.POLL_INTERVAL)
    idle = (time.process_time() - began) / poll_loop.POLL_INTERVAL

    async def probe(delay: float, limit: float) -> float:
        await asyncio.sleep(delay)
        due = time.monotonic() + limit
        return await gateway.handle(limit) - due

    dice = random.Random(1)
    probes = [probe(dice.uniform(0, 1), dice.uniform(0.1, 5)) for _ in range(PROBES)]
    lateness = p99(await asyncio.gather(*probes))
    assert not any(handler.done() for handler in handlers)
    return {"idle": idle, "lateness": lateness}


async def looks(ours: bool) -> Figures:
    """What `waiting` is too short to see: any looks that stallwatch takes before the verdict.

    They are made to come 200 times as soon, and their CPU is spread over the real limit.
    """
    if not ours:
        return {"looks": 0.0}
    limit, arrived = LONG / 200, time.monotonic()
    handlers = await Gateway(ours, limit, notify_interval=limit / 3).arrive(0)
    began = time.process_time()
    assert time.monotonic() - arrived < limit / 3, "the first looks were missed"
    await asyncio.sleep(arrived + limit - 0.1 - time.monotonic())
    assert not any(handler.done() for handler in handlers)
    return {"looks": (time.process_time() - began) / LONG}


def _trial(scenario: Scenario, first: bool) -> Figures:
    filter_logging()
    loop = asyncio.new_event_loop()  # Left open: the process ends, and need not tidy the crowd.
    loop.set_exception_handler(lambda loop, context: None)
    return loop.run_until_complete(scenario(first))


def measure(scenario: Scenario, rounds: int = ROUNDS) -> dict[str, list[float]]:
    """The medians of each figure, for `scenario(True)` and `scenario(False)`, run side by side."""
    context, samples = multiprocessing.get_context("spawn"), []
    for _ in range(rounds):
        with ProcessPoolExecutor(2, context, max_tasks_per_child=1) as pool:
            samples.append(list(pool.map(_trial, [scenario] * 2, [True, False])))
    return {
        name: [statistics.median(pair[side][name] for pair in samples) for side in (0, 1)]
        for name in samples[0][0]
    }
