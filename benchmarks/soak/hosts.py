"""Hosts drawn at random: gateways whose chats share workers, pools, timers and processes.

`await faults_of(seed)` plays one host twice, under plain `wait_for` and under a supervisor, and
stops its first chat in both. It gives what went wrong. Call `stallwatch.instrument()` first.

A chat is a few steps. A step is two requests, made at the end of a route such as
`gather > queue_worker > to_thread`. Shared parts start on first use, so inside some chat's turn.
"""

import asyncio
import json
import queue
import random
import threading
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from functools import partial

import anyio
import httpx

from stallwatch import Limits, Settings, Supervisor, current
from stallwatch.testing import ManualClock

STOPPED = "ann"
CHATS = (STOPPED, "bob", "cyd")
PATIENCE = 30

# The turn waits for what goes these ways, and nobody else does.
OWN = (
    "task",
    "gather",
    "wait_for",
    "wait",
    "as_completed",
    "task_group",
    "anyio_group",
    "producer",
)
WORKERS = ("queue_worker", "polling_worker", "stream_worker", "dispatcher")
# What goes these ways is to outlive a stop.
SPARED = ("shield", "timer", "batcher")
# A route ends in one of these, or in a plain coroutine.
THREADS = ("to_thread", "anyio_thread", "own_pool", "producer_thread", "thread_worker", "run_sync")
PROCESSES = ("kept_process", "own_process")


@dataclass(frozen=True)
class Step:
    name: str
    route: tuple[str, ...]
    is_model_call: bool
    is_held: bool
    """Whether its first request gets no answer until after the stop."""

    @property
    def is_spared(self) -> bool:
        return any(way in SPARED for way in self.route)


@dataclass(frozen=True)
class Script:
    chats: dict[str, tuple[Step, ...]]
    early: tuple[str, ...]
    """The chats that begin before the stop, in order."""
    times_out: bool
    turns: int | None
    """The stop comes so many turns of the loop after the last began, or else once it is held up."""


def draw(seed: int) -> Script:
    dice = random.Random(seed)
    # Few ways for each host, so that its chats meet in them.
    ways = dice.sample(OWN, 2) + dice.sample(WORKERS + SPARED, 2)
    ends = [(), (), (dice.choice(THREADS),), (dice.choice(THREADS + PROCESSES),)]

    def steps(chat: str) -> tuple[Step, ...]:
        count = dice.randint(1, 2)
        held = dice.randrange(count)
        routes = [
            (*dice.sample(ways, dice.randint(0, 3)), *dice.choice(ends)) for _ in range(count)
        ]
        return tuple(
            Step(f"{chat}-{n}", route, dice.random() < 0.7, n == held)
            for n, route in enumerate(routes)
        )

    others = dice.sample(CHATS[1:], dice.randint(0, 2))
    others.insert(dice.choice([0, 0, len(others)]), STOPPED)
    turns = dice.choice([None, None, None, dice.randrange(40)])
    return Script({chat: steps(chat) for chat in CHATS}, tuple(others), dice.random() < 0.5, turns)


