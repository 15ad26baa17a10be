"""The stop of one run: everything that has to end with it, side by side and within the budget."""

from collections.abc import Callable, Iterable, Sized
from contextlib import suppress
from functools import partial

from stallwatch._core.lifecycle import Liveness
from stallwatch._run.agent_threads import AgentThread, whereabouts
from stallwatch._run.hooks import ThreadHook, call_hook, interrupt_text
from stallwatch._run.jobs import RunningJobs
from stallwatch._run.state import RunState
from stallwatch._system.clock import Timer
from stallwatch._tracking.followed import Followable
from stallwatch._workers.base import Host, Stoppable, Worker
from stallwatch._workers.process.adopted import AdoptedProcess

_EXITED = Liveness.EXITED
_HEAD_START = 0.1
"""How long the worker's stop waits for a followed agent's `interrupt` to return."""


class Stop:
    """Made in any thread as the final state is claimed. From `begin` on it is the loop's."""

    def __init__(self, host: Host, worker: Worker, adopted: Iterable[Stoppable]) -> None:
        self.stack = ""
        self.parts: list[Stoppable] = [worker, *adopted]
        self._host, self._worker = host, worker
        self._begun = self._worker_told = False
        self._seen_stopped = 0  # So many of the first `parts` need no further look.
        self._late: list[Stoppable] = []
        self._loop_hooks: list[Callable[[], object]] = []
        self._quick_hooks: list[Callable[[], object]] = []
        self._before_worker: list[ThreadHook] = []
        self._children: Sized = ()
        self._timers: list[Timer] = []

    def interrupt(self, state: RunState, jobs: RunningJobs) -> None:
        """Note where the agent is, and then fire its interrupt. The caller holds the lock."""
        host, log = self._host, state.log
        self.stack, threads = whereabouts(self._worker, list(log.spans), jobs.stacks())
        for thread in threads:
            self.parts.append(AgentThread(host, *thread))
        self.parts.append(jobs)
        for hook in log.interrupt.fire():
            if hook.is_quick:
                self._quick_hooks.append(hook.callback)
            elif hook.loop is host.services.loop:
                self._loop_hooks.append(hook.callback)
            else:
                self.parts.append(ThreadHook(host, hook.callback))
        # These go before the worker's stop, as cancelling a task makes the agent return.
        for followed in log.followed:
            interrupt = partial(self._interrupt_followed, followed.agent, interrupt_text(state))
            self._before_worker.append(ThreadHook(host, interrupt))
        self.parts += self._before_worker

    def begin_without_loop(self) -> None:
        """From any thread, any number of times. `begin` follows when the loop goes on."""
        self._call_quick_hooks()
        for part in list(self.parts):
            part.stop_without_loop()

    def begin(self, children: Sized) -> None:
        """`children` is the run's own collection, which each child leaves with its outcome."""
        host, clock, limits = self._host, self._host.services.clock, self._host.plan.limits
        self._call_quick_hooks()
        for hook in self._loop_hooks:
            host.services.callbacks.call(host.context, call_hook, host, hook)
        self._loop_hooks.clear()
        for part in self.parts[1:]:
            part.stop()
        self._grace_ends = clock.now() + limits.interrupt_grace
        self._stop_worker()
        self._begun, self._children = True, children
        if children:
            self._timers.append(clock.call_later(limits.stop_budget, self._leave_children))

    def add_late(self, part: Stoppable) -> None:
        """The stop does not wait for this, as its budget began earlier. Liveness tells of it."""
        self._late.append(part)
        part.stop()

    def add_within_grace(self, part: AdoptedProcess) -> None:
        """Like `add_late`, but the stop waits for it during what is left of `interrupt_grace`."""
        if not self._begun:
            self.parts.append(part)
        elif self.parts_stopped() or self._host.services.clock.now() >= self._grace_ends:
            self.add_late(part)
        else:
            part.abandonable = True
            self.parts.append(part)
            part.stop()

    def advance(self) -> bool:
        """Do what has become possible. True when there is nothing more to wait for."""
        if not self._begun:
            return False
        if not self._worker_told:
            self._stop_worker()
        if not self.parts_stopped() or self._children:
            return False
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
        found = _EXITED
        for part in self.parts + self._late:
            if (liveness := part.liveness) is not _EXITED and found is not Liveness.LIVE:
                found = liveness
        return found

    def _call_quick_hooks(self) -> None:
        while self._quick_hooks:
            with suppress(IndexError):  # Two threads may be at it, and a list's pop is atomic.
                call_hook(self._host, self._quick_hooks.pop())

    def _stop_worker(self) -> None:
        for part in self._before_worker:
            if not part.stopped:
                return
        self._worker_told = True
        self._worker.stop()
        if not self.parts_stopped():
            clock = self._host.services.clock
            self._timers.append(clock.call_at(self._grace_ends, self.abandon))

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
