"""A call that a pool's thread makes for a run."""

import asyncio
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from stallwatch._system.waits import twins_of
from stallwatch._tracking.journal import Journal
from stallwatch._tracking.ownership import Hold
from stallwatch._tracking.place import Place
from stallwatch._tracking.scope import INNERMOST, Cut, Kind, Scope
from stallwatch._tracking.span import raise_cut
from stallwatch._tracking.strands import THIS_THREAD, Shared, Strand


@contextmanager
def as_job(
    journal: Journal, shared: Shared | None, job: Strand | None, frame: FrameType
) -> Iterator[None]:
    """Raises if it is being cancelled: a thread that a cut has freed can get to it first."""
    if job is None or asyncio._get_running_loop() is not None:
        yield
        return
    scope = Scope(Kind.JOB, "", job, shared, False, place=Place(), frames=[frame])
    outer, THIS_THREAD.job, job.thread = THIS_THREAD.job, job, threading.get_ident()
    try:
        with journal.lock:
            journal.open(scope, None)
            if shared is None and (cut := _cut_that_cancels(journal, job)):
                raise_cut(cut.error)
        yield
    finally:
        THIS_THREAD.job, job.thread = outer, None
        journal.close(scope)
        scope.frames = None


def _cut_that_cancels(journal: Journal, job: Strand) -> Cut | None:
    """Only a task passes a cancellation on. A thread's wait does not, and may be for a save."""
    if not journal.tree.has_cuts or (task := job.starter) is None or not task.is_task:
        return None
    if (future := job.ref()) is not None and not twins_of(future):  # anyio's have no future.
        return None
    within = INNERMOST.get()
    cut = journal.tree.cut_around(Scope(Kind.CALLBACK, "", job, None, False), within)
    if cut is None or not cut.work.is_later_than(job):
        return None
    blocks = within.lineage() if within else ()
    is_in_cut_block = any(each.is_block and each.cut and each.strand is task for each in blocks)
    return cut if is_in_cut_block or cut.work.hold_on(job) is Hold.OWN else None
