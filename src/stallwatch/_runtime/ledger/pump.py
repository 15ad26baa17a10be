"""Talking to the store in the background, in batches, through its faults."""

import asyncio
from collections.abc import Awaitable, Callable
from contextvars import Context

from stallwatch._store import StoreError
from stallwatch._system.log import log

_RETRY_AFTER = 0.25


class Faults:
    """Logs an outage once, however many parts of the store it takes in."""

    def __init__(self) -> None:
        self.failing: set[object] = set()

    def report(self, part: object, error: Exception | None) -> None:
        was_failing = bool(self.failing)
        if error is None:
            self.failing.discard(part)
            if was_failing and not self.failing:
                log("info", "store_recovered")
            return
        self.failing.add(part)
        if not was_failing:
            unforeseen = None if isinstance(error, StoreError) else error
            log("error", "store_failed", problem=str(error), error=unforeseen)


class Pump:
    """Runs `step` when kicked, one at a time, so that what comes in meanwhile makes one batch.

    `step` gives the seconds until it wants to run again unasked, or None. If it raises, it is
    retried. There is a task only while a step is under way.
    """

    def __init__(self, step: Callable[[], Awaitable[float | None]], faults: Faults) -> None:
        self._step = step
        self._faults = faults
        self._loop = asyncio.get_running_loop()
        self._task: asyncio.Task[None] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._wanted = self._closed = False
        self._waiters: list[Callable[[], None]] = []

    @property
    def failing(self) -> bool:
        return self in self._faults.failing

    def kick(self) -> None:
        self._wanted = True
        if self._task is None and not (self.failing and self._timer):
            self._start()

    def flush(self, deadline: float, then: Callable[[], object]) -> None:
        """Call back once a step has begun and ended, or at `deadline` on the loop's clock.

        Nobody waits for a store that is known to be failing.
        """

        def once() -> None:
            if pending:
                pending.pop().cancel()
                then()

        when = self._loop.time() if self.failing else deadline
        pending = [self._loop.call_at(when, once, context=Context())]
        if not self.failing:
            self._waiters.append(once)
        self.kick()

    async def flushed(self, deadline: float) -> None:
        done = asyncio.Event()
        self.flush(deadline, done.set)
        await done.wait()

    async def close(self) -> None:
        """Stop for good, but for one try at each later kick."""
        self._closed, self._wanted = True, False
        self._cancel_timer()
        if (task := self._task) is not None:
            task.cancel()
            await asyncio.wait([task])

    def _start(self) -> None:
        self._cancel_timer()
        self._task = asyncio.Task(self._run(), context=Context(), name="stallwatch-store")
        self._task.add_done_callback(self._ran, context=Context())

    async def _run(self) -> None:
        self._wanted = False
        waiters, self._waiters = self._waiters, []
        try:
            delay = await self._step()
        except Exception as error:
            self._faults.report(self, error)
            delay, waiters, self._waiters = _RETRY_AFTER, waiters + self._waiters, []
        else:
            self._faults.report(self, None)
        if delay is not None and not self._closed:
            self._timer = self._loop.call_later(delay, self._start)
        for waiter in waiters:
            self._loop.call_soon(waiter)

    def _ran(self, task: asyncio.Task[None]) -> None:
        self._task = None
        if task.cancelled() and not self._closed:  # By a gateway that cancels every task.
            self._timer = self._loop.call_later(_RETRY_AFTER, self._start)
        elif self._wanted:
            self.kick()

    def _cancel_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
