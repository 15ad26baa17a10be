"""The child's activity log, which passes on to the gateway all that it is told.

The function may take the GIL for a long time right after any report, so a report is written by
the thread that makes it. The exception is progress, or a sign of life, that follows another within
one period: a thread sends the last of those when the period is over. Nothing else is ever sent,
so a function that hangs is silent.
"""

import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from math import inf
from types import FrameType
from typing import IO, Any

from stallwatch._core.text import as_text
from stallwatch._tracking.activity_log import ActivityLog
from stallwatch._tracking.interrupt import Interrupt
from stallwatch._tracking.replies import caller
from stallwatch._tracking.spans import Span
from stallwatch._workers.isolated.wire import Setup, encode, write_all

_LONGEST_DESCRIPTION = 1000


def _forwarded(method: Callable[..., None]) -> Any:
    """A method that is called on the gateway's log too. Its arguments are plain values."""

    def forward(self: "ForwardingLog", *args: object) -> None:
        method(self, *args)
        self.send("call", caller(), method.__name__, args)

    return forward


class ForwardingLog(ActivityLog):
    ready = _forwarded(ActivityLog.ready)
    model_asked = _forwarded(ActivityLog.model_asked)
    model_answered = _forwarded(ActivityLog.model_answered)
    model_requested = _forwarded(ActivityLog.model_requested)

    def __init__(self, pipe: IO[bytes], setup: Setup) -> None:
        self._pipe, self._period = pipe, setup.period
        self._unwritten: deque[bytes] = deque()
        self._writing = False
        self._period_began = threading.Lock()  # It is released to wake `send_batches`.
        self._period_began.acquire()
        self._progress_due = self._alive_due = inf
        self.mutex = threading.RLock()
        super().__init__(time.monotonic, self.mutex, Interrupt(self.mutex), setup.max_iterations)
        self._sent_progress, self._sent_alive = self.progress, self.alive
        self._progress_due = self._alive_due = -inf
        self.started, self.shortest_limit = self.now(), setup.shortest_limit

    @property
    def progress(self) -> tuple[float, str]:
        return self._progress

    @progress.setter
    def progress(self, report: tuple[float, str]) -> None:
        self._progress = report
        if report[0] >= self._progress_due:
            self.send()

    @property
    def alive(self) -> tuple[float, str, object]:
        return self._alive

    @alive.setter
    def alive(self, report: tuple[float, str, object]) -> None:
        self._alive = report
        if report[0] >= self._alive_due:
            self.send()

    def enter(self, span: Span, frame: FrameType | None, *, is_async: bool = False) -> None:
        with self.lock:
            super().enter(span, frame, is_async=is_async)
            if span in self.spans:
                age = None if span.began is None else self.now() - span.began
                self.send("enter", id(span), span.kind.value, span.name, span.seconds, age)

    def exit(self, span: Span, failed: bool) -> None:
        with self.lock:
            if span in self.spans:
                super().exit(span, failed)
                self.send("exit", id(span), failed)

    def send(self, *message: object) -> None:
        """Write the progress and sign of life that are still unsent, and then the message."""
        with self.lock:
            self._queue_signs()
            if message:
                self._unwritten.append(encode(*message))
            if self._writing:  # The collector has closed a span in the middle of a write.
                return
            try:
                self._writing = True
                while self._unwritten:
                    with suppress(OSError):  # The gateway has gone.
                        write_all(self._pipe, self._unwritten.popleft())
            finally:
                self._writing = False

    def send_batches(self) -> None:
        while self._period_began.acquire():
            time.sleep(self._period)
            self.send()

    def _queue_signs(self) -> None:
        progress, alive, now = self._progress, self._alive, self.now()
        signs: list[tuple[str, float, str]] = []
        if progress is not self._sent_progress:
            self._sent_progress, self._progress_due = progress, now + self._period
            signs.append(("progress", *progress))
        if alive is not self._sent_alive:
            self._sent_alive, self._alive_due = alive, now + self._period
            signs.insert(len(signs) if alive[2] is progress else 0, ("alive", *alive[:2]))
        for kind, at, description in signs:
            # One that the GIL has held up must not pass for new. The usual delay is left out, as
            # it is real time, and the gateway's clock may be a manual one.
            age = max(now - at - 2 * self._period, 0.0)
            self._unwritten.append(encode(kind, age, as_text(description)[:_LONGEST_DESCRIPTION]))
        if signs and self._period_began.locked():
            self._period_began.release()
