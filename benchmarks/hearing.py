"""What `instrument()` adds on each HTTP stack: to a request outside a run, and to a delta in one.

Each stream is read in two ways: as programs really read one, and by a bare client that only
iterates over its bytes. A delta's CPU time is what it adds to a reply of one delta.
"""

import contextlib
import functools
import gc
import http.client
import inspect
import itertools
import json
import multiprocessing
import random
import socket
import statistics
import struct
import threading
import time
import zlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import Any, NamedTuple

from stallwatch import Supervisor, instrument

from .costs import Trial

SECONDS_FOR_EACH_FIGURE = 8
FEWEST_ROUNDS = 9
REQUESTS = 4
DELTAS = {"single": 1, "paced": 100, "backlog": 300}
# As from a model, each delta arrives by itself: this is far more than a client needs to read one.
GAP = 0.0002

OPENAI, OLLAMA, BEDROCK = "/v1/chat/completions", "/api/chat", "/model/m/converse-stream"


def _aws_frame(kind: bytes, payload: bytes) -> bytes:
    fields = {
        b":event-type": kind,
        b":content-type": b"application/json",
        b":message-type": b"event",
    }
    headers = b"".join(
        bytes([len(name)]) + name + struct.pack(">BH", 7, len(value)) + value
        for name, value in fields.items()
    )
    frame = struct.pack(">II", len(headers) + len(payload) + 16, len(headers))
    frame += zlib.crc32(frame).to_bytes(4) + headers + payload
    return frame + zlib.crc32(frame).to_bytes(4)


EVENTS = {
    OPENAI: b'data: {"id":"c","object":"chat.completion.chunk","created":1,"model":"m","choices":'
    b'[{"index":0,"delta":{"content":" word"},"finish_reason":null}]}\n\n',
    OLLAMA: b'{"model":"m","created_at":"2026-01-01T00:00:00.000000Z","message":'
    b'{"role":"assistant","content":" word"},"done":false}\n',
    BEDROCK: _aws_frame(b"contentBlockDelta", b'{"contentBlockIndex":0,"delta":{"text":" word"}}'),
}
CONTENT_TYPES = {
    OPENAI: b"text/event-stream",
    OLLAMA: b"application/x-ndjson",
    BEDROCK: b"application/vnd.amazon.eventstream",
}
PROMPT: Any = {"model": "m", "messages": [{"role": "user", "content": "Hi"}], "stream": True}


class Client(NamedTuple):
    get: Callable[[], Awaitable[object]]
    # Two agents, sync or async. Each takes a pace, and reads one stream to its end.
    real: Callable[[str], Any]
    bare: Callable[[str], Any]


class Cost(NamedTuple):
    ratio: float  # The CPU time with `instrument()`, divided by that without.
    without: float


