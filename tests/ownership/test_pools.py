"""Abandoned jobs take no place in a default pool, and a full pool of the host's is named."""

import asyncio
import contextlib
import itertools
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import anyio
import pytest

from stallwatch import Stalled, current
from tests.support import run_script, turns, until

pytestmark = pytest.mark.usefixtures("instrumented")


async def awaited_by_wait(function):
    (job,), _ = await asyncio.wait([asyncio.get_running_loop().run_in_executor(None, function)])
    return job.result()


async def fill(bench, submit, count, gate):
    """Have so many runs abandon a job each."""
    threads = []

    def hung():
        threads.append(threading.current_thread())
        gate.block_here()

    runs = [bench.start(submit, hung) for _ in range(count)]
    await until(lambda: len(threads) == count)
    for run in runs:
        run.cancel()
    await bench.clock.advance("1h")
    assert {(await bench.outcome(run)).liveness for run in runs} == {"live"}


@pytest.mark.parametrize("submit", [asyncio.to_thread, awaited_by_wait])
async def test_the_loops_own_pool_has_room_after_it_was_filled(bench, gate, submit):
    await fill(bench, submit, ThreadPoolExecutor()._max_workers, gate)
    assert (await bench.outcome(bench.start(asyncio.to_thread, str, 42))).value == "42"


async def test_so_has_that_of_anyio(bench, gate):
    limiter = anyio.to_thread.current_default_thread_limiter()
    await fill(bench, anyio.to_thread.run_sync, size := limiter.total_tokens, gate)
    assert (await bench.outcome(bench.start(anyio.to_thread.run_sync, str, 42))).value == "42"
    gate.open()
    await until(lambda: limiter.total_tokens == size)


@pytest.fixture
def longer_moment(monkeypatch):
    """So that a pause of a busy machine does not outlast it."""
    monkeypatch.setattr("stallwatch._hooks.threads._CANCELS_ARRIVE_IN", 1.5)


async def gathered(*jobs):
    await asyncio.gather(*map(asyncio.to_thread, jobs))


async def in_nested_groups(*jobs):
    async with asyncio.TaskGroup() as group:
        group.create_task(asyncio.to_thread(jobs[0]))
        if jobs[1:]:
            group.create_task(in_nested_groups(*jobs[1:]))


async def in_anyios_pool(*jobs):
    async with asyncio.TaskGroup() as group:
        group.create_task(anyio.to_thread.run_sync(jobs[0]))
        if jobs[1:]:
            group.create_task(in_anyios_pool(*jobs[1:]))


@pytest.mark.parametrize(
    ("run_all", "by"),
    [
        *itertools.product([gathered, in_nested_groups], ["a stop", "the agent"]),
        (in_anyios_pool, "a stop"),  # Otherwise anyio itself waits for the jobs.
    ],
)
@pytest.mark.usefixtures("longer_moment")
async def test_room_that_is_made_goes_to_no_job_that_is_being_cancelled(bench, gate, run_all, by):
    def hung():
        threads.append(threading.current_thread())
        gate.block_here()

    async def agent():
        tasks.append(asyncio.create_task(run_all(*[hung] * size, *[lambda: paid.append(1)] * 20)))
        await asyncio.gather(*tasks, return_exceptions=True)

    is_anyio, threads, tasks, paid = run_all is in_anyios_pool, [], [], []
    size = 40 if is_anyio else ThreadPoolExecutor()._max_workers
    run = bench.start(agent)
    await until(lambda: len(threads) == size)
    await turns(100)
    (run if by == "a stop" else tasks[0]).cancel()
    await asyncio.wait(tasks)
    assert await (anyio.to_thread.run_sync if is_anyio else asyncio.to_thread)(str, 42) == "42"
    gate.open()
    await bench.outcome(run)
    assert paid == []


