"""Whose work it is. A stop ends the work that this turn, and no one else, is waiting for.

Much that a turn starts is not its own: a timer, a worker, a save in the background. All of it has
the run's context, so the context cannot tell. Instead, a cut starts from the code that it stops,
and follows what that is waiting for. That gives it a `Hold` on each strand.
"""

import asyncio
from collections.abc import Iterable, Iterator
from concurrent.futures import Executor
from enum import IntEnum
from weakref import WeakKeyDictionary

from stallwatch._system import holdings, waits
from stallwatch._system.threads import is_thread
from stallwatch._tracking.strands import Shared, Strand, Strands, next_serial


class Hold(IntEnum):
    """What a cut does to a strand. Each does all that the one before it does."""

    NONE = 0
    """It is released, and belongs to no run."""
    UNSURE = 1
    """It may be shared. It goes on, but makes no model call and starts no tool."""
    LENT = 2
    """It goes on, but its requests and processes are cut too: it is making them for this turn."""
    OWN = 3
    """It is stopped, and the run is live until it has ended."""


class Work:
    """The strands that some code was waiting for when it was cut, and those it waits for since.

    It waits for what it awaits or joins, for a producer that feeds it through a queue, and for a
    worker that has its item in hand. It also waits for whatever those wait for in turn.
    """

    def __init__(self, strands: Strands, roots: Iterable[Strand], *, is_run: bool = False) -> None:
        self._strands, self._roots, self._is_run = strands, list(roots), is_run
        self._began = next_serial()
        self._holds: dict[Strand, Hold] = {}
        self._going: dict[Strand, None] = {}
        """Those whose waits are still followed."""
        self._waited: WeakKeyDictionary[object, Hold] = WeakKeyDictionary()
        self._reads_a_queue = False
        self._threads: dict[int | None, Strand] = {}
        self._closing_pools: set[Strand] = set()
        for root in self._roots:
            self._take(root, Hold.OWN)

    def includes(self, strand: Strand | None, shared: Shared | None = None) -> bool:
        """Whether the cut is meant for the code that runs there."""
        return self.hold_on(strand, shared) > Hold.NONE

    def hold_on(self, strand: Strand | None, shared: Shared | None = None) -> Hold:
        if strand is None:
            return Hold.NONE
        strand = strand.nearest_alive()
        if self._holds.get(strand) is Hold.OWN:
            return Hold.OWN
        # A thread that has the agent's context by another way than a hook is most likely a job.
        if shared is None and not strand.name and is_thread(strand.ref()):
            return Hold.OWN if self._may_have_jobs() else Hold.NONE
        if strand.serial > self._began:
            self.follow_again()
        lineage = [strand]
        while (starter := lineage[-1].starter) and self._holds.get(starter) is not Hold.OWN:
            lineage.append(starter)
        for each in reversed(lineage):  # A producer comes before the tasks that it waits for.
            is_settled = each in self._holds and (each.serial < self._began or not self._going)
            if not is_settled or each.is_job or each.serves:
                self._consider(each)
        return self._held(strand)

    def hosts(self, strand: Strand | None) -> bool:
        """Whether it works in a task group that the code which was cut still holds.

        Only cancellation shows whether such a group ends with the turn, or is kept for later.
        """
        ahead = [strand.nearest_alive().ref()] if strand else []
        for task in ahead:
            if isinstance(task, asyncio.Task) and not task.done():
                own = self._strands.own(task)
                if self.includes(own):
                    return True
                if own is not None and not own.serves:
                    ahead += [each for each in waits.waiters_of(task) if each not in ahead]
        return False

    def is_only_fed_by(self, strand: Strand | None) -> bool:
        """Whether it feeds the code through a queue and makes no model calls, as a reader does."""
        if strand is None or ((strand := strand.nearest_alive()).shared and strand.shared.inbox):
            return False
        return Hold.NONE < self._held(strand) < Hold.OWN

    def is_waiting_on(self, strand: Strand, *, has_stalled: bool) -> bool:
        """For a worker that no wait leads to: whether its request is this turn's all the same.

        That shows if it has the future in hand. If the turn `has_stalled`, so has the request.
        """
        frames, item = strand.frames(), strand.shared if strand.serves else None
        futures = list(filter(holdings.is_future, holdings.in_hand(frames)))
        if holdings.is_in_batch([item.item] if item else futures, frames):
            return False
        if item is not None:
            return has_stalled and self.includes(item.giver, item)
        if any(map(self._hold_of, futures)):
            return True
        is_anothers = any(map(waits.count_waiters, futures))
        return (
            has_stalled and not is_anothers and holdings.serves_simple_queue(strand.ref(), frames)
        )

    def waits_for_a_pool(self) -> bool:
        """Whether it is held up by a job that has not begun, for want of a free thread."""
        jobs = (each.ref() for each in list(self._holds) if each.is_job and self._held(each))
        is_queued = any(job and not (job.running() or job.done()) for job in jobs)
        return is_queued or any(type(each).__name__ == "CapacityLimiter" for each in self._waited)

    def follow_again(self) -> None:
        """Take in what has come to be waited for."""
        caller = asyncio.current_task() if asyncio._get_running_loop() else None
        for strand in list(self._going):
            if not strand.is_alive:
                self._going.pop(strand, None)
            elif caller is None or strand.ref() is not caller:  # The caller is not waiting.
                self._take(strand, self._holds[strand], is_again=True)

    def find_all(self) -> None:
        """Judge each strand of the run. Otherwise that is done only when one is asked about."""
        others = [each for each in self._strands.alive() if self._held(each) < Hold.OWN]
        while [each for each in others if self._consider(each)]:
            pass

    def own(self) -> list[Strand]:
        """Those that are to end, and have not yet."""
        return [s for s in list(self._going) if self._holds[s] is Hold.OWN and s.is_alive]

    def unfinished(self) -> list[Strand]:
        """Those of them that keep the run live."""
        return [s for s in list(self._going) if s not in self._roots and self._keeps_live(s)]

    def _keeps_live(self, strand: Strand) -> bool:
        if self._holds[strand] is not Hold.OWN or not strand.is_alive:
            return False
        # A job in its pool's queue may never begin. One of shared code may be a look-up.
        return not strand.is_job or (
            not strand.shared and bool(strand.thread or strand.ref().running())
        )

    def left_running(self) -> Iterator[Strand]:
        named = (s for s in self._strands.alive() if s.name and not (s.is_job and s.shared))
        return (strand for strand in named if self._held(strand) < Hold.OWN)

    def _has_thread(self, thread: int | None) -> bool:
        """A pool's thread goes on to other jobs, and the id of any other is used again."""
        strand = self._threads.get(thread)
        return strand is not None and strand.is_alive

    def _may_have_jobs(self) -> bool:
        is_going = any(strand.is_alive for strand in list(self._going))
        return is_going or any(waits.may_be_job(ref()) for ref in self._waited.keyrefs())

    def _held(self, strand: Strand) -> Hold:
        hold = self._holds.get(strand, Hold.NONE)
        return Hold.NONE if hold is Hold.UNSURE and strand.feeds_others else hold

    # From the code that waits, down to what it waits for.

    def _take(self, strand: Strand, hold: Hold, *, is_again: bool = False) -> None:
        self._holds[strand] = hold
        ahead = [strand]
        for strand in ahead:
            hold = self._holds[strand]
            strand.was_awaited |= self._is_run and hold is Hold.OWN
            if hold is Hold.OWN or not strand.serves:  # A worker moves on to other runs' items.
                self._going[strand] = None
            for other, its_hold in self._waited_for(strand, hold):
                # What was released at the cut stays so, even if the clean-up waits for it. But a
                # task group cancels its tasks only once the stop's cancellation has reached it.
                task = other.ref()
                is_spared = (is_again and other.serial < self._began) or (
                    other.serves and isinstance(task, asyncio.Task)
                )
                is_cancelled = isinstance(task, asyncio.Task) and task.cancelling()
                if its_hold > self._held(other) and (is_cancelled or not is_spared):
                    self._holds[other] = its_hold
                    ahead.append(other)

    def _waited_for(self, strand: Strand, hold: Hold) -> Iterator[tuple[Strand, Hold]]:
        """Note all that it is waiting for. Gives the strands among that."""
        runner, frames = strand.ref(), strand.frames()
        if isinstance(runner, asyncio.Task):
            things = waits.waited_for(frames, runner)
        else:
            things = waits.loops_own_tasks(frames) or waits.waited_for(frames)
            if hold is Hold.OWN and (thread := strand.thread_id):
                self._threads[thread] = strand
        inbox = strand.shared and strand.shared.inbox and strand.shared.inbox()
        watched = (
            waits.only_watched(frames[-1])
            if frames and frames[-1].f_code.co_name == "_wait"
            else ()
        )
        polled = [t for t in waits.polled(frames) if (s := self._strands.own(t)) and s.calls_model]
        for thing in (*things, *polled, strand.reads()):
            if thing is None or thing is inbox or waits.count_waiters(thing) > 1:
                continue
            if hold is Hold.OWN or hold > self._hold_of(thing):
                self._waited[thing] = hold
            if holdings.is_queue(thing):
                self._reads_a_queue = True
            elif isinstance(thing, Executor):
                self._closing_pools.add(strand)
            elif other := self._strands.own(thing):
                yield other, Hold.UNSURE if thing in watched and not other.calls_model else hold

    # From a strand that no wait leads to, up to the code that may be waiting for it.

    def _consider(self, strand: Strand) -> bool:
        """True if that has strengthened the hold on it."""
        before = self._holds.setdefault(strand, Hold.NONE)
        if before is Hold.OWN:
            return False
        hold = self._as_worker(strand)
        if strand.serves:
            self._holds[strand] = Hold.NONE
        elif not hold:
            hold = (strand.is_job and self._as_job(strand)) or self._as_producer(strand)
        if hold > self._holds[strand]:
            self._take(strand, hold)
        return hold > before

    def _as_worker(self, strand: Strand) -> Hold:
        """It has taken an item that is waited for, or a worker has handed it one."""
        if (shared := strand.shared) is None or shared.inbox is None:
            return Hold.NONE
        signals = [*holdings.held_by(shared.item), waits.all_done(shared.inbox())]
        if not (replies := list(filter(self._hold_of, signals))):
            return Hold.NONE
        frames, ours = strand.frames(), [shared.item, *replies]
        if strand is shared.taker():
            is_ours = not holdings.is_in_batch(ours, frames)
        else:
            is_ours = not set(map(id, ours)).isdisjoint(map(id, holdings.in_hand(frames)))
        return min(Hold.LENT, max(map(self._hold_of, replies))) if is_ours else Hold.NONE

    def _as_job(self, job: Strand) -> Hold:
        future, starter = job.ref(), job.starter and job.starter.nearest_alive()
        if starter is None or waits.count_waiters(future) > 1:
            return Hold.NONE
        is_waited = (
            future is None
            or job.serial > self._began
            or starter in self._closing_pools
            or any(twin.cancelled() for twin in waits.twins_of(future))
        )
        return self._held(starter) if is_waited else Hold.NONE

    def _as_producer(self, strand: Strand) -> Hold:
        runner, starter = strand.ref(), strand.starter
        is_ours = waits.count_waiters(runner) < 2 if strand.is_job else self._strands.own(runner)
        if not strand.is_alive or strand.feeds_others or not is_ours:
            return Hold.NONE
        if isinstance(runner, asyncio.Task):
            # A framework's `run_sync` runs a loop of its own in the agent's thread.
            if self._has_thread(strand.home):
                return Hold.OWN
            if hold := max(map(self._hold_of, waits.reports_to(runner)), default=Hold.NONE):
                return hold
        elif not (strand.name or strand.is_job):
            return Hold.NONE
        elif strand.serial > self._began and starter and self._has_thread(starter.thread_id):
            return Hold.UNSURE  # A stopped thread has started it, and may be about to join it.
        hold = self._held(strand.feeds) if strand.feeds else Hold.NONE
        frames = strand.frames() if self._reads_a_queue else []
        given = holdings.given_to(runner, frames) if frames else []
        queues = [each for each in given if holdings.is_queue(each) and self._hold_of(each)]
        if not queues and holdings.serves_deque(runner, frames):
            return Hold.NONE  # It was not given the queue that it feeds, which came with an item.
        hold = max([hold, *map(self._hold_of, queues)])
        if strand.calls_model or not hold:
            return hold
        # One that was handed a local variable of its starter's is reading for this turn alone.
        handed = set(map(id, queues)) & set(map(id, holdings.given_to(runner, frames, depth=0)))
        is_private = starter and handed & set(map(id, holdings.in_hand(starter.frames())))
        return min(hold, Hold.LENT) if is_private else Hold.UNSURE

    def _hold_of(self, thing: object) -> Hold:
        return (
            self._waited.get(thing, Hold.NONE) if holdings.can_be_waited_for(thing) else Hold.NONE
        )
