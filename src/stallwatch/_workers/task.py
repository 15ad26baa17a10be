"""A coroutine function, in a task of its own so that it can be abandoned."""

import asyncio
import signal
import threading
from collections.abc import Callable
from contextvars import Context
from typing import Any

from stallwatch._core.lifecycle import Liveness, Reason
from stallwatch._system.stacks import format_frames, task_frames
from stallwatch._workers.base import Host, Worker


class TaskWorker(Worker):
    __slots__ = ("_agent", "_args", "_host", "_stopping", "_task")

    abandonable = True
    patience = 0.02

    def __init__(self, agent: Callable[..., Any], args: tuple[Any, ...]) -> None:
        super().__init__()
        self._agent = agent
        self._args = args
        self._task: asyncio.Task[None] | None = None
        self._stopping = False

    def start(self, host: Host, context: Context) -> None:
        self._host = host
        # Not `create_task`: an eager task factory would run the agent inside the supervisor.
        self._task = asyncio.Task(self._main(), loop=host.loop, context=context, name="stallwatch")
        self._task.add_done_callback(self._never_began, context=context)

    def stack(self) -> str:
        task = self._task
        return "" if task is None else format_frames(task_frames(task)[1:])

    def stop(self) -> None:
        self._stopping = True
        if self._task is not None:
            self._task.cancel()

    async def _main(self) -> None:
        assert self._task is not None
        self._task.remove_done_callback(self._never_began)
        try:
            self.value = await self._agent(*self._args)
        except BaseException as error:
            self.error = error
            if isinstance(error, KeyboardInterrupt) and _may_be_ctrl_c():
                self._task.add_done_callback(asyncio.Task.exception)  # It is reported by raising.
                raise
        finally:
            self._finish()

    def _never_began(self, task: asyncio.Task[None]) -> None:
        self.error = asyncio.CancelledError()
        self._finish()

    def _finish(self) -> None:
        """The agent has returned. Called in whichever thread it ran."""
        self._task, self.liveness, self.stopped = None, Liveness.EXITED, True
        if not self._host.settle(None if self.error is None else Reason.ERROR):
            self._host.post(self._host.changed)


def _may_be_ctrl_c() -> bool:
    """Whether Ctrl-C arrives here as an exception, which must then reach the gateway."""
    return (
        threading.current_thread() is threading.main_thread()
        and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    )