@pytest.mark.parametrize("by", ["a stop", "a step limit"])
@pytest.mark.parametrize("pool", ["asyncio", "anyio"])
@pytest.mark.usefixtures("longer_moment")
async def test_a_thread_that_a_cut_frees_begins_no_job_that_is_being_cancelled(bench, pool, by):
    def hung():
        reached.set()
        current().sleep_blocking(60)

    async def slow_to_cancel(job):
        """As Pydantic AI runs its tools."""
        task = asyncio.create_task(submit(job))
        try:
            await asyncio.wait([task])
        finally:
            await asyncio.sleep(0.02)
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)

    async def agent():
        with contextlib.suppress(Stalled), current().tool("shop", idle_timeout=1):
            jobs = asyncio.gather(*map(slow_to_cancel, [hung, partial(done.append, "paid")]))
            await turns()
            save = asyncio.create_task(submit(partial(done.append, "saved in the background")))
            try:
                await jobs
            finally:
                await save
                await submit(partial(done.append, "cleaned up"))

    done, reached = [], threading.Event()
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
    in_anyio = partial(anyio.to_thread.run_sync, limiter=anyio.CapacityLimiter(1))
    submit = in_anyio if pool == "anyio" else asyncio.to_thread
    run = bench.start(agent)
    await until(reached.is_set)
    await turns(30)
    run.cancel() if by == "a stop" else await bench.clock.advance(1)
    await bench.outcome(run)
    assert done == ["saved in the background", "cleaned up"]


async def test_a_queued_save_that_no_cancellation_reaches_outlasts_a_step_limit(bench):
    """LangGraph waits for its checkpoints so."""

    async def agent():
        with contextlib.suppress(Stalled), current().tool("graph", idle_timeout=1):
            saves.append(asyncio.get_running_loop().run_in_executor(pool, str, "saved"))
            await asyncio.wait(saves)
        is_free.set()
        return await saves[0]

    saves, is_free = [], threading.Event()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(is_free.wait, 60)
        run = bench.start(agent)
        await until(lambda: saves)
        await bench.clock.advance(1)
        assert (await bench.outcome(run)).value == "saved"


async def test_a_pool_that_the_host_sized_stays_so_and_a_run_that_waits_for_it_says_so(bench, gate):
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
    await fill(bench, asyncio.to_thread, 1, gate)
    outcome = await bench.time_out(bench.start(asyncio.to_thread, str, 42), lambda: True)
    assert "waiting for a free thread" in outcome.message
    assert "idle_timeout" not in outcome.message


async def test_so_does_one_that_waits_for_a_limiter_of_the_hosts(bench):
    limiter = anyio.CapacityLimiter(1)

    async def agent():
        await anyio.to_thread.run_sync(int, limiter=limiter)

    async with limiter:
        run = bench.start(agent)
        outcome = await bench.time_out(run, lambda: limiter.statistics().tasks_waiting)
    assert "waiting for a free thread" in outcome.message


async def test_a_job_that_hangs_is_not_blamed_on_its_pool(bench, gate):
    run = bench.start(asyncio.to_thread, gate.block_here)
    await bench.reach(run, gate.reached.is_set)
    await bench.clock.advance("2h")
    assert "free thread" not in (await bench.outcome(run)).message


@pytest.mark.skipif(sys.version_info < (3, 14), reason="threads inherit no context before 3.14")
def test_where_threads_inherit_no_run_gets_an_earlier_runs_interrupt(monkeypatch):
    monkeypatch.setenv("PYTHON_THREAD_INHERIT_CONTEXT", "1")  # As in the free-threaded build.
    source = """
        import concurrent.futures, structlog
        structlog.configure(wrapper_class=structlog.make_filtering_bound_logger(50))
        pool = concurrent.futures.ThreadPoolExecutor(1)

        def tool():
            current().checkpoint()
            return "done"

        async def use_pool():
            return await asyncio.get_running_loop().run_in_executor(pool, tool)

        async def first(has_used, let_go):
            has_used.set_result(await use_pool())
            try:
                await asyncio.Event().wait()
            finally:
                await let_go.wait()

        async def main():
            async with Supervisor() as supervisor:
                has_used, let_go = asyncio.Future(), asyncio.Event()
                stopped = supervisor.start(first, has_used, let_go)
                await has_used
                stopped.cancel()
                print((await supervisor.run(use_pool)).state)
                let_go.set()
        run(main())
    """
    assert run_script(source) == "completed\n"
