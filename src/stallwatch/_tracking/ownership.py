"""Whose work it is. A stop ends the work that this turn, and no one else, is waiting for.

Much that a turn starts is not its own: a timer, a worker, a save in the background. All of it has
the run's context, so the context cannot tell. Instead, each task, thread and job that is seen in a
run is a `Strand`, and a cut works out from the stopped code which strands it was waiting for.
"""

import asyncio
import concurrent.futures
import queue
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from contextvars import Context
from dataclasses import dataclass, field
from math import inf
from types import FrameType
from typing import Any, NamedTuple

from stallwatch._system import waits
from stallwatch._system.stacks import thread_frames
from stallwatch._system.threads import is_thread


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

    ref: Callable[[], Any]
    """Gives the task, the thread or the job's future, as long as that exists."""
    starter: "Strand | None" = None
    name: str = ""
    """What to call it if it is left running. It has none unless the run was seen to start it."""
    is_job: bool = False
    thread: int | None = None
    """That of a job, while it runs."""
    home: int = field(default_factory=threading.get_ident)
    """The thread in which it was first seen, which for a task is that of its loop."""
    calls_model: bool = False
    feeds: "Strand | None" = None
    """The last to take an item that this one put on a queue."""
    fed_at: float = -inf
    """When that was."""
    serves: bool = False
    """Whether it may serve other runs: a worker that takes its work from a queue, or its job."""
    was_awaited: bool = False
    last_look: tuple[float, bool] = (-inf, False)
    """When it was last worked out whether the agent is waiting for it, and the answer."""

    @property
    def is_alive(self) -> bool:
        runner = self.ref()
        if is_thread(runner):
            # One that `threading` did not start, such as a greenlet, raises once it has ended.
            with suppress(RuntimeError, AssertionError):
                return runner.is_alive()
            return False
        return self.thread is not None or (runner is not None and not runner.done())

    def frames(self) -> list[FrameType]:
        runner = self.ref()
        if isinstance(runner, asyncio.Task):
            return list(waits.awaited_frames(runner.get_coro()))
        thread = runner.ident if is_thread(runner) else self.thread
        return thread_frames(thread) if thread else []

    def waited_for(self) -> list[Any]:
        runner, frames = self.ref(), self.frames()
        if isinstance(runner, asyncio.Task):
            return waits.waited_for(frames, runner)
        return waits.loops_own_tasks(frames) or waits.waited_for(frames)

    def called_model(self) -> None:
        """So have those that started it, as a producer does through its own tasks."""
        strand: Strand | None = self
        while strand is not None and not strand.calls_model:
            strand.calls_model, strand = True, strand.starter

    def nearest_alive(self) -> "Strand":
        """What a strand that has ended leaves behind is the work of whoever started that."""
        strand = self
        while strand.starter is not None and not strand.is_alive:
            strand = strand.starter
        return strand


@dataclass(slots=True, eq=False, repr=False)
class Shared:
    """Marks the tracker of code that may serve other runs too: a plain thread, or a worker."""

    inbox: "weakref.ref[Any] | None" = None
    """The queue from which a worker took the item that it is working on for this run."""
    item: object = None
    giver: Strand | None = None


class Said(NamedTuple):
    """Text that is shown only if its author was surely working for the run."""

    text: object
    author: Strand | None


class Strands:
    """Those of one run. Safe from any thread, and keeps none of them alive."""

    __slots__ = ("_known", "is_ours", "processes")

    def __init__(self, is_ours: Callable[[Context], bool]) -> None:
        self._known: weakref.WeakKeyDictionary[Any, Strand] = weakref.WeakKeyDictionary()
        self.processes: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        """Those that the run has started, each with its name and the scope in which it did."""
        self.is_ours = is_ours
        """Whether a context is one of this run's."""

    def here(self) -> Strand | None:
        """That of the caller. A callback of an event loop has none."""
        if asyncio._get_running_loop() is None:
            return THIS_THREAD.job or self.of(threading.current_thread())
        return None if (task := asyncio.current_task()) is None else self.of(task)

    def of(self, runner: object) -> Strand:
        return self._known.get(runner) or self._known.setdefault(
            runner, Strand(weakref.ref(runner))
        )

    def find(self, runner: object) -> Strand | None:
        return self._known.get(runner)

    def started(self, runner: object, name: str, job: Strand | None = None) -> None:
        strand = job or self.of(runner)
        strand.ref, strand.name, self._known[runner] = weakref.ref(runner), name, strand
        if job is None and (starter := self.here()) is not None:
            # A timer that starts its successor must not build a chain that grows with the run.
            starter.starter = starter.starter and starter.starter.nearest_alive()
            strand.starter = starter

    def alive(self) -> list[Strand]:
        found = (self._known.get(runner) for ref in self._known.keyrefs() if (runner := ref()))
        return [strand for strand in found if strand is not None and strand.is_alive]