def _answer(connection: socket.socket) -> None:
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    requests = connection.makefile("rb")
    while line := requests.readline():
        method, path, _ = line.decode().split()
        requests.read(int(http.client.parse_headers(requests).get("content-length", 0)))
        if method == "GET":
            connection.sendall(b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\n{}")
            continue
        pace = path.split("/")[1]
        api = path.removeprefix(f"/{pace}")
        head = b"HTTP/1.1 200 OK\r\ncontent-type: %b\r\n" % CONTENT_TYPES[api]
        head += b"transfer-encoding: chunked\r\n\r\n"
        chunk = b"%x\r\n%b\r\n" % (len(EVENTS[api]), EVENTS[api])
        pieces = [head, *[chunk] * DELTAS[pace], b"0\r\n\r\n"]
        for piece in pieces if pace == "paced" else [b"".join(pieces)]:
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


def _httpx_client(session: Any, url: str, api: str, real: Callable[[str], object]) -> Client:
    async def get() -> None:
        session.get(url)

    def bare(pace: str) -> object:
        with session.stream("POST", f"{url}/{pace}{api}", json=PROMPT) as response:
            return list(response.iter_bytes())

    return Client(get, real, bare)


@contextlib.asynccontextmanager
async def _httpx2(url: str) -> AsyncIterator[Client]:
    import httpx2
    import openai

    with httpx2.Client(trust_env=False) as session:
        connect = functools.partial(openai.OpenAI, api_key="unused", http_client=session)
        sdks = {pace: connect(base_url=f"{url}/{pace}/v1") for pace in DELTAS}

        def real(pace: str) -> object:
            return [
                c.choices[0].delta.content for c in sdks[pace].chat.completions.create(**PROMPT)
            ]

        yield _httpx_client(session, url, OPENAI, real)


@contextlib.asynccontextmanager
async def _httpx(url: str) -> AsyncIterator[Client]:
    import httpx
    import ollama

    with httpx.Client(trust_env=False) as session, httpx.HTTPTransport() as transport:
        connect = functools.partial(ollama.Client, trust_env=False, transport=transport)
        sdks = {pace: connect(f"{url}/{pace}") for pace in DELTAS}

        def real(pace: str) -> object:
            return [chunk.message.content for chunk in sdks[pace].chat(**PROMPT)]

        yield _httpx_client(session, url, OLLAMA, real)


@contextlib.asynccontextmanager
async def _urllib3(url: str) -> AsyncIterator[Client]:
    import boto3
    import urllib3
    from botocore.config import Config

    async def get() -> None:
        pool.request("GET", url)

    def real(pace: str) -> object:
        messages = [{"role": "user", "content": [{"text": "Hi"}]}]
        events = sdks[pace].converse_stream(modelId="m", messages=messages)["stream"]
        return [event["contentBlockDelta"]["delta"]["text"] for event in events]

    def bare(pace: str) -> object:
        reply = pool.request("POST", f"{url}/{pace}{BEDROCK}", json=PROMPT, preload_content=False)
        return list(reply.stream(None))

    # With keys and a region given, boto3 looks nothing up.
    session = boto3.Session("unused", "unused", region_name="us-east-1")
    connect = functools.partial(session.client, "bedrock-runtime", config=Config(proxies={}))
    sdks = {pace: connect(endpoint_url=f"{url}/{pace}") for pace in DELTAS}
    with urllib3.PoolManager() as pool:
        yield Client(get, real, bare)


@contextlib.asynccontextmanager
async def _requests(url: str) -> AsyncIterator[Client]:
    import requests

    async def get() -> None:
        session.get(url)

    def real(pace: str) -> object:
        with session.post(f"{url}/{pace}{OPENAI}", json=PROMPT, stream=True) as response:
            return [_text(line) for line in response.iter_lines() if line]

    def bare(pace: str) -> object:
        with session.post(f"{url}/{pace}{OPENAI}", json=PROMPT, stream=True) as response:
            return list(response.iter_content(None))

    with requests.Session() as session:
        session.trust_env = False
        yield Client(get, real, bare)


@contextlib.asynccontextmanager
async def _aiohttp(url: str) -> AsyncIterator[Client]:
    import aiohttp

    async def get() -> None:
        async with session.get(url) as response:
            await response.read()

    async def real(pace: str) -> object:
        async with session.post(f"{url}/{pace}{OPENAI}", json=PROMPT) as response:
            return [_text(line) async for line in response.content if line.strip()]

    async def bare(pace: str) -> object:
        async with session.post(f"{url}/{pace}{OPENAI}", json=PROMPT) as response:
            return [data async for data in response.content.iter_any()]

    async with aiohttp.ClientSession() as session:
        yield Client(get, real, bare)


STACKS = {
    "httpx2": _httpx2,
    "httpx": _httpx,
    "urllib3": _urllib3,
    "requests": _requests,
    "aiohttp": _aiohttp,
}


def _text(line: bytes) -> object:
    return json.loads(line.removeprefix(b"data: "))["choices"][0]["delta"]["content"]


def _request(client: Client) -> Trial:
    async def trial() -> float:
        for _ in range(2):
            await client.get()
        began = time.thread_time()
        for _ in range(REQUESTS):
            await client.get()
        return (time.thread_time() - began) / REQUESTS

    return trial


def _delta(supervisor: Supervisor, read: Callable[[str], Any], pace: str) -> Trial:
    # The first request warms the caches. The second costs what the third does, but for its deltas.
    paces = ("single", "single", pace)

    def agent() -> list[float]:
        ends = []
        for each in paces:
            read(each)
            ends.append(time.thread_time())
        return ends

    async def async_agent() -> list[float]:
        ends = []
        for each in paces:
            await read(each)
            ends.append(time.thread_time())
        return ends

    async def trial() -> float:
        outcome = await supervisor.run(async_agent if inspect.iscoroutinefunction(read) else agent)
        single, whole = (end - start for start, end in itertools.pairwise(outcome.value))
        return (whole - single) / (DELTAS[pace] - 1)

    return trial


async def _cost(trial: Trial) -> Cost:
    """A round is a trial of each kind, back to back, so that a slow spell hits both alike."""

    async def cpu(is_instrumented: bool) -> float:
        undo = instrument()  # Changing a class empties the interpreter's caches, so both do it.
        if not is_instrumented:
            undo()
        gc.collect(1)  # Patching leaves garbage, which a trial would otherwise pay for.
        try:
            return await trial()
        finally:
            undo()

    await cpu(True)
    dice, rounds, end = random.Random(1), [], time.monotonic() + SECONDS_FOR_EACH_FIGURE
    while len(rounds) < FEWEST_ROUNDS or time.monotonic() < end:
        taken = {kind: await cpu(kind) for kind in dice.sample([True, False], 2)}
        rounds.append((taken[True] / taken[False], taken[False]))
    return Cost(*map(statistics.median, zip(*rounds, strict=True)))


async def each_stack() -> dict[str, dict[str, Cost]]:
    """The cost of each measure on each stack."""
    costs: dict[str, dict[str, Cost]] = {}
    with _server() as url:
        async with Supervisor() as supervisor:
            for stack, connect in STACKS.items():
                async with connect(url) as client:
                    cost = costs[stack] = {"request": await _cost(_request(client))}
                    for how, read in (("real", client.real), ("bare", client.bare)):
                        for pace in ("paced", "backlog"):
                            cost[f"{how} {pace}"] = await _cost(_delta(supervisor, read, pace))
    return costs
