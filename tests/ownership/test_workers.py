"""Work follows the item: a worker works for the run that gave it, wherever it was started."""

import asyncio
import collections
import copy
import queue
import threading
import weakref
from concurrent.futures import Future, ThreadPoolExecutor

import anyio
import pytest

from examples.model_server import REPLY
from stallwatch import Limits, current
from tests.ownership.support import HELD, HELD_REPLY, answer_with, asked, new_future, release, stop
from tests.support import a_thread_is_in, hang, turns, until

pytestmark = pytest.mark.usefixtures("instrumented")
KINDS = ["asyncio", "wait_for", "anyio", "dispatcher", "thread"]


class Worker:
    """Asks the model for every chat. It starts on first use, so inside a turn."""

    def __init__(self, kind, model, tasks, closing):
        self.kind, self.model, self.tasks, self.closing = kind, model, tasks, closing
        self.put, self.results = None, []

    async def ask(self, prompt):
        self.put = self.put or self.start()
        reply = Future() if self.kind == "thread" else new_future()
        self.put((prompt, reply))
        return await asyncio.wrap_future(reply)

    def start(self):
        if self.kind == "thread":
            threading.Thread(target=self.serve_blocking, args=(jobs := queue.Queue(),)).start()
            self.closing.callback(jobs.put, None)
            return jobs.put
        if self.kind == "anyio":
            sender, receiver = map(self.closing.enter_context, anyio.create_memory_object_stream(9))
            self.tasks.start(self.serve(receiver.receive))
            return sender.send_nowait
        jobs = asyncio.Queue()
        polls = self.kind == "wait_for"
        self.tasks.start(
            self.serve(lambda: asyncio.wait_for(jobs.get(), 99) if polls else jobs.get())
        )
        return jobs.put_nowait

    async def serve(self, take):
        while True:
            work = self.handle(*await take())
            self.tasks.start(work) if self.kind == "dispatcher" else await work

    async def handle(self, prompt, reply):
        with current().tool(f"asking {prompt}"):
            self.results.append(await answer_with(reply, self.model.ask(prompt)))

    def serve_blocking(self, jobs):
        for prompt, reply in iter(jobs.get, None):
            is_wanted = reply.set_running_or_notify_cancel()
            try:
                with current().tool(f"asking {prompt}"):
                    self.results.append(self.model.ask(prompt))
            except Exception as error:
                self.results.append(error)
            if is_wanted:
                reply.set_result(self.results[-1])


@pytest.fixture(params=KINDS)
def worker(request, connect, tasks, closing):
    model = connect("httpx" if request.param == "thread" else "httpx-async")
    return Worker(request.param, model, tasks, closing)


async def start_it_and_hang(bench, worker):
    async def agent():
        await worker.ask("hello")
        await hang()

    run = bench.start(agent)
    await bench.reach(run, lambda: worker.results)
    return run


async def test_it_serves_the_next_chat_after_its_starters_stop(bench, worker):
    await stop(bench, await start_it_and_hang(bench, worker))
    assert (await bench.run(worker.ask, "hello")).value == REPLY


async def test_its_work_counts_for_the_chat_that_gave_it_and_no_other(bench, server, worker):
    starter = await start_it_and_hang(bench, worker)
    other = bench.start(worker.ask, f"a secret {HELD}")
    await bench.reach(other, asked(server, 2))
    assert other.activity.current_tool == f"asking a secret {HELD}"
    assert (starter.activity.api_call_count, other.activity.api_call_count) == (1, 1)
    outcome = await stop(bench, starter)
    assert "secret" not in repr((outcome.activity, outcome.message))
    release(server)
    assert (await bench.outcome(other)).value == HELD_REPLY


async def test_the_request_that_it_is_stuck_on_fails_alone(bench, server, worker):
    stuck = bench.start(worker.ask, "model:hang")
    await bench.reach(stuck, lambda: server.stalls)
    other = bench.start(worker.ask, "hello")
    assert (await stop(bench, stuck)).liveness == "exited"
    assert (await bench.outcome(other)).value == REPLY
    await until(lambda: len(worker.results) == 2)
    assert any(isinstance(each, worker.model.errors) for each in worker.results)


@pytest.mark.parametrize("worker", ["asyncio", "thread"], indirect=True)
async def test_a_stopped_chats_item_that_was_still_queued_is_not_sent(bench, server, worker):
    first = bench.start(worker.ask, HELD)
    await bench.reach(first, asked(server))
    await stop(bench, bench.start(worker.ask, "too late"))
    release(server)
    assert (await bench.run(worker.ask, "hello")).value == REPLY
    assert [request.prompt for request in server.requests] == [HELD, "hello"]


