"""An agent that gives an iterator, whose items go to a stream's buffer.

An async iterator is run in a task and a sync one in a thread, and each is closed where it ran. The
agent is called where `run` would call it, so the work may have to move from one to the other.
"""

import asyncio
import inspect
import threading
from collections.abc import AsyncIterable, Callable, Iterable, Iterator, Mapping
from contextlib import AsyncExitStack, ExitStack
from contextvars import Context, copy_context
from typing import Any

from pydantic import BaseModel

from stallwatch._system.stacks import format_frames
from stallwatch._system.waits import awaited_frames
from stallwatch._tracking.scope import INNERMOST
from stallwatch._workers.base import Host
from stallwatch._workers.buffer import STREAMING, ItemBuffer, is_progress
from stallwatch._workers.process.transcript import MAX_TEXT, Tail
from stallwatch._workers.task import TaskWorker
from stallwatch._workers.thread import ThreadWorker, discard

# These can be iterated, but an agent that gives one has given its whole answer by mistake.
_WHOLE_ANSWERS = (str, bytes, Mapping, BaseModel)
_BATCH = 16 * 1024
"""Text goes to its `Tail` in batches, as that costs as much as all else that an item needs."""


class GeneratorWorker(ThreadWorker):
    def __init__(
        self, agent: Callable[..., Any], args: tuple[Any, ...], buffer: ItemBuffer, is_async: bool
    ) -> None:
        super().__init__(self._call_in_task if is_async else self._call_in_thread, (agent, args))
        self.begins_in_thread = not is_async
        self._buffer = buffer
        self._text = Tail(MAX_TEXT)
        self._recent: list[str] = []
        self._recent_size = 0
        self._source: object = None
        """What the agent gave."""
        self._moves_to_thread = False
        self._room: asyncio.Event | threading.Event | None = None

    def start(self, host: Host, context: Context) -> None:
        self._journal = host.journal
        self._buffer.open(host, self._release)
        (ThreadWorker if self.begins_in_thread else TaskWorker).start(self, host, context)

    def stack(self) -> str:
        # A generator that is held back at a `yield` is on the stack of no task or thread.
        frames = list(awaited_frames(self._source)) if self._buffer.is_holding else []
        return format_frames(frames) if frames else super().stack()

    def stop(self) -> None:
        self.value = self._joined()  # An agent that is abandoned never gets to `finish`.
        super().stop()
        self._release()

    def finish(self) -> None:
        if self._moves_to_thread and not self.stopping:
            self._moves_to_thread, self.task = False, None
            self.agent, self.args = self._iterate_in_thread, (self._source,)
            ThreadWorker.start(self, self.host, copy_context())  # The task is still in its own.
            return
        discard(self._source)
        if self._room is None and isinstance(self._source, AsyncIterable):  # It came too late.
            services = self.host.services
            services.post(services.callbacks.call, self.host.context, _aclose, self._source)
        self.value = self._joined()
        del self.agent  # It refers back to the worker, which should not wait for the collector.
        super().finish()

    def _call_in_thread(self, agent: Callable[..., Any], args: tuple[Any, ...]) -> object:
        source = self._source = agent(*args)
        is_async = isinstance(source, AsyncIterable) or inspect.isawaitable(source)
        if is_async and not isinstance(source, Iterator):
            return self._call_in_task(lambda: source, ())
        return self._iterate_in_thread(source)

    def _iterate_in_thread(self, source: object) -> str:
        if not isinstance(source, Iterable) or isinstance(source, _WHOLE_ANSWERS):
            raise TypeError(
                f"the agent gave {type(source).__name__}, but stream() needs an iterator; "
                "use run() for an agent that returns its whole answer"
            )
        room = self._room = threading.Event()
        lock = self._buffer.thread_lock = self._journal.lock
        with ExitStack() as closing:
            closing.callback(_close, source)
            if (iterator := iter(source)) is not source:
                closing.callback(_close, iterator)
            for item in () if self.stopping else iterator:
                with lock:
                    self._put(item)
                while self._buffer.is_holding and not self.stopping:
                    room.wait()
                    room.clear()
                    self._report(item)  # The silence of its steps begins only now.
                if self._journal.is_interrupted:
                    break
        return self._joined()

    async def _call_in_task(self, agent: Callable[..., Any], args: tuple[Any, ...]) -> None:
        source = self._source = agent(*args)
        if inspect.isawaitable(source) and not isinstance(source, AsyncIterable):
            source = self._source = await source
        if not isinstance(source, AsyncIterable):
            self._moves_to_thread = True
            return
        room = self._room = asyncio.Event()
        buffer = self._buffer
        async with AsyncExitStack() as closing:
            closing.push_async_callback(_aclose, source)
            if (iterator := aiter(source)) is not source:
                closing.push_async_callback(_aclose, iterator)
            async for item in iterator:
                self._put(item)
                if buffer.is_holding and not self.stopping:
                    room.clear()
                    await room.wait()
                    self._report(item)  # The silence of its steps begins only now.
                if self._journal.is_interrupted:
                    break

    def _put(self, item: object) -> None:
        if self._journal.is_interrupted:
            return
        if isinstance(item, str):
            if size := len(item):
                self._recent.append(item)
                self._recent_size += size
                if self._recent_size > _BATCH:
                    self._keep_recent()
        else:
            size = len(item) if isinstance(item, bytes) else 0
        self._report(item)
        self._buffer.put(item, size, self._journal.now())

    def _report(self, item: object) -> None:
        """An item counts for the spans that it was yielded in, but is no content of a request.

        A request reads its own, and an agent may pass on the empty chunk before the first token.
        """
        scope = INNERMOST.get()
        if scope is not None and scope.is_model_request:
            scope = scope.parent
        self._journal.report(STREAMING, scope, is_progress(item))

    def _keep_recent(self) -> None:
        self._text.add("".join(self._recent).encode("utf-8", "replace"))
        self._recent, self._recent_size = [], 0

    def _joined(self) -> str:
        with self._journal.lock:
            self._keep_recent()
            if self._text.is_shortened:
                self.too_long = f"its text is over the limit of {MAX_TEXT >> 20} MB; keep its items"
            return self._text.marked_text()

    def _release(self) -> None:
        # By way of the loop. A thread that refilled the buffer at once could keep a reader from
        # ever waiting, and so keep everything else off the loop.
        if self._room is not None:
            self.host.services.post(self._room.set)


def _close(source: object) -> None:
    if close := getattr(source, "close", None):
        close()


async def _aclose(source: object) -> None:
    close = getattr(source, "aclose", None) or getattr(source, "close", None)
    if close and inspect.isawaitable(closed := close()):
        await closed
