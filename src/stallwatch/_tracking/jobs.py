"""A call that a pool's thread makes for a run."""

import asyncio
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from stallwatch._tracking.journal import Journal
from stallwatch._tracking.place import Place
from stallwatch._tracking.scope import Kind, Scope
from stallwatch._tracking.strands import THIS_THREAD, Shared, Strand


@contextmanager
def as_job(
    journal: Journal, shared: Shared | None, job: Strand | None, frame: FrameType
) -> Iterator[None]:
    if job is None or asyncio._get_running_loop() is not None:
        yield
        return
    scope = Scope(Kind.JOB, "", job, shared, False, place=Place(), frames=[frame])
    outer, THIS_THREAD.job, job.thread = THIS_THREAD.job, job, threading.get_ident()
    journal.open(scope, None)
    try:
        yield
    finally:
        THIS_THREAD.job, job.thread = outer, None
        journal.close(scope)
        scope.frames = None
