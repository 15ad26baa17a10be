"""The gateway's handle on a run whose items it reads as they come."""

import asyncio
from collections.abc import AsyncIterable, Awaitable, Callable, Iterable
from typing import Any, Generic, Self, TypeAlias, TypeVar

from stallwatch._core.lifecycle import Reason
from stallwatch._core.outcome import Outcome, T_co
from stallwatch._run.execution import Execution
from stallwatch._run.observers import Snapshot
from stallwatch._sessions.turn import Turn
from stallwatch._supervisor.run import Run, handle
from stallwatch._system.log import wait_for_the_log
from stallwatch._workers.buffer import ItemBuffer

T = TypeVar("T")
Items: TypeAlias = AsyncIterable[T] | Iterable[T]
LaterItems: TypeAlias = Awaitable[AsyncIterable[T] | Iterable[T]]

_USAGE = "use `async with supervisor.stream(...) as stream`"


class Stream(Generic[T_co]):
    """From `Supervisor.stream`. `async with` starts its run, and `async for` gives the items."""

    def __init__(self, buffer: ItemBuffer, submit: Callable[[], Turn]) -> None:
        self._buffer = buffer
        self._submit: Callable[[], Turn] | None = submit
        self._run: Execution | None = None
        self._entered_in: asyncio.Task[Any] | None = None
        self._left = False

    @property
    def run(self) -> Run[Any]:
        """The run, as `Supervisor.start` would give it."""
        self._started()
        return self._handle

    @property
    def outcome(self) -> Outcome[Any]:
        """Its value is the `str` items joined, or a `Command`'s `CommandResult`."""
        if (outcome := self._started().outcome) is None:
            raise RuntimeError(
                "the stream's run has no outcome yet; read it after the iteration or the block, "
                "or use `await stream.run.wait()`"
            )
        wait_for_the_log()
        return outcome

    async def __aenter__(self) -> Self:
        if (submit := self._submit) is None:
            raise RuntimeError("a stream can be entered only once; call stream() again")
        turn = submit()
        self._submit, self._run, self._handle = None, turn.run, handle(turn)
        if turn.run.outcome is None:
            turn.run.add_observer(_CloseAtOutcome(self._buffer))
        else:
            self._buffer.close()
        self._entered_in = asyncio.current_task()
        if self._entered_in is not None:
            self._entered_in.add_done_callback(self._task_ended)
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        run, task, self._entered_in, self._left = self._started(), self._entered_in, None, True
        run.end(Reason.REQUESTED)
        if not run.services.on_loop():  # The collector is closing a coroutine whose loop has gone.
            return
        if task is not None:
            task.remove_done_callback(self._task_ended)
        if not isinstance(error, asyncio.CancelledError | KeyboardInterrupt | SystemExit):
            await run.wait(owns=True)

    def __aiter__(self) -> Self:
        self._started()
        if self._left:
            raise RuntimeError("this stream's block has ended; iterate inside `async with`")
        return self

    async def __anext__(self) -> T_co:
        buffer = self._buffer
        while not buffer.items:
            run = self._run or self._started()
            if run.outcome is not None:
                raise StopAsyncIteration
            if (loop := asyncio.get_running_loop()) is not run.services.loop:
                raise RuntimeError("a stream must be read on its supervisor's event loop")
            change, link = buffer.next_change(loop), run.link
            try:
                if link is not None:
                    link.awaited(1)
                await change
            finally:
                if link is not None:
                    link.awaited(-1)
        if buffer.thread_lock is None:
            item: T_co = buffer.take()
        else:
            with buffer.thread_lock:
                item = buffer.take()
        return item

    def _started(self) -> Execution:
        if self._run is None:
            raise RuntimeError(f"this stream has not been entered; {_USAGE}")
        return self._run

    def _task_ended(self, task: "asyncio.Task[Any]") -> None:
        """A block in a generator that is suspended at a `yield` misses its task's cancellation.

        Starlette drops such a generator when its client leaves, and only the collector closes it.
        A task that ends in any other way may have handed the generator on.
        """
        if task.cancelled():
            self._started().end(Reason.REQUESTED)


class _CloseAtOutcome:
    kinds = frozenset({"finished"})

    def __init__(self, buffer: ItemBuffer) -> None:
        self._buffer = buffer

    def observe(self, kind: str, run: Snapshot, message: str) -> None:
        self._buffer.close()
