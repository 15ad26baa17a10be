"""Reusable daemon threads, as many as are needed.

A bounded pool would let hung agents starve healthy ones, and a thread that is not a daemon would
keep the interpreter from exiting.
"""

import threading
from collections.abc import Callable

_IDLE_LIFE = 10.0

Job = tuple[Callable[[], None], Callable[[], None]]


class ThreadPool:
    def __init__(self) -> None:
        # Whoever removes a thread from here decides what it does next: `submit` gives it a job,
        # `close` or the thread itself ends it. A dict's pop is atomic, so only one of them can.
        self._idle: dict[_PoolThread, bool] = {}
        self._closed = False

    def submit(self, work: Callable[[], None], report: Callable[[], None]) -> None:
        """Call `work` and then `report` in a thread. Neither may raise.

        The thread is offered for reuse between the two, so that a caller who hears `report` and
        submits again finds it. Raises RuntimeError if the system has no thread to give.
        """
        try:
            thread, _ = self._idle.popitem()
        except KeyError:
            _PoolThread(self, (work, report)).start()
        else:
            thread.hand((work, report))

    def close(self) -> None:
        """End the idle threads now, and the others when their work returns."""
        self._closed = True
        for thread in list(self._idle):
            if self._idle.pop(thread, False):
                thread.hand(None)


class _PoolThread(threading.Thread):
    def __init__(self, pool: ThreadPool, job: Job) -> None:
        super().__init__(name="stallwatch-worker", daemon=True)
        self._pool = pool
        self._job: Job | None = job
        self._handed = threading.Lock()
        self._handed.acquire()

    def hand(self, job: Job | None) -> None:
        self._job = job
        self._handed.release()

    def run(self) -> None:
        while self._do_job():
            # `_closed` is read after this thread became idle, so `close` cannot have missed both.
            if not self._handed.acquire(timeout=0 if self._pool._closed else _IDLE_LIFE):
                if self._pool._idle.pop(self, False):
                    return
                self._handed.acquire()

    def _do_job(self) -> bool:
        job, self._job = self._job, None
        if job is None:
            return False
        job[0]()
        self._pool._idle[self] = True
        job[1]()
        return True


def in_pool_thread() -> bool:
    return isinstance(threading.current_thread(), _PoolThread)
