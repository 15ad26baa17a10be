"""The loop, the clocks and the threads that all the runs of one supervisor use."""

import asyncio
from collections.abc import Callable
from functools import partial

from stallwatch._system.callbacks import Callbacks
from stallwatch._system.clock import Clock, LoopClock
from stallwatch._system.log import logger
from stallwatch._system.loop_monitor import LoopMonitor
from stallwatch._system.pool import ThreadPool
from stallwatch._system.threads import on_loop, post


class Services:
    def __init__(self) -> None:
        logger()  # It is loaded now: a gateway in trouble may have no descriptor to import with.
        self.loop = asyncio.get_running_loop()
        self.on_loop = partial(on_loop, self.loop)
        self.post = partial(post, self.loop)
        self.real_clock: Clock = LoopClock(self.loop)
        """For waiting on a thread, a process or a store, which no other clock could hurry."""
        self.clock: Clock = self.real_clock
        """For limits and notices."""
        self.monitor = LoopMonitor(self.clock, self.loop)
        self.pool = ThreadPool()
        """For agents. Our own errands have another, so that agents cannot take its last thread."""
        self._errands = ThreadPool()
        self.callbacks = Callbacks(self.loop)
        self.store_files: Callable[[], set[str]] = set
        """Gives the real paths of the files that the store writes. It may block."""

    def in_thread(self, work: Callable[[], object], then: Callable[[], object]) -> None:
        """Call `work` in a thread, and `then` on the loop. RuntimeError if there is no thread."""
        self._errands.submit(work, partial(self.post, then))

    def close(self) -> None:
        self.pool.close()
        self._errands.close()
        self.monitor.close()
