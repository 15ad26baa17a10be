"""The tasks, threads and jobs that have been seen in a run, and what links them."""

import asyncio
import itertools
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from contextvars import Context
from dataclasses import dataclass, field
from math import inf
from types import FrameType
from typing import Any

from stallwatch._system import waits
from stallwatch._system.stacks import thread_frames
from stallwatch._system.threads import is_thread

next_serial = itertools.count().__next__


class _ThisThread:
    """Many frameworks call a job in a copy of the agent's context, which would hide a variable.

    A `threading.local` that is made before gevent patches the process is shared by all greenlets.
    """

    @property
    def job(self) -> "Strand | None":
        return vars(threading.current_thread()).get("_stallwatch_job")

    @job.setter
    def job(self, job: "Strand | None") -> None:
        vars(threading.current_thread())["_stallwatch_job"] = job


THIS_THREAD = _ThisThread()


@dataclass(slots=True, eq=False, repr=False, weakref_slot=True)
class Strand:
    """One line of execution that works for a run: a task, a thread, or a pool's job."""

    ref: Callable[[], Any] = lambda: None
    """Gives the task, the thread or the job's future, as long as that exists."""
    starter: "Strand | None" = None
    waiter: "Strand | None" = None
    """A task that was seen to wait for this one."""
    name: str = ""
    """What to call it if it is left running. It has none unless the run was seen to start it."""
    serial: int = field(default_factory=next_serial)
    home: int = field(default_factory=threading.get_ident)
    """The thread in which it was first seen, which for a task is that of its loop."""
    is_task: bool = False
    is_job: bool = False
    thread: int | None = None
    """That of a job, while it runs."""
    was_awaited: bool = False
    """Whether the agent itself has been seen to wait for it."""
    last_look: tuple[float, bool] = (-inf, False)
    """When it was last worked out whether the agent is waiting for it, and the answer."""
    calls_model: bool = False
    feeds: "Strand | None" = None
    """The last of its run to take an item that this one put on a queue."""
    fed_at: float = -inf
    """When that was."""
    feeds_others: bool = False
    """Whether another run has taken one too, as from the reader of a shared connection."""
    reads: Callable[[], Any] = lambda: None
    """Gives the queue from which it last took something that its own run had put there."""
    serves: bool = False
    """Whether it is a worker, which takes work from a queue."""
    shared: "Shared | None" = None
    """A worker's present item of this run's, or the mark of the shared code that started it."""

    @property
    def is_alive(self) -> bool:
        runner = self.ref()
        if is_thread(runner):
            # One that `threading` did not start, such as a greenlet, raises once it has ended.
            with suppress(RuntimeError, AssertionError):
                return runner.is_alive()
            return False
        return self.thread is not None or (runner is not None and not runner.done())

    @property
    def thread_id(self) -> int | None:
        """None for a task."""
        runner = self.ref()
        return runner.ident if is_thread(runner) else self.thread

    def frames(self) -> list[FrameType]:
        if isinstance(task := self.ref(), asyncio.Task):
            return list(waits.awaited_frames(task.get_coro()))
        return thread_frames(thread) if (thread := self.thread_id) else []

    def called_model(self) -> None:
        """So have those that wait for it, as a producer does for its own tasks."""
        strand: Strand | None = self
        while strand is not None and not strand.calls_model:
            strand.calls_model, strand = True, strand.waiter if strand.is_task else strand.starter

    def nearest_alive(self) -> "Strand":
        """What a strand that has ended leaves behind is the work of whoever started that."""
        strand = self
        while strand.starter is not None and not strand.is_alive:
            strand = strand.starter
        return strand

    def waiters(self) -> Iterator["Strand"]:
        """This one, the one that was seen to wait for it, and so on, up to a worker."""
        strand: Strand | None = self
        seen = set()
        while strand is not None and strand not in seen and not strand.feeds_others:
            seen.add(strand)
            yield strand
            if strand.serves:
                return
            if strand.waiter is not None or strand.is_alive:
                strand = strand.waiter
            else:  # Nothing shows who has waited for a thread or a job that has ended.
                strand = strand.feeds if strand.is_task else strand.starter


NO_STRAND = Strand()
"""Stands for a callback of an event loop, which nobody can be seen to wait for."""


@dataclass(slots=True, eq=False, repr=False)
class Shared:
    """Marks the tracker of code that may serve other runs too: a plain thread, or a worker."""

    inbox: "weakref.ref[Any] | None" = None
    """The queue from which a worker took the item that it is working on for this run."""
    item: object = None
    giver: Strand | None = None
    taker: Callable[[], Strand | None] = lambda: None


@dataclass(slots=True, eq=False, repr=False)
class Said:
    """Text that is shown only if its author was surely working for the run."""

    text: object
    author: Strand | None


class Strands:
    """Those of one run. Safe from any thread, and keeps none of them alive."""

    __slots__ = ("_known", "is_ours", "jobs", "processes")

    def __init__(self, is_ours: Callable[[Context], bool]) -> None:
        self._known: weakref.WeakKeyDictionary[Any, Strand] = weakref.WeakKeyDictionary()
        self.jobs: dict[weakref.ref[Strand], None] = {}
        """A job of anyio's has no future by which to be known."""
        self.processes: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        """Those that the run has started, each with its name and the scope in which it did."""
        self.is_ours = is_ours
        """Whether a context is one of this run's."""

    def here(self) -> Strand | None:
        """That of the caller. A callback of an event loop has none."""
        if asyncio._get_running_loop() is None:
            return THIS_THREAD.job or self.of(threading.current_thread())
        if (task := asyncio.current_task()) is None:
            return None
        strand = self.of(task)
        if strand.waiter is None and waits.has_callbacks(task):
            waiter = next(iter(waits.waiters_of(task)), None)
            strand.waiter = None if waiter is None else self.own(waiter)
        return strand

    def of(self, runner: object) -> Strand:
        return self._known.get(runner) or self._known.setdefault(
            runner, Strand(weakref.ref(runner), is_task=isinstance(runner, asyncio.Task))
        )

    def own(self, thing: object) -> Strand | None:
        """The strand of a thread or a job of this run's, or of a task that no other waits for."""
        if not isinstance(thing, asyncio.Task):
            return self._known.get(thing) if thing is not None else None
        return self.of(thing) if all(map(self.is_ours, waits.contexts_of(thing))) else None

    def new_job(self, shared: Shared | None) -> Strand:
        """One that the caller is about to hand to a pool."""
        starter, jobs = self.here(), self.jobs
        job = Strand(starter=starter, is_job=True, shared=shared)
        jobs[weakref.ref(job, jobs.pop)] = None
        return job

    def started(
        self, runner: object, name: str, shared: Shared | None, job: Strand | None = None
    ) -> None:
        strand = job or self.of(runner)
        strand.ref, strand.name, self._known[runner] = weakref.ref(runner), name, strand
        if job is None and (starter := self.here()) is not None:
            # A timer that starts its successor must not build a chain that grows with the run.
            starter.starter = starter.starter and starter.starter.nearest_alive()
            strand.starter, strand.shared = starter, shared

    def alive(self) -> list[Strand]:
        known = [self._known.get(runner) for ref in self._known.keyrefs() if (runner := ref())]
        found = dict.fromkeys(known + [ref() for ref in list(self.jobs)])
        return [strand for strand in found if strand is not None and strand.is_alive]