class Host:
    """Each way is a method that takes the rest of the route, as a function, and gives its value."""

    def __init__(self) -> None:
        self.arrived: set[str] = set()
        self.sent_after_stop: set[str] = set()
        self.spared: dict[str, asyncio.Task] = {}
        self.has_stopped = False
        self.answers = asyncio.Event()
        self._closing, self._tasks, self._shared = AsyncExitStack(), [], {}
        self._pool = ThreadPoolExecutor(8)

    async def __aenter__(self) -> "Host":
        enter, self._loop = self._closing.enter_async_context, asyncio.get_running_loop()
        self._server = await asyncio.start_server(self._answer, "127.0.0.1", 0)
        url = f"http://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        self._options = {"base_url": url, "verify": False, "trust_env": False, "timeout": PATIENCE}
        self._client = await enter(httpx.AsyncClient(**self._options))
        self._sync_client = self._closing.enter_context(httpx.Client(**self._options))
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        self.answers.set()
        await asyncio.to_thread(self._pool.shutdown)
        while going := [task for task in self._tasks if not task.done()]:
            for task in going:
                task.cancel()
            await asyncio.wait(going, timeout=0.05)
        for task in self._tasks:
            task.cancelled() or task.exception()
        await self._closing.aclose()
        self._server.close()

    async def chat(self, steps: tuple[Step, ...]) -> list[str]:
        return [await self._follow(step, step.route) for step in steps]

    async def _follow(self, step: Step, route: tuple[str, ...]) -> str:
        if not route:
            return await self._ask(step, self._client)
        if route[0] in PROCESSES or route[0] == "run_sync":
            return await getattr(self, route[0])(step)
        rest = partial(self._follow, step, route[1:])
        if route[0] in THREADS:
            rest = partial(self._ask_blocking, step)
        if route[0] in SPARED:
            rest = partial(self._spare, step, rest)
        return await getattr(self, route[0])(rest)

    # The requests, and the server that answers them.

    def _request(self, step: Step, number: int) -> dict:
        name = f"{step.name}-{number}"
        if self.has_stopped:
            self.sent_after_stop.add(name)
        current().touch(f"asking {name}")
        body = {"model": "m", "messages": [{"role": "user", "content": name}]}
        return {
            "url": "/v1/chat/completions" if step.is_model_call else "/search",
            "params": {"name": name, "held": int(step.is_held and number == 0)},
            "json": body if step.is_model_call else {"query": name},
        }

    async def _ask(self, step: Step, client: httpx.AsyncClient) -> str:
        with current().tool(f"tool {step.name}"):
            return "".join([(await client.post(**self._request(step, n))).text for n in (0, 1)])

    def _ask_blocking(self, step: Step) -> str:
        return "".join(self._sync_client.post(**self._request(step, n)).text for n in (0, 1))

    async def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._tasks.append(asyncio.current_task())
        with suppress(OSError, EOFError, asyncio.CancelledError):
            head = (await reader.readuntil(b"\r\n\r\n")).decode()
            asked = httpx.URL(head.split()[1]).params
            self.arrived.add(asked["name"])
            await reader.readuntil(b'"}' if "/search" in head else b"]}")
            if asked["held"] == "1":
                await self.answers.wait()
            body = json.dumps({"choices": [{"message": {"content": asked["name"]}}]})
            head = f"connection: close\r\ncontent-length: {len(body)}"
            writer.write(f"HTTP/1.1 200 OK\r\n{head}\r\n\r\n{body}".encode())
        writer.close()

    def _start(self, coroutine) -> asyncio.Task:
        self._tasks.append(task := asyncio.create_task(coroutine))
        return task

    def _once(self, name: str, make):
        if name not in self._shared:
            self._shared[name] = make()
        return self._shared[name]

    # Ways that are the turn's own.

    async def task(self, rest):
        return await self._start(rest())

    async def gather(self, rest):
        return (await asyncio.gather(rest(), asyncio.sleep(0)))[0]

    async def wait_for(self, rest):
        return await asyncio.wait_for(rest(), PATIENCE)

    async def wait(self, rest):
        (done,), _ = await asyncio.wait([self._start(rest())])
        return done.result()

    async def as_completed(self, rest):
        return await next(asyncio.as_completed([self._start(rest())]))

    async def task_group(self, rest):
        async with asyncio.TaskGroup() as group:
            task = group.create_task(rest())
        return task.result()

    async def anyio_group(self, rest):
        reply = Future()
        async with anyio.create_task_group() as group:
            group.start_soon(_serve, rest, reply)
        return reply.result()

    async def producer(self, rest):
        items = asyncio.Queue()

        async def produce():
            await _serve(rest, reply := Future())
            items.put_nowait(reply)

        self._start(produce())
        return (await items.get()).result()

    # Workers. There are enough of each that a request which is held blocks no other.

    def _hire(self, take, handle=None) -> None:
        async def work():
            while True:
                with suppress(TimeoutError):
                    await (handle or _serve)(*await take())

        for _ in CHATS:
            self._start(work())

    async def _by_queue(self, name: str, rest, take, handle=None):
        def make():
            self._hire(partial(take, jobs := asyncio.Queue()), handle)
            return jobs

        self._once(name, make).put_nowait((rest, reply := self._loop.create_future()))
        return await reply

    async def queue_worker(self, rest):
        return await self._by_queue("queue", rest, asyncio.Queue.get)

    async def polling_worker(self, rest):
        return await self._by_queue("polled", rest, lambda jobs: asyncio.wait_for(jobs.get(), 99))

    async def dispatcher(self, rest):
        async def hand_on(*item):
            self._start(_serve(*item))

        return await self._by_queue("dispatched", rest, asyncio.Queue.get, hand_on)

    async def stream_worker(self, rest):
        def make():
            ends = anyio.create_memory_object_stream(len(CHATS))
            sender, receiver = map(self._closing.enter_context, ends)
            self._hire(receiver.receive)
            return sender

        await self._once("stream", make).send((rest, reply := self._loop.create_future()))
        return await reply

    # Ways that outlive a stop.

    async def _spare(self, step: Step, rest):
        self.spared.setdefault(step.name, asyncio.current_task())
        return await rest()

    async def shield(self, rest):
        return await asyncio.shield(self._start(rest()))

    async def timer(self, rest):
        self._loop.call_soon(lambda: self._start(rest()))
        await asyncio.sleep(0)
        return "armed"

    async def batcher(self, rest):
        """Its list is no queue, so nothing shows whose work it is doing."""
        waiting, wanted = deque(), asyncio.Event()

        async def work():
            while await wanted.wait():
                wanted.clear()
                while waiting:
                    started, job = waiting.popleft()
                    started.append(self._start(job()))

        shared = self._once("batcher", lambda: (waiting, wanted, self._start(work())))
        shared[0].append((started := [], rest))
        shared[1].set()
        while not started:
            await asyncio.sleep(0)
        return await asyncio.shield(started[0])

    # Threads.

    async def to_thread(self, ask):
        return await self._loop.run_in_executor(None, ask)

    async def anyio_thread(self, ask):
        return await anyio.to_thread.run_sync(ask)

    async def own_pool(self, ask):
        return await asyncio.wrap_future(self._pool.submit(ask))

    async def run_sync(self, step: Step):
        async def ask():
            async with httpx.AsyncClient(**self._options) as client:
                return await self._ask(step, client)

        return await asyncio.to_thread(lambda: asyncio.run(ask()))

    async def producer_thread(self, ask):
        items, loop = asyncio.Queue(), self._loop

        def produce():
            _serve_blocking(ask, reply := Future())
            with suppress(RuntimeError):  # The loop has been closed.
                loop.call_soon_threadsafe(items.put_nowait, reply)

        threading.Thread(target=produce, daemon=True).start()
        return (await items.get()).result()

    async def thread_worker(self, ask):
        def work(jobs):
            while item := jobs.get():
                _serve_blocking(*item)

        def make():
            jobs = queue.Queue()
            for _ in CHATS:
                threading.Thread(target=work, args=(jobs,), daemon=True).start()
                self._closing.callback(jobs.put, None)
            return jobs

        self._once("threads", make).put((ask, reply := Future()))
        return await asyncio.wrap_future(reply)

    # Processes.

    async def _cat(self) -> asyncio.subprocess.Process:
        async def end():
            process.stdin.close()
            await process.wait()

        process = await asyncio.create_subprocess_exec("cat", stdin=-1, stdout=-1)
        self._closing.push_async_callback(end)
        return process

    async def _hold(self, step: Step) -> None:
        self.arrived.add(f"{step.name}-0")
        if step.is_held:
            await self.answers.wait()

    async def kept_process(self, step: Step):
        """One for all chats, with a task that reads its replies and one that watches it."""

        async def read(process):
            async for line in process.stdout:
                self._shared[line].put_nowait(line.decode())

        async def start():
            process = await self._cat()
            self._start(read(process))
            self._start(process.wait())
            return process

        process = await asyncio.shield(self._once("process", lambda: self._start(start())))
        for number in (0, 1):
            replies = self._shared[line := f"{step.name}-{number}\n".encode()] = asyncio.Queue()
            process.stdin.write(line)
            reply = await replies.get()
            await self._hold(step)
        return reply

    async def own_process(self, step: Step):
        async def feed():
            await self._hold(step)
            process.stdin.write(f"{step.name}\n".encode())

        process = await asyncio.shield(self._start(self._cat()))
        self._start(feed())
        return (await process.stdout.readline()).decode()


