"""What one call or one run costs. Rivals take turns in one process, and each figure is a median."""

import asyncio
import gc
import multiprocessing
import random
import socket
import statistics
import subprocess
import sys
import time
import timeit
from collections.abc import Awaitable, Callable
from typing import Any

from stallwatch import Isolated, Limits, Supervisor, current, instrument

from . import poll_loop

ROUNDS = 101
DELTAS = 300

Trial = Callable[[], Awaitable[float]]


async def medians(*trials: Trial, rounds: int = ROUNDS) -> list[float]:
    """Many short rounds in shuffled order, so that a slow spell of the machine hits all alike."""
    dice, samples = random.Random(1), {trial: [await trial()] for trial in trials}
    for _ in range(rounds):
        for trial in dice.sample(trials, len(trials)):
            samples[trial].append(await trial())
    return [statistics.median(taken[1:]) for taken in samples.values()]


def cpu_for_each(call: Callable[[], Awaitable[object]], count: int) -> Trial:
    async def trial() -> float:
        began = time.process_time()
        for _ in range(count):
            await call()
        return (time.process_time() - began) / count

    return trial


async def nothing(*_: object) -> None:
    pass


def nothing_in_thread(*_: object) -> None:
    pass


async def touch() -> list[float]:
    """Inside a tool, with all the step limits on."""

    def cpu(statement: str, count: int, **names: object) -> float:
        timer = timeit.Timer(statement, timer=time.process_time, globals=names)
        return timer.timeit(count) / count

    async def agent() -> float:
        with current().tool("work"):
            return cpu("tracker.touch('delta')", 50_000, tracker=current())

    async def ours() -> float:
        return (await supervisor.run(agent, limits=step_limits)).value

    async def theirs() -> float:
        loop = asyncio.get_running_loop()
        async with asyncio.timeout(1800) as timeout:
            return cpu("t.reschedule(loop.time() + 1800)", 2000, t=timeout, loop=loop)

    step_limits = Limits(first_token_timeout=300, call_idle_timeout=60, tool_idle_timeout=600)
    async with Supervisor() as supervisor:
        return await medians(ours, theirs)


async def task_run() -> list[float]:
    async with Supervisor() as supervisor:
        return await medians(
            cpu_for_each(lambda: supervisor.run(nothing), 400),
            cpu_for_each(lambda: asyncio.wait_for(asyncio.create_task(nothing()), 1800), 400),
        )


async def thread_run() -> list[float]:
    async with Supervisor() as supervisor:
        return await medians(
            cpu_for_each(lambda: supervisor.run(nothing_in_thread), 200),
            cpu_for_each(lambda: poll_loop.supervise(nothing_in_thread, 1800), 200),
        )


async def isolated_run() -> list[float]:
    """In elapsed time, as the CPU of a child is not this process's."""

    def elapsed(call: Callable[[], Awaitable[object]]) -> Trial:
        async def trial() -> float:
            began = time.perf_counter()
            await call()
            return time.perf_counter() - began

        return trial

    bare = [sys.executable, "-c", "import asyncio"]
    async with Supervisor() as supervisor:
        return await medians(
            elapsed(lambda: supervisor.run(Isolated(int))),
            elapsed(lambda: asyncio.to_thread(subprocess.run, bare, check=True)),
            rounds=15,
        )


def _serve_deltas(listener: socket.socket) -> None:
    event = (
        b'data: {"id":"c","object":"chat.completion.chunk","created":1,"model":"m","choices":'
        b'[{"index":0,"delta":{"content":" word %d"},"finish_reason":null}]}\n\n'
    )
    head = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\nconnection: close\r\n"
    events = (event % number for number in range(DELTAS))
    body = b"".join(b"%x\r\n%s\r\n" % (len(each), each) for each in events) + b"0\r\n\r\n"
    while True:
        with listener.accept()[0] as connection:
            while not connection.recv(65536).endswith(b"}"):
                pass
            connection.sendall(head + b"transfer-encoding: chunked\r\n\r\n" + body)


async def turn() -> list[float]:
    """The CPU of three streamed calls: in a run, in one with `repeat_limit`, and bare."""
    import openai

    async def agent() -> None:
        for _ in range(3):
            messages: Any = [{"role": "user", "content": "hi"}]
            async for _ in await create(model="m", messages=messages, stream=True):
                pass

    def trial(call: Callable[[], Awaitable[object]], *, is_bare: bool = False) -> Trial:
        async def run() -> float:
            undo = instrument()  # Changing a class empties the interpreter's caches, so all do it.
            if is_bare:
                undo()
            gc.collect(1)
            try:
                return await cpu_for_each(call, 1)()
            finally:
                undo()

        return run

    with socket.create_server(("127.0.0.1", 0)) as listener:
        context = multiprocessing.get_context("spawn")
        server = context.Process(target=_serve_deltas, args=(listener,), daemon=True)
        server.start()
        url, counting = f"http://127.0.0.1:{listener.getsockname()[1]}/v1", Limits(repeat_limit=10)
        try:
            async with (
                Supervisor() as supervisor,
                openai.AsyncOpenAI(base_url=url, api_key="-") as sdk,
            ):
                create = sdk.chat.completions.create
                return await medians(
                    trial(lambda: supervisor.run(agent)),
                    trial(lambda: supervisor.run(agent, limits=counting)),
                    trial(agent, is_bare=True),
                )
        finally:
            server.kill()
