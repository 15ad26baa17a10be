"""A pool that lends through a queue is no source of work, even if a turn has filled it."""

import asyncio

import pytest

from stallwatch import current
from tests.ownership.support import stop
from tests.support import hang, until

pytestmark = pytest.mark.usefixtures("instrumented")


async def lazy_pool(bench):
    """Gives the pool, and the run that has filled it and is still going."""
    pool = asyncio.Queue()

    async def agent():
        for _ in range(2):
            pool.put_nowait(object())
        with current().tool("search"):
            await hang()

    run = bench.start(agent)
    await bench.reach(run, pool.qsize)
    return pool, run


@pytest.mark.parametrize("has_ended", [False, True])
async def test_a_producer_that_borrows_stays_in_its_run(bench, tasks, has_ended):
    (pool, filler), borrowed = await lazy_pool(bench), []
    has_ended and await stop(bench, filler)

    async def produce(events):
        borrowed.append(await pool.get())
        with current().api_call():
            await hang()

    async def agent():
        tasks.start(produce(events := asyncio.Queue()))
        await events.get()

    outcome = await stop(bench, bench.start(agent), lambda: borrowed)
    assert (outcome.activity.api_call_count, outcome.left_running) == (1, ())


@pytest.mark.parametrize("loans_before", [0, 1, 2])
async def test_a_borrowers_text_is_not_shown_to_the_chat_that_filled_the_pool(
    bench, tasks, loans_before
):
    (pool, filler), is_saving = await lazy_pool(bench), asyncio.Event()

    async def save():
        for _ in range(loans_before):
            pool.put_nowait(await pool.get())
        await pool.get()
        with current().tool("private"):
            is_saving.set()
            await hang()

    async def agent():
        tasks.start(save())
        await hang()

    bench.start(agent)
    await until(is_saving.is_set)
    assert "private" not in repr((await stop(bench, filler)).activity)


async def test_the_chat_that_filled_the_pool_keeps_its_own_text(bench):
    pool, filler = await lazy_pool(bench)
    await bench.run(pool.get)
    assert (await stop(bench, filler)).activity.current_tool == "search"