async def _serve(job, reply) -> None:
    try:
        value = await job()
    except Exception as error:
        reply.done() or reply.set_exception(error)
    else:
        reply.done() or reply.set_result(value)


def _serve_blocking(job, reply: Future) -> None:
    if reply.set_running_or_notify_cancel():
        try:
            reply.set_result(job())
        except Exception as error:
            reply.set_exception(error)


async def _play(script: Script, host: Host, start, stop) -> dict[str, object]:
    """Gives how the other chats ended, and the work that was to outlive the stop."""
    chats = {}
    for chat in script.early:
        chats[chat] = start(chat)
        if chat == script.early[-1] and script.turns is not None:
            for _ in range(script.turns):
                await asyncio.sleep(0)
        else:
            held = next(step for step in script.chats[chat] if step.is_held)
            while f"{held.name}-0" not in host.arrived:
                await asyncio.sleep(0.001)
    await stop(chats[STOPPED])
    chats |= {chat: start(chat) for chat in CHATS if chat not in chats}
    host.answers.set()
    del chats[STOPPED]
    endings = dict(zip(chats, await asyncio.gather(*chats.values()), strict=True))
    while unseen := host.spared.keys() - endings.keys():
        for name in unseen:
            (endings[name],) = await asyncio.gather(host.spared[name], return_exceptions=True)
    return endings


