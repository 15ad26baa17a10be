"""Calls to the gateway's callbacks, which can neither break nor delay supervision."""

import asyncio
import inspect
from collections.abc import Callable, Iterable
from contextvars import Context
from typing import Any

from stallwatch._core.outcome import Event
from stallwatch._system.log import log

Callback = Callable[..., object]


class Events:
    """Each `context` is that of whoever started the run, with no current tracker."""

    def __init__(self, loop: asyncio.AbstractEventLoop, on_event: Callback | None) -> None:
        self.on_event = on_event
        self._loop = loop
        self._tasks: set[asyncio.Future[Any]] = set()
        self._notices: dict[str, list[asyncio.Future[Any]]] = {}

    def emit(self, context: Context, event: Event) -> None:
        if self.on_event is not None:
            self.call_soon(context, self.on_event, event)

    def call_soon(self, context: Context, callback: Callback, *args: object) -> None:
        """For use in the middle of a change, which the callback must not see or re-enter."""
        self._loop.call_soon(self._call, callback, args, context=context.copy())

    def call(self, context: Context, callback: Callback, *args: object) -> None:
        context.copy().run(self._call, callback, args)

    def notice(self, context: Context, notify: Callback | None, run_id: str, event: Event) -> None:
        """Send an event that `drop_notices` can take back."""
        unfinished = self._notices.setdefault(run_id, [])
        unfinished[:] = [task for task in unfinished if not task.done()]
        for callback in (self.on_event, notify):
            if callback is not None:
                args = (run_id, callback, event)
                self._loop.call_soon(self._call_notice, *args, context=context.copy())

    def drop_notices(self, run_id: str) -> None:
        for task in self._notices.pop(run_id, ()):
            task.cancel()

    async def close(self, patience: float) -> None:
        """Give what callbacks have returned a moment to finish, then cancel it."""
        await asyncio.sleep(0)
        if others := self._tasks - {asyncio.current_task()}:
            _, late = await asyncio.wait(others, timeout=patience)
            await _cancel(late)

    def _call_notice(self, run_id: str, callback: Callback, event: Event) -> None:
        if run_id in self._notices and (task := self._call(callback, (event,))):
            if run_id in self._notices:
                self._notices[run_id].append(task)
            else:  # The callback ended the run.
                task.cancel()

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


async def _cancel(tasks: Iterable[asyncio.Future[Any]]) -> None:
    if cancelled := [task for task in tasks if task.cancel()]:
        await asyncio.wait(cancelled, timeout=0.1)
