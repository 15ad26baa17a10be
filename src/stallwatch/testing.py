"""Hours of supervision in milliseconds, for your tests."""

import asyncio
import itertools
import time
from collections.abc import Callable
from contextvars import Context
from math import inf

from stallwatch._core.durations import Duration, seconds_argument
from stallwatch._system.clock import Clock

__all__ = ["ManualClock"]

_QUIET_TURNS = 20
_MOST_TURNS = 1000


class ManualClock:
    """Time that moves only when a test says so: `Supervisor(clock=ManualClock())`.

    It drives every limit and notice, and the `interrupt_grace` of tasks and threads.
    `asyncio.sleep`, `time.sleep` and the stop of a child process stay on real time.
    """

    def __init__(self) -> None:
        self._time = _ManualTime()

    def now(self) -> float:
        """The seconds that have been advanced so far."""
        return self._time.now()

    async def advance(self, seconds: Duration) -> None:
        """Let pending runs start, then move the time, doing in order all that falls due."""
        step = seconds_argument("seconds", seconds) or 0.0
        if step == inf or (isinstance(seconds, int | float) and seconds < 0):
            raise ValueError(f"time goes neither back nor on forever: advance({seconds!r})")
        await self._time.advance(step)

    async def sleep(self, seconds: Duration) -> None:
        """Wait until the clock has been advanced this far: the work of a fake agent."""
        woken = asyncio.Event()
        when = self.now() + (seconds_argument("seconds", seconds) or 0.0)
        timer = self._time.call_at(when, woken.set)
        try:
            await woken.wait()
        finally:
            timer.cancel()


class _ManualTime(Clock):
    """The clock as the supervisor sees it."""

    def __init__(self) -> None:
        super().__init__()
        self._seconds = 0.0
        self.now = lambda: self._seconds
        self._expected: dict[Callable[[], bool], tuple[float, float]] = {}
        self._busy = False

    def expect(self, done: Callable[[], bool], patience: float, linger: float = 0.0) -> None:
        self._expected[done] = (time.monotonic() + patience, linger)
        if len(self._expected) % 64 == 0:  # A test that never advances must not pile these up.
            for over in [each for each in self._expected if each is not done and each()]:
                del self._expected[over]

    async def advance(self, seconds: float) -> None:
        await self._settle()
        target = self._seconds + seconds
        while (when := self._next_due()) <= target:
            self._seconds = max(self._seconds, when)
            Context().run(self._fire_due)
            await self._settle()
        self._seconds = max(self._seconds, target)

    def _wake_by(self, when: float) -> None:
        self._busy = True
        if when <= self._seconds:
            asyncio.get_running_loop().call_soon(self._fire_due, context=Context())

    def _fire_due(self) -> None:
        while self._next_due() <= self._seconds:
            self._fire_next()

    async def _settle(self) -> None:
        """Let the loop and the threads that were expected catch up with the time."""
        quiet = 0
        for _ in range(_MOST_TURNS):
            self._busy = bool(self._expected)
            await self._wait_for_threads()
            await asyncio.sleep(0)
            quiet = 0 if self._busy or self._expected else quiet + 1
            if quiet == _QUIET_TURNS:
                return

    async def _wait_for_threads(self) -> None:
        expected, self._expected = self._expected, {}
        for done, (deadline, _) in expected.items():
            for turn in itertools.count():
                if done() or time.monotonic() > deadline:
                    break
                await asyncio.sleep(0 if turn < _QUIET_TURNS else 0.001)
        if linger := max((linger for _, linger in expected.values()), default=0.0):
            await asyncio.sleep(linger)
