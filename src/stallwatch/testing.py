"""Hours of supervision in milliseconds, for your tests."""

import asyncio
import itertools
import time
from collections.abc import Callable
from contextvars import Context
from math import inf
from typing import Any
from weakref import WeakSet

from stallwatch._config import Settings
from stallwatch._core.durations import Duration, seconds_argument
from stallwatch._core.limits import CONFIRM_TIME
from stallwatch._run.observers import Snapshot
from stallwatch._store import Store
from stallwatch._supervisor.engine import Engine
from stallwatch._system.callbacks import Callback
from stallwatch._system.clock import Clock
from stallwatch._system.log import wait_for_the_log
from stallwatch._system.loop_monitor import LoopMonitor
from stallwatch._system.services import Services
from stallwatch._workers.isolated.worker import IsolatedWorker
from stallwatch._workers.process.worker import ProcessWorker
from stallwatch._workers.task import TaskWorker
from stallwatch._workers.thread import ThreadWorker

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
        await self._time.sleep(seconds_argument("seconds", seconds) or 0.0)

    def _engine(self, settings: Settings, store: Store | None, on_event: Callback | None) -> Engine:
        return _TestEngine(self._time, settings, store, on_event)


class _ManualTime(Clock):
    """The clock as the supervisor sees it."""

    def __init__(self) -> None:
        super().__init__()
        self._seconds = 0.0
        self.now = lambda: self._seconds
        self._expected: dict[Callable[[], bool], tuple[float, float]] = {}
        self._busy = False
        self.engines: WeakSet[_TestEngine] = WeakSet()

    def expect(self, done: Callable[[], bool], patience: float, linger: float = 0.0) -> None:
        """Stand still until `done()`, for at most `patience` real seconds, and `linger` more."""
        self._expected[done] = (time.monotonic() + patience, linger)
        if len(self._expected) % 64 == 0:  # A test that never advances must not pile these up.
            for over in [each for each in self._expected if each is not done and each()]:
                del self._expected[over]

    async def advance(self, seconds: float) -> None:
        await self._settle()
        target = self._seconds + seconds
        while (when := self.next_due()) <= target:
            self._seconds = max(self._seconds, when)
            Context().run(self._fire_due)
            await self._settle()
        self._seconds = max(self._seconds, target)

    def wake_by(self, when: float) -> None:
        self._busy = True
        if when <= self._seconds:
            asyncio.get_running_loop().call_soon(self._fire_due, context=Context())

    def _fire_due(self) -> None:
        while self.next_due() <= self._seconds:
            self.fire_next()

    async def _settle(self) -> None:
        """Let the loop and the threads, processes and stores catch up with the time."""
        quiet = 0
        for _ in range(_MOST_TURNS):
            for engine in self.engines:
                engine.expect_store()
            self._busy = bool(self._expected)
            await self._wait_for_threads()
            await asyncio.sleep(0)
            quiet = 0 if self._busy or self._expected else quiet + 1
            if quiet == _QUIET_TURNS:
                break
        wait_for_the_log()

    async def _wait_for_threads(self) -> None:
        expected, self._expected = self._expected, {}
        for done, (deadline, _) in expected.items():
            for turn in itertools.count():
                if done() or time.monotonic() > deadline:
                    break
                await asyncio.sleep(0 if turn < _QUIET_TURNS else 0.001)
        if linger := max((linger for _, linger in expected.values()), default=0.0):
            await asyncio.sleep(linger)


class _NoMonitor(LoopMonitor):
    """Manual time never passes unseen, so there are no pauses to look out for."""

    def hold(self, limit: float | None) -> None:
        pass

    release = hold


class _TestServices(Services):
    def __init__(self, time: _ManualTime) -> None:
        super().__init__()
        self.clock = self._time = time
        self.monitor = _NoMonitor(time, self.loop)

    def in_thread(self, work: Callable[[], object], then: Callable[[], object]) -> None:
        done: list[object] = []
        super().in_thread(work, lambda: done.append(then()))
        self._time.expect(lambda: bool(done), patience=1.0)


class _TestEngine(Engine):
    """Tells the clock of the work that goes on in real time, which it would otherwise outrun."""

    kinds = frozenset({"started", "stopping"})

    def __init__(self, time: _ManualTime, *parts: Any) -> None:
        super().__init__(_TestServices(time), *parts)
        self.observers = self.observers.plus(self)
        self._time = time
        self._store_calls: WeakSet[asyncio.Task[None]] = WeakSet()
        time.engines.add(self)

    def observe(self, kind: str, snapshot: Snapshot, message: str) -> None:
        run = self.sessions.roster.unfinished[snapshot.id].run
        worker = run.worker
        if kind == "stopping":
            in_task = isinstance(worker, TaskWorker) and not worker.begins_in_thread
            only_a_task = in_task and not (run.stop and run.stop.parts[1:])
            patience = 0.02 if only_a_task else 0.5
            self._time.expect(lambda: not run.stop or run.stop.parts_stopped(), patience)
        elif isinstance(worker, ThreadWorker) and worker.begins_in_thread:
            self._time.expect(lambda: worker.thread_id is not None or worker.stopped, 5.0, 0.05)
        elif isinstance(worker, ProcessWorker):
            self._time.expect(lambda: worker.agent is not None or worker.stopping, 5.0, 0.05)
        elif isinstance(worker, IsolatedWorker):
            self._time.expect(lambda: worker.began or worker.stopping, 30.0, 0.05)

    def expect_store(self) -> None:
        for writer in self.sharing.writers if self.sharing else ():
            if (call := writer.task) and not writer.failing and call not in self._store_calls:
                self._store_calls.add(call)
                self._time.expect(call.done, patience=2.0)

    async def shutdown(self, drain: float) -> None:
        """A test that fails inside `async with` will never advance its clock past the grace."""

        def give_up() -> None:
            for turn in list(self.sessions.roster.unfinished.values()):
                if turn.run.stop is not None:
                    turn.run.stop.abandon()

        def after_drain() -> None:
            timers.append(self.services.real_clock.call_later(CONFIRM_TIME, give_up))

        timers = [self._time.call_later(drain, after_drain)]
        try:
            await super().shutdown(drain)
        finally:
            for timer in timers:
                timer.cancel()
