"""A plain callable, in a thread. If it returns an awaitable, the run goes on in a task."""

import inspect
import threading
from collections.abc import Awaitable, Callable
from contextvars import Context
from typing import Any

from stallwatch._system.pool import ThreadPool
from stallwatch._system.stacks import format_frames, thread_frames
from stallwatch._workers.base import Host, Stoppable
from stallwatch._workers.task import TaskWorker


class ThreadWorker(TaskWorker):
    __slots__ = ("_context", "_pool", "_thread_id")

    patience = Stoppable.patience

    def __init__(self, agent: Callable[..., Any], args: tuple[Any, ...], pool: ThreadPool) -> None:
        super().__init__(agent, args)
        self._pool = pool
        self._thread_id: int | None = None

    def start(self, host: Host, context: Context) -> None:
        self._host = host
        self._context = context
        try:
            self._pool.submit(self._work, self._report)
        except RuntimeError as error:
            self.error = error
            self._finish()
        else:
            host.expect_thread(lambda: self._thread_id is not None or self.stopped)

    def stack(self) -> str:
        if not (thread_id := self._thread_id):
            return super().stack()
        frames = thread_frames(thread_id)
        ours = [i for i, frame in enumerate(frames) if frame.f_code is ThreadWorker._work.__code__]
        return format_frames(frames[ours[0] + 1 :]) if ours else ""

    def _work(self) -> None:
        self._thread_id = threading.get_ident()
        try:
            if not self._stopping:
                self.value = self._context.run(self._agent, *self._args)
        except BaseException as error:
            self.error = error
        self._thread_id = 0

    def _report(self) -> None:
        if inspect.isawaitable(self.value):
            awaitable, self.value = self.value, None
            if not self._host.post(self._await, awaitable):
                _discard(awaitable)
        else:
            self._finish()

    def _await(self, awaitable: Awaitable[Any]) -> None:
        if self._stopping:
            _discard(awaitable)
            self._finish()
            return
        self._agent, self._args = lambda: awaitable, ()
        super().start(self._host, self._context)
        assert self._task is not None
        self._task.add_done_callback(lambda task: _discard(awaitable) if task.cancelled() else None)


def _discard(awaitable: Awaitable[Any]) -> None:
    """Drop a coroutine that will never be awaited, without Python's warning about that."""
    if inspect.iscoroutine(awaitable):
        awaitable.close()
