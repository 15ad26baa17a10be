"""What a turn waits for ends with it, even where cancellation does not reach."""

import asyncio
import itertools
import queue
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import anyio
import pytest

from stallwatch import Interrupted, current
from tests.instrument.clients import in_sdk_group
from tests.instrument.threads import abandon
from tests.ownership.support import stop
from tests.support import a_thread_is_in, hang, turns, until

pytestmark = pytest.mark.usefixtures("instrumented")


async def by_wait(tasks, work):
    await asyncio.wait([tasks.start(work())])


async def by_race(tasks, work):
    racers = [tasks.start(work()), tasks.start(hang())]
    await asyncio.wait(racers, return_when=asyncio.FIRST_COMPLETED)


async def by_as_completed(tasks, work):
    await next(asyncio.as_completed([tasks.start(work())]))


async def one_by_one(tasks, work):
    both = [tasks.start(hang()), tasks.start(work())]
    for task in both:
        await task


async def in_task_group(tasks, work):
    async with asyncio.TaskGroup() as group:
        group.create_task(by_wait(tasks, work))


async def beside_task_group(tasks, work):
    async with asyncio.TaskGroup() as group:
        group.create_task(work())
        await hang()


async def in_anyio_group(tasks, work):
    async with anyio.create_task_group() as group:
        group.start_soon(by_wait, tasks, work)


async def by_run_sync(tasks, work):
    await asyncio.to_thread(asyncio.run, work())


WAYS = [by_wait, by_race, one_by_one, in_task_group, beside_task_group, in_anyio_group]


@pytest.mark.parametrize(
    ("way", "has_hooks"), [*itertools.product(WAYS, [True, False]), (by_as_completed, True)]
)
async def test_a_task_that_it_waits_for_has_ended_when_the_run_has_exited(
    bench, tasks, instrumented, way, has_hooks
):
    has_hooks or instrumented()
    seen = []

    async def work():
        try:
            seen.append("began")
            await hang()
        finally:
            await turns()
            seen.append("ended")

    outcome = await stop(bench, bench.start(way, tasks, work), lambda: seen)
    assert seen == ["began", "ended"]
    assert (outcome.liveness, outcome.left_running) == ("exited", ())


@pytest.mark.parametrize("turns_before", range(4))
async def test_so_have_those_next_in_line_even_as_the_first_ends(bench, tasks, turns_before):
    first_ends, line = asyncio.Event(), []

    async def agent():
        for task in (both := [tasks.start(first_ends.wait()), tasks.start(hang())]):
            line[:] = both
            await task

    run = bench.start(agent)
    await bench.reach(run, lambda: line)
    first_ends.set()
    for _ in range(turns_before):
        await asyncio.sleep(0)
    run.cancel()
    assert (await run.wait()).left_running == ()
    assert all(task.done() for task in line)


async def test_one_that_will_not_end_keeps_the_run_live_and_no_retry_is_invited(bench, tasks):
    let_go = asyncio.Event()

    async def stubborn():
        try:
            await hang()
        finally:
            await let_go.wait()

    run = bench.start(by_wait, tasks, stubborn)
    await bench.clock.advance("2h")
    outcome = await bench.outcome(run)
    assert outcome.liveness == "live"
    assert "again" not in outcome.message
    let_go.set()
    await until(lambda: run.liveness == "exited")


async def test_a_retry_is_invited_once_it_has_exited(bench, tasks):
    outcome = await bench.time_out(bench.start(by_wait, tasks, hang), lambda: tasks)
    assert "Send your message again" in outcome.message


@pytest.mark.parametrize("in_job", [False, True])
async def test_a_hung_async_tool_under_a_run_sync_is_cancelled(bench, tasks, in_job):
    def run_sync(work):
        with asyncio.Runner() as runner:
            runner.get_loop().run_until_complete(work())

    began = threading.Event()

    async def work():
        began.set()
        await hang()

    run = bench.start(by_run_sync, tasks, work) if in_job else bench.start(run_sync, work)
    assert (await stop(bench, run, began.is_set)).liveness == "exited"


async def test_jobs_that_a_sync_agent_collects_one_by_one_are_all_cut(
    bench, server, sync_model, closing
):
    pool = closing.enter_context(ThreadPoolExecutor(2))

    def agent():
        futures = [pool.submit(sync_model.ask, "model:hang") for _ in range(2)]
        return [future.result() for future in futures]

    outcome = await stop(bench, bench.start(agent), lambda: len(server.requests) == 2)
    assert (outcome.liveness, outcome.left_running) == ("exited", ())


