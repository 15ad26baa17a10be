"""What the soak's chats share: a model on loopback, its clients, and workers that call it."""

import asyncio
import json
import queue
import threading
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import Future
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import Any
from uuid import uuid4

import httpx

SLOW = 2.0
"""How long a slow call takes."""
ITEMS_FOR_A_WORKER = 10
"""Then it retires, so that turns keep having to start new ones."""


class Model:
    """Answers a call with its own id, so that a reply which went to another chat would show."""

    def __init__(self) -> None:
        self.requests: Counter[str] = Counter()
        """For each call that is under way."""

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(OSError, EOFError):
            await reader.readuntil(b"\r\n\r\n")
            body = json.loads(await reader.readuntil(b"]}"))
            fate, call = body["model"], body["messages"][0]["content"]
            if call in self.requests:
                self.requests[call] += 1
            if fate == "hung" or (fate == "stalled" and self.requests[call] < 2):
                await reader.read()
            await asyncio.sleep(SLOW if fate == "slow" else 0)
            reply = json.dumps({"choices": [{"message": {"content": call}}]})
            head = f"HTTP/1.1 200 OK\r\nconnection: close\r\ncontent-length: {len(reply)}"
            writer.write(f"{head}\r\n\r\n{reply}".encode())
        writer.close()


class Shared:
    """A turn starts a worker when none is free, as lazy hosts do. It then serves other chats."""

    def __init__(self, url: str, model: Model, check: Callable[[bool, str], None]) -> None:
        options: Any = {"base_url": url, "verify": False, "trust_env": False, "timeout": None}
        options["limits"] = httpx.Limits(max_connections=None)
        self.client, self.sync_client = httpx.AsyncClient(**options), httpx.Client(**options)
        self._model, self._check = model, check
        self._for_tasks: asyncio.Queue[Any] = asyncio.Queue()
        self._for_threads: queue.Queue[Any] = queue.Queue()
        self._free_tasks, self._free_threads = threading.Semaphore(0), threading.Semaphore(0)
        self._tasks: set[asyncio.Task[None]] = set()

    @contextmanager
    def _call(self, fate: str) -> Iterator[tuple[dict[str, Any], Callable[[httpx.Response], None]]]:
        """Gives the request, and a check of its reply."""

        def check(reply: httpx.Response) -> None:
            self._check(reply.json()["choices"][0]["message"]["content"] == call, "a wrong reply")

        call = uuid4().hex
        body = {"model": fate, "messages": [{"role": "user", "content": call}]}
        self._model.requests[call] = 0
        try:
            yield {"url": "/v1/chat/completions", "json": body}, check
        finally:
            self._check(self._model.requests.pop(call) <= 2, "a call was sent three times")

    async def ask(self, fate: str) -> None:
        with self._call(fate) as (request, check):
            check(await self.client.post(**request))

    def ask_blocking(self, fate: str) -> None:
        with self._call(fate) as (request, check):
            check(self.sync_client.post(**request))

    async def ask_worker(self, fate: str) -> None:
        if not self._free_tasks.acquire(blocking=False):
            self._tasks.add(task := asyncio.create_task(self._work()))
            task.add_done_callback(self._tasks.discard)
        self._for_tasks.put_nowait((fate, reply := asyncio.get_running_loop().create_future()))
        await reply

    def ask_worker_blocking(self, fate: str) -> None:
        if not self._free_threads.acquire(blocking=False):
            threading.Thread(target=self._work_blocking, daemon=True).start()
        self._for_threads.put((fate, reply := Future[None]()))
        reply.result()

    async def _work(self) -> None:
        for left in reversed(range(ITEMS_FOR_A_WORKER)):
            with self._unharmed():
                if (item := await self._for_tasks.get()) is None:
                    return
                with _replying(item[1]):
                    await self.ask(item[0])
            if left:
                self._free_tasks.release()

    def _work_blocking(self) -> None:
        for left in reversed(range(ITEMS_FOR_A_WORKER)):
            with self._unharmed():
                if (item := self._for_threads.get()) is None:
                    return
                with _replying(item[1]):
                    self.ask_blocking(item[0])
            if left:
                self._free_threads.release()

    @contextmanager
    def _unharmed(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._check(False, f"a shared worker was ended by {type(error).__name__}")
            raise

    def dismiss_workers(self) -> None:
        """Those that are free. One that is still busy when all runs have ended has been left."""
        while self._free_tasks.acquire(blocking=False):
            self._for_tasks.put_nowait(None)
        while self._free_threads.acquire(blocking=False):
            self._for_threads.put(None)


@contextmanager
def _replying(reply: Any) -> Iterator[None]:
    """A worker expects no error but those of its HTTP library."""
    try:
        yield
    except httpx.TransportError as error:
        reply.done() or reply.set_exception(error)
    else:
        reply.done() or reply.set_result(None)


@asynccontextmanager
async def shared_things(check: Callable[[bool, str], None]) -> AsyncIterator[Shared]:
    model = Model()
    async with await asyncio.start_server(model.serve, "127.0.0.1", 0, backlog=1000) as server:
        shared = Shared(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}", model, check)
        async with shared.client:
            with shared.sync_client:
                yield shared
