"""Reusable threads, as many as are needed: with a bound, hung agents would starve healthy ones."""

import threading
from collections.abc import Callable

from stallwatch._system.threads import start_thread

IDLE_LIFE = 10.0

Job = tuple[Callable[[], object], Callable[[], object]]


class _Inbox:
    """Where one thread finds its next job. `handed` is released when there is one, or None."""

    def __init__(self, job: Job) -> None:
        self.job: Job | None = job
        self.handed = threading.Lock()
        self.handed.acquire()


class ThreadPool:
    def __init__(self) -> None:
        # Whoever removes an inbox from here decides what its thread does next: `submit` gives it
        # a job, and `close` or the thread itself ends it. A dict's pop is atomic, so only one can.
        self._idle: dict[_Inbox, bool] = {}
        self._closed = False

    def submit(self, work: Callable[[], object], report: Callable[[], object]) -> None:
        """Call `work` and then `report` in a thread. Neither may raise.

        The thread is offered for reuse between the two, so that a caller who hears `report` and
        submits again finds it. Raises RuntimeError if the system has no thread to give.
        """
        try:
            inbox, _ = self._idle.popitem()
        except KeyError:
            start_thread("worker", self._serve, _Inbox((work, report)))
        else:
            inbox.job = (work, report)
            inbox.handed.release()

    def close(self) -> None:
        """End the idle threads now, and the others when their work returns."""
        self._closed = True
        for inbox in list(self._idle):
            if self._idle.pop(inbox, False):
                inbox.handed.release()

    def _serve(self, inbox: _Inbox) -> None:
        while self._do_job(inbox):
            # `_closed` is read after this thread became idle, so `close` cannot have missed both.
            if not inbox.handed.acquire(timeout=0 if self._closed else IDLE_LIFE):
                if self._idle.pop(inbox, False):
                    return
                inbox.handed.acquire()

    def _do_job(self, inbox: _Inbox) -> bool:
        job, inbox.job = inbox.job, None
        if job is None:
            return False
        job[0]()
        self._idle[inbox] = True
        job[1]()
        return True
