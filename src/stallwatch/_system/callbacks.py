"""Calls to a gateway's callbacks, which can neither break nor delay supervision."""

import asyncio
import inspect
from collections.abc import Callable
from contextvars import Context
from typing import Any

from stallwatch._system.log import log

Callback = Callable[..., object]


class Callbacks:
    """Belongs to the loop. Each call gets a copy of its `context`."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._tasks: set[asyncio.Future[Any]] = set()

    def call(
        self, context: Context, callback: Callback, *args: object
    ) -> asyncio.Future[Any] | None:
        """Call it now, and log what it raises. If it gives an awaitable, gives the task of that."""
        return context.copy().run(self._call, callback, args)

    def call_soon(self, context: Context, callback: Callback, *args: object) -> None:
        """For use in the middle of a change, which the callback must not see or re-enter."""
        self._loop.call_soon(self._call, callback, args, context=context.copy())

    async def close(self, patience: float) -> None:
        """Give what callbacks have returned a moment to finish, then cancel it."""
        await asyncio.sleep(0)
        if others := self._tasks - {asyncio.current_task()}:
            _, late = await asyncio.wait(others, timeout=patience)
            if cancelled := [task for task in late if task.cancel()]:
                await asyncio.wait(cancelled, timeout=0.1)

    def _call(self, callback: Callback, args: tuple[object, ...]) -> asyncio.Future[Any] | None:
        try:
            result = callback(*args)
            if not inspect.isawaitable(result):
                return None
            task = asyncio.ensure_future(result, loop=self._loop)
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            log("error", "callback_failed", error=error)
            return None
        self._tasks.add(task)
        task.add_done_callback(self._task_done)
        return task

    def _task_done(self, task: asyncio.Future[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            log("error", "callback_failed", error=error)
