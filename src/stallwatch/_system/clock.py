"""The one interface to time: what time it is, and timers."""

import heapq
import itertools
import time
from asyncio import AbstractEventLoop, Event, TimerHandle
from collections.abc import Callable
from contextvars import Context
from math import inf

_AT_ONCE = 50
_SLOW_TURN = 0.05
_LONGEST_RING = 0.1


class Timer:
    __slots__ = ("_clock", "callback")

    def __init__(self, clock: "Clock", callback: Callable[[], object]) -> None:
        self._clock = clock
        self.callback: Callable[[], object] | None = callback

    def cancel(self) -> None:
        if self.callback is not None:
            self.callback = None
            self._clock._dropped()


class Clock:
    """Timers in order of time, and of setting within one moment. A subclass fires them.

    They are not the loop's own: nearly all are cancelled, and those of the loop cost several times
    as much, stay in its heap afterwards, and keep a caller's context variables alive there.
    """

    now: Callable[[], float]
    """Safe from any thread. All else belongs to the loop."""

    def __init__(self) -> None:
        self._heap: list[tuple[float, int, Timer]] = []
        self._order = itertools.count()
        self._pending = 0

    def call_at(self, when: float, callback: Callable[[], object]) -> Timer:
        timer = Timer(self, callback)
        heapq.heappush(self._heap, (when, next(self._order), timer))
        self._pending += 1
        self.wake_by(when)
        return timer

    def call_later(self, delay: float, callback: Callable[[], object]) -> Timer:
        return self.call_at(self.now() + delay, callback)

    async def sleep(self, seconds: float) -> None:
        woken = Event()
        timer = self.call_later(seconds, woken.set)
        try:
            await woken.wait()
        finally:
            timer.cancel()

    def wake_by(self, when: float) -> None:
        """A timer has been set."""

    def rest(self) -> None:
        """No timer is left."""

    def next_due(self) -> float:
        heap = self._heap
        while heap and heap[0][2].callback is None:
            heapq.heappop(heap)
        return heap[0][0] if heap else inf

    def fire_next(self) -> None:
        """Call only after `next_due`."""
        timer = heapq.heappop(self._heap)[2]
        callback = timer.callback
        timer.cancel()
        assert callback is not None
        callback()

    def _dropped(self) -> None:
        self._pending -= 1
        if not self._pending:
            self._heap.clear()
            self.rest()
        elif len(self._heap) > 2 * self._pending + 64:
            self._heap[:] = [each for each in self._heap if each[2].callback is not None]
            heapq.heapify(self._heap)


class LoopClock(Clock):
    """Keeps one timer of the loop's, for the earliest of its own."""

    def __init__(self, loop: AbstractEventLoop) -> None:
        super().__init__()
        self.now = time.monotonic
        self._loop = loop
        self._context = Context()
        self._alarm: TimerHandle | None = None
        self._alarm_at = inf
        self._broke_off = inf
        """When the last ring ended, if it left timers that were due."""

    def wake_by(self, when: float) -> None:
        if when < self._alarm_at:
            if self._alarm is not None:
                self._alarm.cancel()
            # By delay, as `loop.time` need not be `time.monotonic`. uvloop rounds to milliseconds,
            # and would spin on less.
            delay = when - self.now()
            delay = 0 if delay <= 0 else max(delay, 0.001)
            self._alarm = self._loop.call_later(delay, self._ring, context=self._context)
            self._alarm_at = when

    def rest(self) -> None:
        if self._alarm is not None:
            self._alarm.cancel()
            self._alarm, self._alarm_at = None, inf

    def _ring(self) -> None:
        self._alarm, self._alarm_at = None, -inf  # So that the callbacks' timers set no alarm.
        now = self.now()
        # On a slow loop the next ring is far off, so this one takes up to half a turn's time.
        turn, self._broke_off = now - self._broke_off, inf
        until = now + min(turn / 2, _LONGEST_RING) if turn > _SLOW_TURN else -inf
        try:
            # A few at a time: when thousands fall due, the loop still serves its sockets, and
            # each verdict is delivered without waiting for all the others.
            for count in itertools.count():
                if self.next_due() > now:
                    break
                if count >= _AT_ONCE and (later := self.now()) > until:
                    self._broke_off = later
                    break
                self.fire_next()
        finally:
            self._alarm_at = inf
            self.wake_by(self.next_due())