async def _under_wait_for(script: Script) -> dict[str, object]:
    async def stop(chat: asyncio.Task) -> None:
        chat.cancel()
        await asyncio.wait([chat], timeout=0.05)  # A task group of anyio waits for its thread.

    async def turn(chat: str) -> list[str]:
        return await asyncio.wait_for(asyncio.create_task(host.chat(script.chats[chat])), PATIENCE)

    def start(chat: str) -> asyncio.Task:
        return asyncio.create_task(turn(chat))

    async with Host() as host:
        return await _play(script, host, start, stop)


async def faults_of(seed: int) -> list[str]:
    script, clock, events, runs = draw(seed), ManualClock(), [], {}

    async def turn(chat: str) -> list[str]:
        value = await host.chat(script.chats[chat])
        await (asyncio.Event() if chat == STOPPED else host.answers).wait()
        return value

    async def ending(chat: str) -> object:
        outcome = await runs[chat].wait()
        return outcome.value if outcome.ok else f"{outcome.state}: {outcome.error!r}"

    def start(chat: str) -> asyncio.Task:
        limits = Limits(idle_timeout=60) if chat == STOPPED else None
        runs[chat] = supervisor.start(turn, chat, session=chat, limits=limits)
        return asyncio.create_task(ending(chat))

    async def stop(chat: asyncio.Task) -> None:
        while script.times_out and runs[STOPPED].state != "timed_out":
            await clock.advance(60)
        runs[STOPPED].cancel()
        host.has_stopped = True
        await asyncio.wait([chat], timeout=0.05)

    settings = Settings(idle_timeout="off", interrupt_grace="100h")
    async with asyncio.timeout(PATIENCE):
        expected = await _under_wait_for(script)
        async with (
            Host() as host,
            Supervisor(settings, on_event=events.append, clock=clock) as supervisor,
        ):
            endings = await _play(script, host, start, stop)
            outcome = await runs[STOPPED].wait()
            faults = [] if outcome.liveness == "exited" else [f"it is {outcome.liveness}"]
            faults += _unstopped(script, host)
    for name, found in endings.items():
        # Where the stop comes at random, the two plays may have begun different work.
        if found != expected.get(name, found) or isinstance(found, BaseException):
            faults.append(f"{name} ended with {found!r}, not {expected.get(name)!r}")
    for chat, run in runs.items():
        told = [event for event in events if event.run_id == run.id]
        outcome = await run.wait()
        text = repr((told, outcome.message, outcome.activity, outcome.stack, outcome.left_running))
        faults += [f"{chat} was told of {o}" for o in CHATS if o != chat and f"{o}-" in text]
    return faults


def _unstopped(script: Script, host: Host) -> list[str]:
    late = host.sent_after_stop & host.arrived
    return [
        f"{step.name} called the model after the stop"
        for step in script.chats[STOPPED]
        if step.is_model_call and not step.is_spared and late & {f"{step.name}-{n}" for n in (0, 1)}
    ]
