"""What one item costs on its way through `Supervisor.stream`, and through a hand-written pump."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable

from stallwatch import Supervisor

from .costs import Trial, medians

ITEMS = 2000
_DONE = object()

Agent = Callable[[], AsyncIterator[str]]


async def one_by_one() -> AsyncIterator[str]:
    """As from a model: the reader has each item before the next comes."""
    for _ in range(ITEMS):
        await asyncio.sleep(0)
        yield " word"


async def backlog() -> AsyncIterator[str]:
    for _ in range(ITEMS):
        yield " word"


async def _pump(agent: Agent) -> None:
    """The least that gateways write: it keeps no time, and no partial answer."""
    queue: asyncio.Queue[object] = asyncio.Queue(64)

    async def produce() -> None:
        async for item in agent():
            await queue.put(item)
        await queue.put(_DONE)

    task = asyncio.create_task(produce())
    while await queue.get() is not _DONE:
        pass
    await task


def _cpu_for_each_item(read: Callable[[Agent], Awaitable[None]], agent: Agent) -> Trial:
    async def trial() -> float:
        began = time.process_time()
        await read(agent)
        return (time.process_time() - began) / ITEMS

    return trial


async def item(agent: Agent) -> list[float]:
    async def stream(agent: Agent) -> None:
        async with supervisor.stream(agent) as items:
            async for _ in items:
                pass

    async with Supervisor() as supervisor:
        trials = (_cpu_for_each_item(read, agent) for read in (stream, _pump))
        return await medians(*trials, rounds=41)
