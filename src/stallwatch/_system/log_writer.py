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

_MOMENT = 0.02
"""How often a caller that waits looks at whether the sink is still taking lines."""
_GATHER = 0.05
"""How long the thread waits for more lines before it ends, unless someone calls `catch_up`."""


class LogWriter:
    """A line is a function that writes it, and never raises."""

    def __init__(self, report_dropped: Callable[[int], object]) -> None:
        self._report_dropped = report_dropped
        # `_changed` guards all of these. A line stays in `_lines` until it has been written.
        self._changed = threading.Condition()
        self._lines: deque[Callable[[], object]] = deque()
        self._thread: threading.Thread | None = None
        self._written = self._dropped = 0
        self._awaited: list[int] = []
        """The counts of written lines that callers wait for. Waking them at each line is costly."""
        self._behind = False
        self._linger = 0.0
        self._budget, self._budget_at = LONGEST_WAIT, time.monotonic()

    def write(self, line: Callable[[], object], *, wait: bool) -> None:
        """Without `wait`, call `catch_up` later: one hand-over for many lines costs far less."""
        with self._changed:
            if threading.current_thread() is not self._thread and self._has_thread():
                self._queue(line)
                self._linger = _GATHER
                if wait or len(self._lines) >= MOST_QUEUED // 4:
                    self.catch_up()
                return
        line()  # The sink itself has logged, or there is no thread to be had.

    def catch_up(self) -> None:
        """Wait for the lines so far, within the budget."""
        with self._changed:
            self._linger = 0.0
            self._changed.notify_all()
            if self._behind or not self._lines or threading.current_thread() is self._thread:
                return
            last = self._written + len(self._lines)
            earned = _SHARE_OF_TIME * (time.monotonic() - self._budget_at)
            self._budget = min(self._budget + earned, LONGEST_WAIT)
            self._awaited.append(last)
            try:
                while self._written < last and not self._behind:
                    self._wait_a_moment(last)
            finally:
                self._awaited.remove(last)

    def _wait_a_moment(self, last: int) -> None:
        before, began, is_all_left = self._written, time.monotonic(), self._budget <= _MOMENT
        self._changed.wait_for(lambda: self._written >= last, min(self._budget, _MOMENT))
        self._behind, self._budget_at = is_all_left and self._written == before, time.monotonic()
        earned = _FOR_EACH_LINE * (self._written - before) - (self._budget_at - began)
        self._budget = min(max(self._budget + earned, 0.0), LONGEST_WAIT)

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
        self._lines.append(line)  # The thread is not woken: it looks again before it ends.

    def _has_more(self) -> bool:
        if not self._lines and self._linger:
            self._changed.wait(self._linger)
        return bool(self._lines)

    def _serve(self) -> None:
        with self._changed:
            while self._has_more():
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
                if not self._lines or self._written in self._awaited:
                    self._changed.notify_all()
            self._thread = None