@pytest.mark.parametrize("worker", ["asyncio"], indirect=True)
async def test_a_request_that_goes_through_two_workers_is_cut(
    bench, server, worker, tasks, closing
):
    outer = Worker("dispatcher", worker, tasks, closing)
    await stop(bench, bench.start(outer.ask, "model:hang"), lambda: server.stalls)
    assert (await bench.run(outer.ask, "hello")).value == REPLY


async def test_on_a_queue_with_no_hook_another_chats_request_is_not_cut(bench, server, sync_model):
    jobs = queue.SimpleQueue()

    def serve():
        prompt, reply = jobs.get()
        reply.set_result(sync_model.ask(prompt))

    async def starter():
        threading.Thread(target=serve).start()
        await hang()

    async def ask():
        jobs.put((HELD, reply := Future()))
        return await asyncio.wrap_future(reply)

    first, other = bench.start(starter), bench.start(ask, limits=Limits(idle_timeout="off"))
    await bench.time_out(first, asked(server))
    release(server)
    assert (await bench.outcome(other)).value == HELD_REPLY


async def test_an_item_that_the_turn_does_not_wait_for_is_done(bench, server, model, tasks):
    saves, saved = asyncio.Queue(), new_future()

    async def save():
        await answer_with(saved, model.ask(await saves.get()))

    async def agent():
        tasks.start(save())
        saves.put_nowait(HELD)
        await hang()

    await stop(bench, bench.start(agent), asked(server))
    release(server)
    assert await saved == HELD_REPLY


async def test_a_batch_that_holds_another_chats_item_is_not_cut(bench, server, model, tasks):
    jobs = asyncio.Queue()

    async def embed():
        batch = [await jobs.get(), await jobs.get()]
        value = await answer_with(new_future(), model.ask(HELD))
        for _, reply in batch:
            reply.done() or reply.set_result(value)

    async def agent():
        jobs.put_nowait(("text", reply := new_future()))
        return await reply

    tasks.start(embed())
    first, last = bench.start(agent), bench.start(agent)
    await stop(bench, last, asked(server))
    release(server)
    assert (await bench.outcome(first)).value == HELD_REPLY


async def test_an_item_that_is_put_back_for_another_try_stays_its_chats(bench, tasks):
    jobs, seen = asyncio.Queue(), []

    async def serve():
        while name := await jobs.get():
            if name not in seen:
                jobs.put_nowait(name)
            seen.append(name)
            current().touch(f"try {seen.count(name)} for {name}")

    async def agent(name):
        jobs.put_nowait(name)
        await hang()

    runs = [bench.start(agent, name) for name in ("ann", "bob")]
    await turns()
    tasks.start(serve())
    await turns()
    assert [run.activity.last_activity_desc for run in runs] == ["try 2 for ann", "try 2 for bob"]


async def test_a_worker_that_replies_on_a_queue_is_no_producer(bench, server, model, tasks):
    class Service:
        def __init__(self):
            self.jobs, self.replies = asyncio.Queue(), {}

        async def serve(self):
            while True:
                prompt, replies = await self.jobs.get()
                replies.put_nowait(await answer_with(new_future(), model.ask(prompt)))

        async def ask(self, prompt):
            tasks or tasks.start(self.serve())
            self.jobs.put_nowait((prompt, self.replies.setdefault(prompt, asyncio.Queue())))
            return await self.replies[prompt].get()

    service = Service()
    await stop(bench, bench.start(service.ask, "model:hang"), lambda: server.stalls)
    assert (await bench.run(service.ask, "hello")).value == REPLY


async def test_nor_is_one_that_takes_its_work_from_a_deque(bench, server, model, tasks):
    class Service:
        def __init__(self):
            self.jobs, self.has_jobs = collections.deque(), asyncio.Event()

        async def serve(self):
            while await self.has_jobs.wait():
                self.has_jobs.clear()
                while self.jobs:
                    prompt, replies = self.jobs.popleft()
                    replies.put_nowait(None)
                    replies.put_nowait(await model.ask(prompt))

        async def ask(self, prompt):
            tasks or tasks.start(self.serve())
            self.jobs.append((prompt, replies := asyncio.Queue()))
            self.has_jobs.set()
            return await replies.get() or await replies.get()

    service = Service()
    await stop(bench, bench.start(service.ask, HELD), lambda: server.requests)
    assert not tasks[0].done()
    release(server)
    assert (await bench.run(service.ask, "hello")).value == REPLY


