"""Hours of supervision in milliseconds, for your tests."""

import asyncio
import heapq
import itertools
import time
from collections.abc import Callable
from contextvars import Context
from math import inf

from ._core.durations import Duration
from ._runtime.tracker import seconds_argument

__all__ = ["ManualClock"]

_QUIET_TURNS = 20
_MOST_TURNS = 1000


class ManualClock:
    """Time that moves only when a test says so: `Supervisor(clock=ManualClock())`.

    It drives every limit, notice and grace period. `asyncio.sleep`, `time.sleep` and child
    processes stay on real time.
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


class _Timer:
    __slots__ = ("callback",)

    def __init__(self, callback: Callable[[], object]) -> None:
        self.callback: Callable[[], object] | None = callback

    def cancel(self) -> None:
        self.callback = None

    def fire(self) -> None:
        callback, self.callback = self.callback, None
        if callback is not None:
            callback()


class _ManualTime:
    """The clock as the supervisor sees it."""

    def __init__(self) -> None:
        self._seconds = 0.0
        self.now: Callable[[], float] = lambda: self._seconds
        self._timers: list[tuple[float, int, _Timer]] = []
        self._order = itertools.count()
        self._expected: list[tuple[Callable[[], bool], float, float]] = []
        self._prune_at = 64
        self._busy = False

    def call_at(self, when: float, callback: Callable[[], object]) -> _Timer:
        timer, self._busy = _Timer(callback), True
        if when <= self._seconds:
            asyncio.get_running_loop().call_soon(timer.fire, context=Context())
        else:
            self._prune()
            heapq.heappush(self._timers, (when, next(self._order), timer))
        return timer

    def expect(self, done: Callable[[], bool], patience: float, linger: float = 0.0) -> None:
        self._prune()
        self._expected.append((done, time.monotonic() + patience, linger))

    async def advance(self, seconds: float) -> None:
        await self._settle()
        target = self._seconds + seconds
        while (when := self._next_due()) <= target:
            self._seconds = max(self._seconds, when)
            while self._next_due() <= when:
                Context().run(heapq.heappop(self._timers)[2].fire)
            await self._settle()
        self._seconds = max(self._seconds, target)

    def _next_due(self) -> float:
        while self._timers and self._timers[0][2].callback is None:
            heapq.heappop(self._timers)
        return self._timers[0][0] if self._timers else inf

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
        expected, self._expected = self._expected, []
        for done, deadline, _ in expected:
            for turn in itertools.count():
                if done() or time.monotonic() > deadline:
                    break
                await asyncio.sleep(0 if turn < _QUIET_TURNS else 0.001)
        if linger := max((linger for _, _, linger in expected), default=0.0):
            await asyncio.sleep(linger)

    def _prune(self) -> None:
        """Keep a test that never advances from piling up what is over."""
        if len(self._timers) + len(self._expected) > self._prune_at:
            self._timers[:] = sorted(each for each in self._timers if each[2].callback is not None)
            self._expected[:-1] = [each for each in self._expected[:-1] if not each[0]()]
            self._prune_at = 2 * (len(self._timers) + len(self._expected)) + 64
