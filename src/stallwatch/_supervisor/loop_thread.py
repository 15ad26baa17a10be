"""An event loop in a thread of its own, and the way for other threads to wait for work on it.

anyio's portal is not used. Its caller has no handle on a call until the loop has begun it, so a
Ctrl-C at that moment would leave a run that nobody can cancel.
"""

import asyncio
import os
import queue
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import TypeAlias, TypeVar

from stallwatch._system import greenlets
from stallwatch._system.threads import on_loop, post, start_thread

T = TypeVar("T")

Inbox: TypeAlias = "queue.SimpleQueue[Callable[[], object]]"
"""What a waiting thread is asked to call. Only a name, as gevent may yet replace the class."""


class LoopThread:
    def __init__(self) -> None:
        self.loop = loop = _new_loop()
        self._pid = os.getpid()
        self._ended = loop.create_future()
        try:
            self._thread = start_thread("loop", self._serve)
        except RuntimeError:
            loop.close()
            raise

    @property
    def is_inherited(self) -> bool:
        """In a forked child the thread is gone, and the loop's descriptors are the parent's."""
        return self._pid != os.getpid()

    def send(self, work: Callable[[], Awaitable[T]]) -> "Future[T]":
        """Begin `work` in a task, with the caller's context variables."""

        async def main() -> T:
            return await work()

        if self.is_inherited:
            raise RuntimeError("this was begun before the process forked, and is the parent's")
        return asyncio.run_coroutine_threadsafe(main(), self.loop)

    def call(self, work: Callable[[], Awaitable[T]], inbox: "Inbox | None" = None) -> T:
        """Wait for `work`, and serve the inbox meanwhile. Ctrl-C cancels it."""
        if on_loop(self.loop):
            raise RuntimeError(
                "a BlockingSupervisor cannot be called from an async agent or from on_event, "
                "as that would block its own event loop; call it in a thread"
            )
        calls: Inbox = queue.SimpleQueue() if inbox is None else inbox
        future = self.send(work)
        try:
            future.add_done_callback(lambda _: calls.put(_nothing))
            while not future.done():
                with suppress(queue.Empty):  # On Windows, Ctrl-C ends no wait.
                    calls.get(timeout=0.5)()
        except BaseException:
            future.cancel()
            raise
        for _ in range(calls.qsize()):  # Only these, since slow calls may never catch up.
            calls.get()()
        return future.result()

    def end(self, patience: float) -> None:
        """Close the loop, and wait this long for its thread. Call it once."""
        post(self.loop, self._ended.set_result, None)
        if not on_loop(self.loop):
            self._thread.join(patience)

    def _serve(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self.loop):
            asyncio.set_event_loop(self.loop)
            while not self._ended.done():
                # A task of an agent's that raises one of these must not strand every caller.
                with suppress(SystemExit, KeyboardInterrupt):
                    self.loop.run_until_complete(self._ended)


def _new_loop() -> asyncio.AbstractEventLoop:
    return greenlets.new_loop() if greenlets.has_patched("threading") else asyncio.new_event_loop()


def _nothing() -> None:
    pass
