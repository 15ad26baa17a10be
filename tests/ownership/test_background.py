"""What a turn starts and does not wait for outlives its stop: timers, saves, shared calls."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest

from examples.model_server import REPLY
from stallwatch import Limits, current
from tests.instrument.threads import abandon
from tests.ownership.support import HELD, HELD_REPLY, asked, release, stop
from tests.support import hang, logged, turns, until

pytestmark = pytest.mark.usefixtures("instrumented")
OUTSIDE = current()


@pytest.mark.parametrize("observe_only", [False, True])
async def test_a_timer_and_its_successors_reach_the_model(bench, model, tasks, observe_only):
    due, replies = asyncio.Event(), []

    async def tick():
        await due.wait()
        replies.append(await model.ask("hello"))
        if len(replies) < 3:
            tasks.start(tick())

    async def agent():
        tasks.start(tick())
        await hang()

    await stop(bench, bench.start(agent, limits=Limits(observe_only=observe_only)))
    due.set()
    await until(lambda: all(task.done() for task in tasks))
    assert replies == [REPLY] * 3


@pytest.mark.parametrize("in_pool", [asyncio.to_thread, anyio.to_thread.run_sync])
async def test_a_timers_job_reaches_the_model_while_the_stopped_run_is_live(
    bench, sync_model, tasks, gate, in_pool
):
    due = asyncio.Event()

    async def tick():
        await due.wait()
        return await in_pool(sync_model.ask, "hello")

    async def agent():
        tasks.start(tick())
        await asyncio.to_thread(gate.block_here)

    await abandon(bench, bench.start(agent), gate)
    due.set()
    assert await tasks[0] == REPLY


async def test_without_instrument_a_timers_job_is_not_interrupted(bench, tasks, instrumented):
    instrumented()
    due = asyncio.Event()

    async def tick():
        await due.wait()
        return await asyncio.to_thread(lambda: current().checkpoint() or "done")

    async def agent():
        tasks.start(tick())
        await hang()

    await stop(bench, bench.start(agent))
    due.set()
    assert await tasks[0] == "done"


async def test_what_is_released_belongs_to_no_run(bench, tasks):
    due = asyncio.Event()

    async def later():
        await due.wait()
        return current()

    async def agent():
        tasks.start(later())
        await hang()

    await stop(bench, bench.start(agent))
    due.set()
    assert await tasks[0] is OUTSIDE


@pytest.mark.parametrize("waits", ["for nothing", "behind a shield", "in its clean-up"])
async def test_a_save_that_is_under_way_is_finished(bench, server, model, tasks, waits):
    async def agent():
        save = tasks.start(model.get("/page?slow=0.2"))
        try:
            await (asyncio.shield(save) if waits == "behind a shield" else hang())
        finally:
            if waits == "in its clean-up":
                await save

    run = bench.start(agent)
    await bench.reach(run, asked(server))
    run.cancel()
    await turns()
    release(server)
    assert (await tasks[0]).strip() == HELD_REPLY


async def test_a_shielded_model_call_outlives_a_timeout(bench, server, model, tasks):
    class Chat:
        pool = None

        async def title(self):
            return await model.ask(HELD)

        async def turn(self):
            self.pool = ThreadPoolExecutor()  # It has a queue, but `title` is no worker.
            await asyncio.shield(tasks.start(self.title()))

    await bench.time_out(bench.start(Chat().turn), asked(server))
    release(server)
    assert await tasks[0] == HELD_REPLY


async def test_a_timer_is_no_producer_for_having_the_hosts_table_of_queues(bench, model, tasks):
    class Gateway:
        def __init__(self):
            self.replies, self.due, self.titles = {}, asyncio.Event(), []

        async def tick(self):
            self.titles.append(await model.ask("hello"))
            await self.due.wait()
            return await model.ask("hello")

        async def turn(self):
            tasks.start(self.tick())
            await self.replies.setdefault("chat", asyncio.Queue()).get()

    gateway = Gateway()
    await stop(bench, bench.start(gateway.turn), lambda: gateway.titles)
    gateway.due.set()
    assert await tasks[0] == REPLY


async def test_a_timers_run_sync_may_use_the_thread_that_a_stopped_job_had(bench, tasks, gate):
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
    due = asyncio.Event()

    async def check():
        current().checkpoint()
        return "done"

    async def tick():
        await due.wait()
        return await asyncio.to_thread(asyncio.run, check())

    async def agent():
        tasks.start(tick())
        await asyncio.to_thread(gate.block_here)

    run = bench.start(agent)
    await bench.reach(run, gate.reached.is_set)
    run.cancel()
    gate.open()
    await bench.outcome(run)
    due.set()
    assert await tasks[0] == "done"


async def test_a_title_that_is_begun_in_the_clean_up_is_made(bench, model, tasks):
    async def agent():
        try:
            await hang()
        finally:
            tasks.start(model.ask("hello"))

    await stop(bench, bench.start(agent))
    assert await tasks[0] == REPLY


async def test_a_sync_agents_save_goes_on_while_the_job_it_waits_for_is_cut(
    bench, server, sync_model, closing
):
    pool, saves = closing.enter_context(ThreadPoolExecutor(2)), []

    def agent():
        saves.append(pool.submit(sync_model.ask, HELD))
        pool.submit(sync_model.ask, "model:hang").result()

    outcome = await stop(bench, bench.start(agent), asked(server, 2))
    release(server)
    assert outcome.liveness == "exited"
    assert await asyncio.wrap_future(saves[0]) == HELD_REPLY


@pytest.mark.parametrize("wait", [asyncio.shield, lambda task: asyncio.wait([task])])
async def test_a_task_that_another_chat_waits_for_too_goes_on(bench, server, model, tasks, wait):
    async def agent():
        tasks or tasks.start(model.ask(HELD))
        await wait(tasks[0])
        return tasks[0].result()

    first, second = bench.start(agent), bench.start(agent)
    await stop(bench, first, asked(server))
    release(server)
    assert (await bench.outcome(second)).value == HELD_REPLY


async def test_a_job_that_another_chat_waits_for_too_goes_on(bench, server, sync_model, closing):
    pool, jobs = closing.enter_context(ThreadPoolExecutor(1)), []

    async def agent():
        jobs or jobs.append(pool.submit(sync_model.ask, HELD))
        return await asyncio.wrap_future(jobs[0])

    first, second = bench.start(agent), bench.start(agent)
    await stop(bench, first, asked(server))
    release(server)
    assert (await bench.outcome(second)).value == HELD_REPLY


async def test_left_running_names_what_was_spared_and_so_does_the_log(bench, tasks, gate, logs):
    async def save():
        await hang()

    async def agent():
        tasks.start(save())
        threading.Thread(target=gate.block_here, name="indexer").start()
        await tasks.start(hang())

    outcome = await bench.time_out(bench.start(agent), gate.reached.is_set)
    assert outcome.left_running == (f"task {save.__qualname__}", "thread indexer")
    assert logged(logs, "timed_out")[0]["left_running"] == list(outcome.left_running)
    assert outcome.liveness == "exited"


@pytest.mark.parametrize("reporter", ["a task that has ended", "a task", "a callback"])
async def test_text_from_what_the_turn_does_not_wait_for_is_dropped(bench, tasks, reporter):
    def report():
        current().touch("sending a batch with another chat's question")

    async def flush():
        report()
        if reporter == "a task":
            await hang()

    async def agent():
        if reporter == "a callback":
            asyncio.get_running_loop().call_soon(report)
        else:
            tasks.start(flush())
        await hang()

    bench.start(hang)
    outcome = await stop(bench, bench.start(agent))
    assert "another chat" not in repr(outcome.activity)


@pytest.mark.parametrize("wait", [asyncio.gather, asyncio.create_task])
async def test_text_from_a_task_that_the_turn_has_waited_for_is_kept(bench, wait):
    async def search():
        current().touch("searching")

    async def agent():
        await wait(search())
        await hang()

    bench.start(hang)
    outcome = await stop(bench, bench.start(agent))
    assert outcome.activity.last_activity_desc == "searching"
