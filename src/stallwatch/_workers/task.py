"""A coroutine function, in a task of its own so that it can be abandoned."""

import asyncio
import signal
import threading
from collections.abc import Callable
from contextvars import Context
from types import AsyncGeneratorType, GeneratorType
from typing import Any

from stallwatch._core.lifecycle import Liveness, Reason
from stallwatch._system.log import log
from stallwatch._system.stacks import task_stack
from stallwatch._workers.base import Host, Worker

_GENERATORS = (GeneratorType, AsyncGeneratorType)
_USE_STREAM = "the agent gave a generator, which this run does not iterate; use stream()"


class TaskWorker(Worker):
    __slots__ = ("agent", "args", "host", "stopping", "task")

    abandonable = True
    begins_in_thread = False

    def __init__(self, agent: Callable[..., Any], args: tuple[Any, ...]) -> None:
        super().__init__()
        self.agent = agent
        self.args = args
        self.task: asyncio.Task[None] | None = None
        self.stopping = False

    def start(self, host: Host, context: Context) -> None:
        self.host = host
        # Not `create_task`: an eager task factory would run the agent inside the supervisor.
        loop = host.services.loop
        self.task = asyncio.Task(self._main(), loop=loop, context=context, name="stallwatch")
        self.task.add_done_callback(self._never_began, context=context)

    def stack(self) -> str:
        task = self.task
        return "" if task is None else task_stack(task, skip=1)

    def runners(self) -> list[object]:
        return [] if self.task is None else [self.task]

    def stop(self) -> None:
        self.stopping = True
        if self.task is not None:
            self.task.cancel()

    async def _main(self) -> None:
        assert self.task is not None
        self.task.remove_done_callback(self._never_began)
        try:
            self.value = await self.agent(*self.args)
        except BaseException as error:
            self.error = error
            if isinstance(error, KeyboardInterrupt) and _may_be_ctrl_c():
                self.task.add_done_callback(asyncio.Task.exception)  # It is reported by raising.
                raise
        finally:
            self.finish()

    def _never_began(self, task: asyncio.Task[None]) -> None:
        self.error = asyncio.CancelledError()
        self.finish()

    def finish(self) -> None:
        """The agent has returned. Called in whichever thread it ran."""
        if isinstance(self.value, _GENERATORS):
            facts = {"run_id": self.host.id, "problem": _USE_STREAM}
            self.host.context.copy().run(log, "warning", "not_streamed", **facts)
        self.host.journal.agent_returned()
        self.task, self.liveness, self.stopped = None, Liveness.EXITED, True
        self.host.finished(None if self.error is None else Reason.ERROR)


def _may_be_ctrl_c() -> bool:
    """Whether Ctrl-C arrives here as an exception, which must then reach the gateway."""
    return (
        threading.current_thread() is threading.main_thread()
        and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    )
