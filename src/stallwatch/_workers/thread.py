"""A plain callable, in a new thread. If it returns an awaitable, the run goes on in a task.

A thread is never used again, or one chat would meet another's `threading.local`.
"""

import inspect
import threading
from collections.abc import Awaitable, Callable
from contextvars import Context
from typing import Any

from stallwatch._system.stacks import format_frames, thread_frames
from stallwatch._system.threads import start_thread
from stallwatch._workers.base import Host
from stallwatch._workers.task import TaskWorker


class ThreadWorker(TaskWorker):
    __slots__ = ("_context", "_thread", "thread_id")

    begins_in_thread = True

    def __init__(self, agent: Callable[..., Any], args: tuple[Any, ...]) -> None:
        super().__init__(agent, args)
        self._thread: threading.Thread | None = None
        self.thread_id: int | None = None
        """None until the agent begins, and 0 once it has returned."""

    def start(self, host: Host, context: Context) -> None:
        self.host = host
        self._context = context
        try:
            start_thread("worker", self._work)
        except RuntimeError as error:
            self.error = error
            self.finish()

    def stack(self) -> str:
        if not (thread_id := self.thread_id):
            return super().stack()
        frames = thread_frames(thread_id)
        ours = [i for i, frame in enumerate(frames) if frame.f_code is ThreadWorker._work.__code__]
        return format_frames(frames[ours[0] + 1 :]) if ours else ""

    def runners(self) -> list[object]:
        return [self._thread] if self.thread_id else super().runners()

    def _work(self) -> None:
        self._thread, self.thread_id = threading.current_thread(), threading.get_ident()
        try:
            if not self.stopping:
                self.value = self._context.run(self.agent, *self.args)
        except BaseException as error:
            self.error = error
        self.thread_id, services = 0, self.host.services
        if self.host.journal.is_interrupted or self.error is not None:
            services.post(services.collector.after, threading.current_thread())
        if inspect.isawaitable(self.value):
            awaitable, self.value = self.value, None
            if not services.post(self._await, awaitable):
                discard(awaitable)
        else:
            self.finish()

    def _await(self, awaitable: Awaitable[Any]) -> None:
        if self.stopping:
            discard(awaitable)
            self.finish()
            return
        self.agent, self.args = lambda: awaitable, ()
        super().start(self.host, self._context)
        assert self.task is not None
        self.task.add_done_callback(lambda task: discard(awaitable) if task.cancelled() else None)


def discard(awaitable: object) -> None:
    """Drop a coroutine that will never be awaited, without Python's warning about that."""
    if inspect.iscoroutine(awaitable):
        awaitable.close()
