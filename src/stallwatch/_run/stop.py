"""The stop of one run: everything that has to end with it, side by side and within the budget."""

import itertools
from collections.abc import Iterable, Sized
from functools import partial

from stallwatch._core.errors import Interrupted
from stallwatch._core.lifecycle import Liveness
from stallwatch._run.parts import Awaited, CallbackCall
from stallwatch._system.clock import Timer
from stallwatch._tracking.place import Callback
from stallwatch._tracking.sources import Followable
from stallwatch._workers.base import Host, Stoppable, Worker
from stallwatch._workers.process.adopted import AdoptedProcess

_HEAD_START = 0.1
"""How long the worker's stop waits for a followed agent's `interrupt` to return."""
_WORST_FIRST = (Liveness.LIVE, Liveness.UNVERIFIABLE, Liveness.EXITED)


class Stop:
    """Made in any thread as the final state is claimed. From `begin` on it is the loop's."""

    def __init__(self, host: Host, worker: Worker, adopted: Iterable[Stoppable]) -> None:
        self.stack = ""
        self.parts: list[Stoppable] = [worker, *adopted]
        self._host, self._worker = host, worker
        self._begun = self._worker_told = self._is_over = False
        self._processes = set(self.parts[1:])
        self._awaited: Awaited | None = None
        self._seen_stopped = 0  # So many of the first `parts` need no further look.
        self._late: list[Stoppable] = []
        self._before_worker: list[Stoppable] = []
        self._children: Sized = ()
        self._timers: list[Timer] = []

    def interrupt(self, reason: str, *, has_stalled: bool) -> None:
        """Cut the whole run, and tell its followed agents why. The caller holds the lock."""
        host, journal = self._host, self._host.journal
        callbacks = journal.cut(journal.tree.root, Interrupted, has_stalled=has_stalled)
        self._awaited = Awaited(host)
        self.parts += [self._awaited, *(CallbackCall(host, each) for each in callbacks)]
        # These go before the worker's stop, as cancelling a task makes the agent return.
        for followed in journal.followed:
            interrupt = partial(self._interrupt_followed, followed.agent, reason)
            self._before_worker.append(CallbackCall(host, Callback(interrupt)))
        self.parts += self._before_worker

    def begin_without_loop(self) -> None:
        """From any thread, any number of times. `begin` follows when the loop goes on."""
        for part in list(self.parts):
            part.stop_without_loop()

    def begin(self, children: Sized) -> None:
        """`children` is the run's own collection, which each child leaves with its outcome."""
        clock, limits = self._host.services.clock, self._host.plan.limits
        for part in itertools.islice(self.parts, 1, None):  # Stopping one may add others.
            part.stop()
        self._grace_ends = clock.now() + limits.interrupt_grace
        self._stop_worker()
        self._begun, self._children = True, children
        if children:
            self._timers.append(clock.call_later(limits.stop_budget, self._leave_children))

    def add(self, part: AdoptedProcess) -> None:
        """From any thread. Once the stop has begun, it waits only for what is left of the grace."""
        services = self._host.services
        if self._begun and not services.on_loop():
            services.post(self.add, part)
        elif part not in self._processes:
            self._processes.add(part)
            is_late = self._begun and (self._is_over or services.clock.now() >= self._grace_ends)
            (self._late if is_late else self.parts).append(part)
            if self._begun:
                part.abandonable = True
                part.stop()

    def left_running(self) -> tuple[str, ...]:
        return self._awaited.left_running() if self._awaited else ()

    def advance(self) -> bool:
        """Do what has become possible. True when there is nothing more to wait for."""
        if not self._begun:
            return False
        if not self._worker_told:
            self._stop_worker()
        if self._awaited is not None and self._worker.stopped:
            self._awaited.agent_has_ended()
        if not self.parts_stopped() or self._children:
            return False
        self._is_over = True
        while self._timers:
            self._timers.pop().cancel()
        return True

    def abandon(self) -> None:
        """Wait no longer for what cannot be forced."""
        for part in self.parts:
            part.stopped = part.stopped or part.abandonable
        self._host.changed()

    def parts_stopped(self) -> bool:
        while self._seen_stopped < len(self.parts):
            if not self.parts[self._seen_stopped].stopped:
                return False
            self._seen_stopped += 1
        return True

    @property
    def liveness(self) -> Liveness:
        return min([part.liveness for part in self.parts + self._late], key=_WORST_FIRST.index)

    def _stop_worker(self) -> None:
        for part in self._before_worker:
            if not part.stopped:
                return
        self._worker_told = True
        self._worker.stop()
        self._timers.append(self._host.services.clock.call_at(self._grace_ends, self.abandon))

    def _interrupt_followed(self, agent: Followable, text: str) -> object:
        """In a thread. Such an agent keeps an interrupt, so a late one would kill its next turn."""
        self._host.services.post(self._limit_head_start)
        return agent.interrupt(text) if self._worker.liveness is Liveness.LIVE else None

    def _limit_head_start(self) -> None:
        if not self._worker_told:
            clock = self._host.services.real_clock
            self._timers.append(clock.call_later(_HEAD_START, self._end_head_start))

    def _end_head_start(self) -> None:
        self._before_worker.clear()
        self._host.changed()

    def _leave_children(self) -> None:
        self._children = ()
        self._host.changed()
