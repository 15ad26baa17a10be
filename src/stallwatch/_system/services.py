"""The loop, the clocks and the monitor that all the runs of one supervisor use."""

import asyncio
from collections.abc import Callable
from functools import partial

from stallwatch._core.hedges import SlowModels
from stallwatch._system.callbacks import Callbacks
from stallwatch._system.clock import Clock, LoopClock
from stallwatch._system.garbage import Collector
from stallwatch._system.log import logger
from stallwatch._system.loop_monitor import LoopMonitor
from stallwatch._system.threads import on_loop, post, start_thread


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
        self.launches = self.executing = 0
        """How many runs have been launched, and how many of those have no outcome yet."""
        self.slow_models = SlowModels()
        self.collector = Collector(self.real_clock)
        self.callbacks = Callbacks(self.loop)
        self.store_files: Callable[[], set[str]] = set
        """Gives the real paths of the files that the store writes. It may block."""

    def in_thread(self, work: Callable[[], object], then: Callable[[], object]) -> None:
        """Call `work` in a thread, and `then` on the loop. RuntimeError if there is no thread."""

        def errand() -> None:
            work()
            self.post(then)

        start_thread("errand", errand)

    def close(self) -> None:
        self.monitor.close()