async def test_so_are_threads_that_it_joins_one_by_one(bench, server, sync_model):
    def ask():
        with suppress(sync_model.errors):
            sync_model.ask("model:hang")

    def agent():
        threads = [threading.Thread(target=ask) for _ in range(2)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()

    run = bench.start(agent)
    outcome = await stop(bench, run, lambda: len(server.requests) == 2 and a_thread_is_in("join"))
    assert (outcome.liveness, outcome.left_running) == ("exited", ())


@pytest.mark.parametrize("kind", ["task", "job", "thread"])
async def test_the_model_calls_of_work_that_it_polls_are_cut(
    bench, server, model, sync_model, tasks, kind
):
    def ask():
        with suppress(sync_model.errors):
            sync_model.ask("model:hang")

    async def agent():
        if kind == "thread":
            (work := threading.Thread(target=ask)).start()
        elif kind == "job":
            work = asyncio.get_running_loop().run_in_executor(None, ask)
        else:
            work = tasks.start(model.ask("model:hang"))
        while work.is_alive() if kind == "thread" else not work.done():
            await asyncio.sleep(0.01)  # And tell the chat that the agent is typing.

    outcome = await stop(bench, bench.start(agent), lambda: server.stalls)
    assert (outcome.liveness, outcome.left_running) == ("exited", ())


async def test_a_job_that_it_waits_for_and_that_has_not_begun_never_does(bench, gate, closing):
    pool, jobs = closing.enter_context(ThreadPoolExecutor(1)), []
    closing.callback(gate.open)
    pool.submit(gate.block_here)

    async def agent():
        jobs.append(pool.submit(print, "too late"))
        await asyncio.wait([asyncio.wrap_future(jobs[0])])

    await stop(bench, bench.start(agent))
    assert jobs[0].cancelled()


async def test_a_stopped_sync_agent_cannot_call_the_model_from_a_new_thread(
    bench, server, sync_model, gate
):
    results, is_done = [], threading.Event()

    def call():
        try:
            results.append(sync_model.ask("hello"))
        except sync_model.errors as error:
            results.append(error)
        is_done.set()

    def agent():
        gate.block_here()
        threading.Thread(target=call).start()
        is_done.wait(60)

    await abandon(bench, bench.start(agent), gate)
    gate.open()
    await until(lambda: results)
    assert server.requests == []


@in_sdk_group
async def test_an_upload_that_was_cut_is_not_sent_again(bench, closing):
    import openai

    uploads = []

    async def take(reader, writer):
        closing.callback(writer.close)
        uploads.append(await reader.readuntil(b"the document"))

    server = await asyncio.start_server(take, "127.0.0.1", 0)
    closing.callback(server.close)
    url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/v1"
    client = closing.enter_context(openai.OpenAI(base_url=url, api_key="unused", max_retries=1))

    async def agent():
        document = ("a.txt", b"the document")
        await asyncio.to_thread(client.files.create, file=document, purpose="user_data")

    assert (await stop(bench, bench.start(agent), lambda: uploads)).liveness == "exited"
    assert len(uploads) == 1


# Producers.


class Stream:
    """As a framework's streamed result: a task makes the turn's calls, and its queue is read."""

    def __init__(self, tasks, has_called):
        self.events, self.go_on, self.calls = asyncio.Queue(), asyncio.Event(), 0
        self.task = tasks.start(self.produce(has_called))

    async def produce(self, has_called):
        if not has_called:
            await self.go_on.wait()
        while True:
            with current().api_call():
                self.calls += 1
            self.events.put_nowait("delta")
            await self.go_on.wait()
            await asyncio.sleep(0)


@pytest.mark.parametrize("has_hooks", [True, False])
@pytest.mark.parametrize("has_called", [True, False])
async def test_a_producer_makes_no_more_model_calls(
    bench, tasks, instrumented, has_called, has_hooks
):
    has_hooks or instrumented()
    streams = []

    async def agent():
        streams.append(stream := Stream(tasks, has_called))
        while True:
            await stream.events.get()

    await stop(bench, bench.start(agent))
    streams[0].go_on.set()
    await turns()
    assert streams[0].task.done()
    assert streams[0].calls == has_called


async def test_nor_does_one_whose_reader_was_busy_elsewhere(bench, tasks):
    streams = []

    async def agent():
        streams.append(stream := Stream(tasks, has_called=True))
        await stream.events.get()
        await hang()  # It is sending the delta to the chat.

    await stop(bench, bench.start(agent))
    assert streams[0].task.cancelled()


@pytest.mark.parametrize("is_busy", [False, True])
async def test_a_producer_thread_is_cut_and_makes_no_more_calls(bench, server, sync_model, is_busy):
    loop, errors = asyncio.get_running_loop(), []

    def produce(events):
        loop.call_soon_threadsafe(events.put_nowait, "thinking")
        for prompt in ("model:hang", "hello"):
            try:
                sync_model.ask(prompt)
            except sync_model.errors as error:
                errors.append(error)

    async def agent():
        threading.Thread(target=produce, args=(events := asyncio.Queue(),)).start()
        await events.get()
        await (hang() if is_busy else events.get())

    outcome = await stop(bench, bench.start(agent), lambda: server.stalls)
    assert (outcome.liveness, len(errors), len(server.requests)) == ("exited", 2, 1)


@pytest.mark.parametrize("submit", [asyncio.to_thread, anyio.to_thread.run_sync])
async def test_so_is_a_producer_in_a_pool(bench, server, sync_model, tasks, submit):
    loop, ended = asyncio.get_running_loop(), threading.Event()

    def produce(events):
        try:
            loop.call_soon_threadsafe(events.put_nowait, sync_model.ask("model:hang"))
        finally:
            ended.set()

    async def agent():
        tasks.start(submit(produce, events := asyncio.Queue()))
        await events.get()

    outcome = await stop(bench, bench.start(agent), lambda: server.stalls)
    assert (outcome.liveness, ended.is_set()) == ("exited", True)


async def test_a_sync_agents_producer_starts_no_more_tools(bench, gate):
    results = []

    def produce(events):
        with current().api_call():
            gate.block_here()
        try:
            with current().tool("send_email"):
                results.append("sent")
        except Interrupted as error:
            results.append(error)
        events.put(None)

    def agent():
        threading.Thread(target=produce, args=(events := queue.Queue(),)).start()
        read(events)

    def read(events):
        events.get()

    run = bench.start(agent)
    await bench.reach(run, lambda: a_thread_is_in("read"))
    assert (await abandon(bench, run, gate)).liveness == "live"
    gate.open()
    assert isinstance((await until(lambda: results))[0], Interrupted)
