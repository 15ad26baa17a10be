"""Freeing what a thread that was stopped, or failed, has left in its `threading.local`.

Such a thread can end in the middle of a transaction. Its connection then holds the database's
lock against every other chat until it is closed, and one that is part of a cycle, as sqlite3's are,
is closed only by the garbage collector.
"""

import gc
import threading
from math import inf

from stallwatch._system.clock import Clock

_SOON = 0.02
_SHARE_OF_TIME = 0.001
"""A full collection holds up the whole process, so most look at the young objects alone."""


class Collector:
    """It belongs to the loop. One collection serves all the threads that have ended by then."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._threads: list[threading.Thread] = []
        self._rests_until = -inf

    def after(self, thread: threading.Thread) -> None:
        """Collect once this thread, which is about to end, has done so."""
        if not self._threads:
            self._clock.call_later(_SOON, self._collect)
        self._threads.append(thread)

    def _collect(self) -> None:
        threads, self._threads, began = self._threads, [], self._clock.now()
        alive = [thread for thread in threads if thread.is_alive()]
        if len(alive) < len(threads) and gc.isenabled():
            gc.collect(2 if (is_full := began >= self._rests_until) else 1)
            if is_full:
                self._rests_until = began + (self._clock.now() - began) / _SHARE_OF_TIME
        for thread in alive:
            self.after(thread)
