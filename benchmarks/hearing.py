"""What `instrument()` adds on each HTTP stack: to a request outside a run, and to a delta in one.

The requests go straight to the HTTP library, and a delta is only parsed as JSON. An SDK does more
work for each, so under one the ratios are lower.
"""

import contextlib
import json
import multiprocessing
import socket
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import Any, NamedTuple

from stallwatch import Supervisor, instrument

from .costs import Trial, medians

STACKS = ("httpx2", "httpx", "requests", "aiohttp")
REQUESTS = 20
DELTAS = 200
# As from a model, each delta arrives by itself: this is far more than a client needs to read one.
GAP = 0.0002

EVENT = (
    b'data: {"id":"c","object":"chat.completion.chunk","created":1,"model":"m","choices":'
    b'[{"index":0,"delta":{"content":" word"},"finish_reason":null}]}\n\n'
)


class Client(NamedTuple):
    get: Callable[[], Awaitable[object]]
    stream: Callable[[str], Any]  # An agent. It takes a path, and gives the CPU for each delta.


def _answer(connection: socket.socket) -> None:
    head = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\n"
    head += b"transfer-encoding: chunked\r\n\r\n"
    chunk = b"%x\r\n%b\r\n" % (len(EVENT), EVENT)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    while request := connection.recv(65536):
        if request.startswith(b"GET"):
            connection.sendall(b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\n{}")
        elif request.startswith(b"POST /backlog"):
            connection.sendall(head + chunk * DELTAS + b"0\r\n\r\n")
        else:
            for piece in (head, *[chunk] * DELTAS, b"0\r\n\r\n"):
                connection.sendall(piece)
                time.sleep(GAP)


def _serve(listener: socket.socket) -> None:
    while True:
        threading.Thread(target=_answer, args=(listener.accept()[0],), daemon=True).start()


@contextlib.contextmanager
def _server() -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        context = multiprocessing.get_context("spawn")
        process = context.Process(target=_serve, args=(listener,), daemon=True)
        process.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            process.kill()


@contextlib.asynccontextmanager
async def _client(stack: str, url: str) -> AsyncIterator[Client]:
    library = __import__(stack)

    async def get() -> None:
        session.get(url)

    async def get_async() -> None:
        async with session.get(url) as response:
            await response.read()

    def stream(path: str) -> float:
        is_requests = stack == "requests"
        send = session.request if is_requests else session.stream
        with send("POST", url + path, **({"stream": True} if is_requests else {})) as response:
            began = time.thread_time()
            deltas = [json.loads(line[6:]) for line in response.iter_lines() if line]
            return (time.thread_time() - began) / len(deltas)

    async def stream_async(path: str) -> float:
        async with session.post(url + path) as response:
            began = time.thread_time()
            deltas = [json.loads(line[6:]) async for line in response.content if line.strip()]
            return (time.thread_time() - began) / len(deltas)

    if stack == "aiohttp":
        async with library.ClientSession() as session:
            yield Client(get_async, stream_async)
    else:
        session = library.Session() if stack == "requests" else library.Client(trust_env=False)
        if stack == "requests":
            session.trust_env = False
        with session:
            yield Client(get, stream)


async def _with_and_without(trial: Trial, rounds: int) -> list[float]:
    async def instrumented() -> float:
        undo = instrument()
        try:
            return await trial()
        finally:
            undo()

    async def plain() -> float:
        instrument()()  # Changing a class empties the interpreter's caches, so both sides do it.
        return await trial()

    return await medians(instrumented, plain, rounds=rounds)


async def _measure(client: Client, supervisor: Supervisor) -> dict[str, list[float]]:
    async def request() -> float:
        for _ in range(3):
            await client.get()
        began = time.thread_time()
        for _ in range(REQUESTS):
            await client.get()
        return (time.thread_time() - began) / REQUESTS

    def delta(pace: str) -> Trial:
        async def trial() -> float:
            return (await supervisor.run(client.stream, f"/{pace}/v1/chat/completions")).value

        return trial

    return {
        "request": await _with_and_without(request, 151),
        "delta": await _with_and_without(delta("paced"), 41),
        "backlog": await _with_and_without(delta("backlog"), 101),
    }


async def each_stack() -> dict[str, dict[str, list[float]]]:
    """For each stack and measure, the CPU time with `instrument()` and without."""
    figures = {}
    with _server() as url:
        async with Supervisor() as supervisor:
            for stack in STACKS:
                async with _client(stack, url) as client:
                    figures[stack] = await _measure(client, supervisor)
    return figures