async def test_a_connections_reader_that_the_turn_only_watches_goes_on(bench, tasks):
    async def agent():
        reader = tasks.start(hang())
        await asyncio.wait([new_future(), reader], return_when=asyncio.FIRST_COMPLETED)

    outcome = await stop(bench, bench.start(agent))
    assert outcome.left_running == ("task hang",)
    assert not tasks[0].done()


async def test_a_worker_that_has_made_its_own_queue_works_for_each_chat(bench, model, tasks):
    inbox = new_future()

    async def serve():
        inbox.set_result(requests := asyncio.Queue())
        while True:
            await answer_with(await requests.get(), model.ask("hello"))

    async def first():
        tasks.start(serve())
        await hang()

    async def second():
        (await inbox).put_nowait(reply := new_future())
        return await reply

    starter = bench.start(first)
    assert (await bench.run(second)).activity.api_call_count == 1
    assert starter.activity.api_call_count == 0


@pytest.mark.parametrize("in_threads", [False, True])
async def test_the_items_of_a_queue_that_the_turn_joins_are_cut(
    bench, server, model, sync_model, tasks, in_threads
):
    prompts, errors = queue.Queue() if in_threads else asyncio.Queue(), []

    async def serve():
        while True:
            errors.append(await answer_with(new_future(), model.ask(await prompts.get())))

    def serve_in_thread():
        for _ in range(2):
            try:
                sync_model.ask(prompts.get())
            except sync_model.errors as error:
                errors.append(error)
            prompts.task_done()

    def begin():
        prompts.put_nowait("model:hang")
        prompts.put_nowait("hello")
        threading.Thread(target=serve_in_thread).start() if in_threads else tasks.start(serve())
        return prompts.join()

    async def agent():
        await begin()

    run = bench.start(begin if in_threads else agent)
    await stop(bench, run, lambda: server.stalls and (not in_threads or a_thread_is_in("join")))
    await until(lambda: errors)
    assert isinstance(errors[0], Exception)


async def test_a_worker_that_takes_an_item_while_it_is_being_started_works_for_each_chat(bench):
    requests, seen, has_taken = queue.Queue(), [], threading.Event()

    def serve():
        for _ in range(2):
            requests.get()
            seen.append(current().snapshot().api_call_count)
            has_taken.set()

    def first():
        with current().api_call():
            requests.put(Future())
        worker = threading.Thread(target=serve)
        worker._started.wait = has_taken.wait  # As when the new thread runs first.
        worker.start()
        current().sleep_blocking(60)

    async def second():
        requests.put(Future())
        await until(lambda: len(seen) == 2)

    bench.start(first)
    await until(has_taken.is_set)
    await bench.run(second)
    assert seen == [1, 0]


async def test_a_turn_that_borrows_from_a_queue_stays_in_its_run(bench, model):
    keys = asyncio.Queue()
    keys.put_nowait("key")

    async def borrow():
        key = await keys.get()
        await model.ask("hello")
        keys.put_nowait(key)

    async def agent():
        await asyncio.gather(borrow(), borrow())

    outcomes = await asyncio.gather(bench.run(agent), bench.run(agent))
    assert [outcome.activity.api_call_count for outcome in outcomes] == [2, 2]


async def test_a_pools_thread_that_has_fetched_a_turns_item_does_not_work_for_it(bench, closing):
    tokens, pool = queue.Queue(), closing.enter_context(ThreadPoolExecutor(1))

    async def agent():
        tokens.put("token")
        await hang()

    bench.start(agent)
    await asyncio.wrap_future(pool.submit(tokens.get))
    assert pool.submit(current).result() is current()


async def test_a_handler_that_has_read_a_turns_queue_can_start_the_next(bench):
    tokens = asyncio.Queue()

    async def agent():
        tokens.put_nowait("token")
        await hang()

    async def handler():
        first = bench.start(agent)
        await tokens.get()
        second = bench.start(hang, limits=Limits(idle_timeout="off"))
        await stop(bench, first)
        return second.state

    assert await asyncio.create_task(handler()) == "running"


async def test_a_queue_is_freed_although_an_item_that_was_left_on_it_refers_to_it(bench):
    async def agent():
        items = asyncio.Queue()
        items.put_nowait([items])
        return weakref.ref(items)

    await bench.collected((await bench.run(agent)).value)


async def test_a_queue_that_a_run_has_used_can_be_copied(bench):
    async def agent():
        (items := asyncio.Queue()).put_nowait("item")
        return copy.deepcopy(items).get_nowait()

    assert (await bench.run(agent)).value == "item"