class Work:
    """The strands that some code was waiting for when it was cut, and those it waits for since.

    - It waits for what it awaits or joins, and for what that waits for in turn, unless someone
      else does too.
    - It waits for a producer, which makes model calls and feeds it through a queue. One that feeds
      it but has made none is left alone, and only kept from making any.
    - It never waits for a worker, but it may wait for the item that the worker has in hand.

    Anything else that is alive at the cut is released for good.
    """

    def __init__(self, strands: Strands, roots: Iterable[Strand]) -> None:
        self._strands, self._roots = strands, list(roots)
        self.stopped = dict.fromkeys(self._roots)
        self._refused: dict[Strand, None] = {}
        self._released: weakref.WeakSet[Strand] = weakref.WeakSet()
        self._waited: weakref.WeakSet[Any] = weakref.WeakSet()
        self._waiting_for_jobs: set[Strand] = set()
        self._threads: set[int | None] = set()
        self._earlier_jobs = weakref.WeakSet(each for each in strands.alive() if each.is_job)
        self.grow()
        self.at_first = list(self.stopped)
        """What it came to wait for later is its clean-up."""

    def includes(self, strand: Strand | None, shared: Shared | None = None) -> bool:
        """Whether the cut is meant for the code that runs there."""
        if shared is not None and shared.inbox is not None:
            return any(map(self._is_waited, waits.held_by(shared.item)))
        if strand is None:
            return False
        origin = strand.nearest_alive()
        while origin.is_job and origin.starter is not None:
            origin = origin.starter.nearest_alive()
        if not origin.is_job and self._is_undecided(origin):
            self.grow()
            if self._is_undecided(origin):
                self._released.add(origin)
        return self._holds(strand, is_shared=shared is not None)

    def _holds(self, strand: Strand, *, is_shared: bool = False) -> bool:
        strand = strand.nearest_alive()
        if strand in self.stopped or strand in self._refused:
            return True
        if strand.is_job:
            return self._waits_for_job(strand)
        # A thread that has the agent's context by another way than a hook is most likely a job.
        return is_thread(strand.ref()) and not strand.name and not is_shared

    def hosts(self, strand: Strand | None) -> bool:
        """Whether it works in a task group that the code which was cut still holds.

        Only cancellation shows whether such a group ends with the turn, or is kept for later.
        """
        ahead = [strand.nearest_alive().ref()] if strand else []
        for task in ahead:
            if isinstance(task, asyncio.Task) and not task.done():
                known = self._strands.find(task)
                if known in self.stopped or known in self._refused:
                    return True
                if (own := self._own_strand(task)) and not own.serves:
                    ahead += [each for each in waits.waiters_of(task) if each not in ahead]
        return False

    def is_only_fed_by(self, strand: Strand | None) -> bool:
        """Whether it feeds the code through a queue and makes no model calls, as a reader does."""
        return strand is not None and strand.nearest_alive() in self._refused

    def is_waiting_on(self, strand: Strand, *, has_stalled: bool) -> bool:
        """For a worker whose queue has no hook: whether its request is this turn's.

        That shows if it has the future in hand. If the turn `has_stalled`, so has the request.
        """
        frames = strand.frames()
        futures = (asyncio.Future, concurrent.futures.Future)
        if any(isinstance(v, futures) and self._is_waited(v) for v in waits.in_hand(frames)):
            return True
        given = waits.given_to(strand.ref(), frames) if has_stalled else []
        return has_stalled and (strand.serves or queue.SimpleQueue in map(type, given))

    def waits_for_a_pool(self) -> bool:
        """Whether it is held up by a job that has not begun, for want of a free thread."""
        waited = list(self._waited)
        jobs = (each for each in waited if isinstance(each, concurrent.futures.Future))
        is_queued = any(
            self._strands.find(job) and not (job.running() or job.done()) for job in jobs
        )
        return is_queued or any(type(each).__name__ == "CapacityLimiter" for each in waited)

    def grow(self) -> None:
        """Take in what has come to be waited for."""
        size = -1
        while size < (size := len(self.stopped) + len(self._refused)):
            for members in (self.stopped, self._refused):
                self._follow_waits(members)
            for strand in self._strands.alive():
                if strand.is_job and not strand.serves and self._waits_for_job(strand):
                    self.stopped[strand] = None
                elif not strand.is_job and self._is_undecided(strand):
                    self._consider(strand)
        for strand in self._strands.alive():
            if not strand.is_job and self._is_undecided(strand):
                self._released.add(strand)

    def _follow_waits(self, members: dict[Strand, None]) -> None:
        ahead = [strand for strand in list(members) if strand.is_alive]
        for strand in ahead:
            runner = strand.ref()
            self._threads.add(runner.ident if is_thread(runner) else strand.thread)
            for thing in strand.waited_for():
                with suppress(TypeError):  # It cannot be hashed.
                    self._waited.add(thing)
                is_pools = type(thing).__module__.startswith("concurrent.futures")
                if is_pools and not isinstance(runner, asyncio.Task):
                    self._waiting_for_jobs.add(strand)
                if (waited := self._own_strand(thing)) and self._is_undecided(waited):
                    members[waited] = None
                    ahead.append(waited)

    def _own_strand(self, thing: object) -> Strand | None:
        """The strand of a task or a thread that this run started, and that only it waits for."""
        strands = self._strands
        if is_thread(thing):
            return strands.find(thing)
        if not isinstance(thing, asyncio.Task):
            return None
        contexts = (waits.context_of(thing), *waits.contexts_waiting_for(thing))
        return strands.of(thing) if all(map(strands.is_ours, contexts)) else None

    def _consider(self, strand: Strand) -> None:
        """No wait leads to this strand, but it may lead to the code that was cut."""
        task = strand.ref() if self._own_strand(strand.ref()) else None
        # A framework's `run_sync` runs a loop of its own in the agent's thread.
        if isinstance(task, asyncio.Task) and (
            strand.home in self._threads or any(map(self._is_waited, waits.reports_to(task)))
        ):
            self.stopped[strand] = None
        elif (strand.name or task) and (
            strand.feeds in self.stopped or self._was_given_queue(strand)
        ):
            (self.stopped if strand.calls_model else self._refused)[strand] = None

    def _was_given_queue(self, strand: Strand) -> bool:
        if not any(map(waits.is_queue, list(self._waited))):
            return False
        given = waits.given_to(strand.ref(), strand.frames())
        return any(waits.is_queue(each) and self._is_waited(each) for each in given)

    def _waits_for_job(self, job: Strand) -> bool:
        future, starter = job.ref(), job.starter
        if self._is_waited(future):
            return True
        if starter is None or not self._holds(starter):
            return False
        if job not in self._earlier_jobs or starter in self._waiting_for_jobs:
            return True
        return any(twin.cancelled() for twin in waits.twins_of(future))

    def _is_undecided(self, strand: Strand) -> bool:
        if strand.serves or strand in self.stopped or strand in self._refused:
            return False
        # A task group cancels its tasks only once the stop's own cancellation has reached it.
        task = strand.ref()
        return strand not in self._released or (
            isinstance(task, asyncio.Task) and task.cancelling() > 0
        )

    def _is_waited(self, thing: object) -> bool:
        with suppress(TypeError):
            return thing in self._waited
        return False

    def unfinished(self) -> Iterator[Strand]:
        """Those that it was waiting for, and that are still going."""
        alive = (s for s in list(self.stopped) if s not in self._roots and s.is_alive)
        # A job that is still in its pool's queue may never begin.
        return (s for s in alive if not s.is_job or s.thread or s.ref().running())

    def left_running(self) -> Iterator[Strand]:
        named = (s for s in self._strands.alive() if s.name and not (s.is_job and s.serves))
        return (strand for strand in named if strand not in self.stopped)
