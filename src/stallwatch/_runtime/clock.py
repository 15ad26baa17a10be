"""The supervisor's source of time."""

import time
from asyncio import AbstractEventLoop
from collections.abc import Callable
from contextvars import Context
from typing import Protocol


class Timer(Protocol):
    def cancel(self) -> None: ...


class Clock(Protocol):
    now: Callable[[], float]
    """Safe from any thread."""

    def call_at(self, when: float, callback: Callable[[], object]) -> Timer: ...

    def expect(self, done: Callable[[], bool], patience: float, linger: float = 0.0) -> None:
        """Say that a thread is at work, for a clock that could outrun it.

        Such a clock stands still until `done()`, or for `patience` real seconds if that is less,
        and then for `linger` more.
        """


class RealClock:
    def __init__(self, loop: AbstractEventLoop) -> None:
        self.now: Callable[[], float] = time.monotonic
        self._loop = loop
        # A cancelled timer stays in the loop's heap for a while, and would keep a caller's
        # context variables alive with it.
        self._context = Context()

    def call_at(self, when: float, callback: Callable[[], object]) -> Timer:
        # By delay, because `loop.time` need not be `time.monotonic`. uvloop rounds to
        # milliseconds, and would spin on less.
        delay = max(when - self.now(), 0.001)
        return self._loop.call_later(delay, callback, context=self._context)

    def expect(self, done: Callable[[], bool], patience: float, linger: float = 0.0) -> None:
        """Real time does not outrun threads."""
