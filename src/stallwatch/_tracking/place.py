"""Where a scope's work goes on, and how a cut reaches it there."""

import asyncio
import sys
import threading
import traceback
from collections.abc import Callable
from inspect import CO_ASYNC_GENERATOR, CO_GENERATOR
from types import FrameType
from typing import NamedTuple

from stallwatch._system.stacks import format_frames, task_stack, thread_frames
from stallwatch._system.waits import awaited_frames


class Callback(NamedTuple):
    """A way to cut a scope. It is called with no lock held."""

    function: Callable[[], object]
    loop: asyncio.AbstractEventLoop | None = None
    """Where it is called. With no loop it gets a thread of its own."""
    is_quick: bool = False
    """It is safe in any thread and never blocks, so it is called at once."""


class Place:
    """The thread, and the task if there is one, that is doing a scope's work."""

    __slots__ = ("_cancels_before", "_may_cancel", "_was_cancelled", "generator", "task", "thread")

    def __init__(self, *, may_cancel: bool = False, generator: FrameType | None = None) -> None:
        self.thread = threading.get_ident()
        self.task = asyncio.current_task() if asyncio._get_running_loop() else None
        self.generator = generator
        """The generator that holds the scope open, which another task may resume."""
        self._may_cancel, self._was_cancelled = may_cancel, False
        self._cancels_before = self.task.cancelling() if self.task else 0

    @property
    def caller(self) -> int:
        """The same for all that one task or thread does."""
        return self.thread if self.task is None else id(self.task)

    def cancellation(self) -> list[Callback]:
        task = self.task
        return [Callback(self._cancel, task.get_loop())] if task and self._may_cancel else []

    def leave(self) -> bool:
        """Take our cancellation back. True if there was one, and nobody else has asked for one."""
        was_cancelled, self._may_cancel, self._was_cancelled = self._was_cancelled, False, False
        return (
            was_cancelled and self.task is not None and self.task.uncancel() <= self._cancels_before
        )

    def is_at_yield(self) -> bool:
        frame = self.generator
        return frame is not None and frame.f_back is None and self._task_inside() is None

    def is_running_in(self, thread: int) -> bool:
        task = self.task
        is_running = task is None or asyncio.current_task(task.get_loop()) is task
        return is_running and self.thread == thread

    def stack(self) -> str:
        task = self._task_inside()
        if task is None or asyncio.current_task(task.get_loop()) is task:
            return format_frames(thread_frames(self.thread))
        return task_stack(task)

    def _cancel(self) -> None:
        """On the task's loop, so the task is suspended, and the cancellation arrives inside."""
        if self._may_cancel and (task := self._task_inside()) is not None:
            if task is not self.task:
                self.task, self._cancels_before = task, task.cancelling()
            self._was_cancelled = task.cancel()

    def _task_inside(self) -> "asyncio.Task[object] | None":
        task, frame = self.task, self.generator
        if task is None or frame is None:
            return task
        tasks = asyncio.all_tasks(task.get_loop()) if task.done() else {task}
        return next((each for each in tasks if frame in awaited_frames(each.get_coro())), None)


def running_frames() -> list[FrameType]:
    """The caller's stack, innermost first, without the generators, which may be suspended."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
    return [frame for frame in frames if not frame.f_code.co_flags & CO_GENERATOR]


def generator_holding(frame: FrameType | None) -> FrameType | None:
    """The generator in which `frame` enters a block, if it is one.

    A generator that `contextlib` drives holds nothing: the block that uses it does.
    """
    while frame is not None:
        is_generator = frame.f_code.co_flags & (CO_GENERATOR | CO_ASYNC_GENERATOR)
        if not (_is_contextlib(frame) or (is_generator and _is_contextlib(frame.f_back))):
            return frame if is_generator else None
        frame = frame.f_back
    return None


def _is_contextlib(frame: FrameType | None) -> bool:
    return frame is not None and frame.f_globals.get("__name__") == "contextlib"
