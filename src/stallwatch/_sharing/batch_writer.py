"""Talking to the store in the background, in batches, through its outages."""

import asyncio
from collections.abc import Awaitable, Callable
from contextvars import Context

from stallwatch._core.limits import CONFIRM_TIME
from stallwatch._store import StoreError
from stallwatch._system.clock import Clock, Timer
from stallwatch._system.log import log
from stallwatch._system.threads import post

PATIENCE = CONFIRM_TIME * 3 / 4
"""The longest that a run's start or outcome waits for the store."""

_RETRY_AFTER = 0.25


class Outages:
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


class BatchWriter:
    """Runs `step` when kicked, one at a time, so that what comes in meanwhile makes one batch.

    `step` gives the seconds until it wants to run again unasked, or None. If it raises, it is
    retried. There is a task only while a step is under way.
    """

    def __init__(
        self, clock: Clock, step: Callable[[], Awaitable[float | None]], outages: Outages
    ) -> None:
        self._step = step
        self._outages = outages
        self._clock = clock
        self.task: asyncio.Task[None] | None = None
        self._timer: Timer | None = None
        self._wanted = self._closed = False
        self._on_flush: list[Callable[[], None]] = []

    @property
    def failing(self) -> bool:
        return self in self._outages.failing

    def kick(self) -> None:
        self._wanted = True
        if self.task is None and not (self.failing and self._timer):
            self._start()

    def flush(self, deadline: float, then: Callable[[], object]) -> None:
        """Call back once a step has begun and ended, or at `deadline`.

        Nobody waits for a store that is known to be failing.
        """

        def once() -> None:
            if pending:
                pending.pop().cancel()
                then()

        when = self._clock.now() if self.failing else deadline
        pending = [self._clock.call_at(when, once)]
        if not self.failing:
            self._on_flush.append(once)
        self.kick()

    async def flushed(self, deadline: float) -> None:
        done = asyncio.Event()
        self.flush(deadline, done.set)
        await done.wait()

    async def close(self) -> None:
        """Stop for good, but for one try at each later kick."""
        self._closed, self._wanted = True, False
        self._cancel_timer()
        if (task := self.task) is not None:
            task.cancel()
            await asyncio.wait([task])

    def _start(self) -> None:
        self._cancel_timer()
        self.task = asyncio.Task(self._run(), context=Context(), name="stallwatch-store")
        self.task.add_done_callback(self._ran, context=Context())

    async def _run(self) -> None:
        self._wanted = False
        waiters, self._on_flush = self._on_flush, []
        try:
            delay = await self._step()
        except Exception as error:
            self._outages.report(self, error)
            delay, waiters, self._on_flush = _RETRY_AFTER, waiters + self._on_flush, []
        else:
            self._outages.report(self, None)
        if delay is not None and not self._closed:
            self._timer = self._clock.call_later(delay, self._start)
        for waiter in waiters:
            post(asyncio.get_running_loop(), waiter)

    def _ran(self, task: asyncio.Task[None]) -> None:
        # On a slow loop the timer can fall due, and start the next step, before this is called.
        if task is not self.task:
            return
        self.task = None
        if task.cancelled() and not self._closed:  # By a gateway that cancels every task.
            self._timer = self._clock.call_later(_RETRY_AFTER, self._start)
        elif self._wanted:
            self.kick()

    def _cancel_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
