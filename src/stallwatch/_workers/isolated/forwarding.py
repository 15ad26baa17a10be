"""The child's journal, which passes on to the gateway all that it is told.

The function may take the GIL for a long time right after any report, so a report is written by
the thread that makes it. The exception is progress, or a sign of life, that follows another within
one period: a thread sends the last of those when the period is over. Nothing else is ever sent,
so a function that hangs is silent.
"""

import threading
import time
from collections import deque
from contextlib import suppress
from math import inf
from typing import IO

from stallwatch._core.activity import ScopeLimits
from stallwatch._core.text import as_text
from stallwatch._tracking.journal import Journal
from stallwatch._tracking.ownership import Said
from stallwatch._tracking.scope import Kind, Scope
from stallwatch._tracking.tracker import belongs_to
from stallwatch._workers.isolated.wire import Setup, encode, write_all

_LONGEST_DESCRIPTION = 1000
_FORWARDED = (Kind.MODEL, Kind.TOOL, Kind.WAIT)


class ForwardingJournal(Journal):
    def __init__(self, pipe: IO[bytes], setup: Setup) -> None:
        limits = ScopeLimits(max_iterations=setup.max_iterations)
        super().__init__(time.monotonic, limits, setup.run_id, belongs_to)
        self._pipe, self._period = pipe, setup.period
        self._unwritten: deque[bytes] = deque()
        self._writing = False
        self._period_began = threading.Lock()  # It is released to wake `send_batches`.
        self._period_began.acquire()
        # These two are by whether the report is progress.
        self._unsent: dict[bool, tuple[float, object]] = {}
        self._due = {True: -inf, False: -inf}

    def report(
        self, description: object, scope: Scope | None, is_progress: bool, at: float | None = None
    ) -> None:
        super().report(description, scope, is_progress, now := self.now())
        text = description.text if isinstance(description, Said) else description
        self._unsent[is_progress] = (now, text)
        if now >= self._due[is_progress]:
            self.send()

    def ready(self) -> None:
        self.send("ready")

    def open(self, scope: Scope, within: Scope | None) -> None:
        with self.lock:
            super().open(scope, within)
            if scope.is_open and scope.kind in _FORWARDED:
                facts = (scope.kind.value, scope.name, scope.quiet_for, id(scope.carries))
                self.send("open", id(scope), *facts, scope.caller, scope.is_hidden)

    def close(self, scope: Scope, *, failed: bool = False) -> None:
        with self.lock:
            if scope.is_open and scope.kind in _FORWARDED:
                self.send("close", id(scope), failed)
            super().close(scope, failed=failed)

    def answered(self, caller: int, rate_limit: int | None, retry_after: float | None) -> None:
        self.send("answered", caller, rate_limit, retry_after)

    def requested(self, tools: tuple[str, ...]) -> None:
        self.send("requested", tools)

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
        now = self.now()
        signs = [
            (*self._unsent.pop(is_progress), is_progress) for is_progress in list(self._unsent)
        ]
        for at, description, is_progress in sorted(signs, key=lambda sign: sign[0]):
            self._due[is_progress] = now + self._period
            # One that the GIL has held up must not pass for new. The usual delay is left out, as
            # it is real time, and the gateway's clock may be a manual one.
            age, text = max(now - at - 2 * self._period, 0.0), as_text(description)
            self._unwritten.append(encode("report", age, text[:_LONGEST_DESCRIPTION], is_progress))
        if signs and self._period_began.locked():
            self._period_began.release()
