"""Writes the log from a thread, so that a sink which blocks cannot freeze the gateway.

Whoever logs waits until the line is written, as with any log, for as long as the sink is quick.
That waiting has a budget. Once it is used up, lines are queued and nobody waits, until the thread
has caught up. Lines beyond the queue's bound are dropped and counted.
"""

import threading
import time
from collections import deque
from collections.abc import Callable
from functools import partial

from stallwatch._system.threads import start_thread

MOST_QUEUED = 1000
LONGEST_WAIT = 0.5

# The budget is topped up by these, so a sink that stays under either is always waited for.
_FOR_EACH_LINE = 0.005
_SHARE_OF_TIME = 0.05

_BURST = 0.005
"""After lines this close together, the thread waits as long for another. Otherwise it ends."""


class LogWriter:
    """A line is a function that writes it, and never raises."""

    def __init__(self, report_dropped: Callable[[int], object]) -> None:
        self._report_dropped = report_dropped
        # `_changed` guards all of these. A line stays in `_lines` until it has been written.
        self._changed = threading.Condition()
        self._lines: deque[Callable[[], object]] = deque()
        self._thread: threading.Thread | None = None
        self._written = self._dropped = 0
        self._behind = False
        self._linger = 0.0
        self._budget, self._budget_at = LONGEST_WAIT, time.monotonic()

    def write(self, line: Callable[[], object]) -> None:
        with self._changed:
            if threading.current_thread() is not self._thread and self._has_thread():
                self._queue(line)
                return
        line()  # The sink itself has logged, or there is no thread to be had.

    def flush(self) -> None:
        """At exit. Wait for the lines that are queued, unless the sink is too slow for that."""
        with self._changed:
            self._changed.wait_for(lambda: not (self._lines or self._dropped), 2 * LONGEST_WAIT)

    def _has_thread(self) -> bool:
        try:
            self._thread = self._thread or start_thread("log", self._serve)
        except RuntimeError:
            return False
        return True

    def _queue(self, line: Callable[[], object]) -> None:
        if len(self._lines) >= MOST_QUEUED:
            self._dropped += 1
            return
        self._lines.append(line)
        self._changed.notify_all()
        if self._behind:
            return
        began, number = time.monotonic(), self._written + len(self._lines)
        self._linger = _BURST if began - self._budget_at < _BURST else 0.0
        earned = _FOR_EACH_LINE + _SHARE_OF_TIME * (began - self._budget_at)
        budget = min(self._budget + earned, LONGEST_WAIT)
        self._behind = not self._changed.wait_for(lambda: self._written >= number, budget)
        self._budget_at = time.monotonic()
        self._budget = max(budget - (self._budget_at - began), 0.0)

    def _serve(self) -> None:
        with self._changed:
            while self._changed.wait_for(lambda: self._lines, self._linger):
                self._changed.release()
                try:
                    self._lines[0]()
                finally:
                    self._changed.acquire()
                self._lines.popleft()
                self._written += 1
                if self._dropped and not self._lines:
                    self._lines.append(partial(self._report_dropped, self._dropped))
                    self._dropped = 0
                self._behind = self._behind and bool(self._lines)
                self._changed.notify_all()
            self._thread = None
