"""The jobs that pools' threads are doing for one run. Cancelling the agent does not end them.

A job that is still in its pool's queue is not one of these: it may never begin.
"""

import threading
from collections.abc import Callable
from functools import partial
from types import FrameType

from stallwatch._core.lifecycle import Liveness
from stallwatch._system.stacks import format_frames, thread_frames
from stallwatch._workers.base import Host, Stoppable


class RunningJobs(Stoppable):
    """One part of a stop for all the jobs, so that it covers those that begin during the stop.

    It needs no lock. A job is removed before `_stopping` is read, and the stop sets `_stopping`
    before it looks for jobs, so the end of the last job cannot be missed by both.
    """

    abandonable = True

    def __init__(self, host: Host) -> None:
        self._host = host
        self._threads: dict[FrameType, int] = {}
        """The frame that called each job, and its thread."""
        self._stopping = self._given_up = False

    @property
    def liveness(self) -> Liveness:  # type: ignore[override]
        return Liveness.LIVE if self._threads else Liveness.EXITED

    @property
    def stopped(self) -> bool:
        return self._given_up or not self._threads

    @stopped.setter
    def stopped(self, value: bool) -> None:
        self._given_up = value

    def begin(self, caller: FrameType) -> Callable[[], None]:
        """Called in the job's thread. Gives the function to call when the job has ended."""
        self._threads[caller] = threading.get_ident()
        return partial(self._end, caller)

    def stop(self) -> None:
        """The interrupt is all that can be done."""
        self._stopping = True

    def stacks(self) -> dict[int, str]:
        """Where each job is, by its thread."""
        found = {}
        for caller, thread_id in self._threads.copy().items():
            frames = thread_frames(thread_id)
            if caller in frames:
                inside = frames[frames.index(caller) + 1 :]
                found[thread_id] = f"  In a thread pool:\n{format_frames(inside)}"
        return found

    def _end(self, caller: FrameType) -> None:
        del self._threads[caller]
        if self._stopping and not self._threads:
            self._host.services.post(self._host.changed)
