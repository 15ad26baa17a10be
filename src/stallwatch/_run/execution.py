"""One run, from its launch to its outcome: execute, poll, stop, deliver.

The steps are callbacks on the loop rather than a task, so nobody's cancellation can cut a stop
short. Only the claim of a final state happens in any thread; every step after it is the loop's.
"""

import asyncio
from collections.abc import Mapping
from contextvars import Context
from dataclasses import dataclass, field
from math import inf
from typing import Any, Protocol

from stallwatch._core.activity import Activity
from stallwatch._core.deadlines import Deadline
from stallwatch._core.lifecycle import Liveness, Reason
from stallwatch._core.limits import Plan
from stallwatch._core.outcome import Outcome
from stallwatch._core.pauses import Credit
from stallwatch._core.steps import Cut, cut_behind
from stallwatch._run.agent_threads import whereabouts
from stallwatch._run.children import ChildLink
from stallwatch._run.diagnosis import outcome_of
from stallwatch._run.jobs import RunningJobs
from stallwatch._run.observers import NOBODY, Observer, Observers, Snapshot
from stallwatch._run.poll import PollLoop
from stallwatch._run.sink import RunSink
from stallwatch._run.state import RunState
from stallwatch._run.stop import Stop
from stallwatch._run.withholding import withhold
from stallwatch._system.log import wait_for_the_log
from stallwatch._system.services import Services
from stallwatch._system.threads import on_loop
from stallwatch._tracking.repeats import StepCounter
from stallwatch._tracking.role import ROLE, Role
from stallwatch._tracking.tracker import CURRENT, Tracker, caller_context, log_of
from stallwatch._workers.base import Worker

_NO_CONTEXT = Context()


class Launcher(Protocol):
    """Whoever calls `launch`. All but the first of these are called on the loop."""

    def agent_finished(self, reason: Reason | None) -> bool:
        """The agent has ended by itself. True if `conclude` will be called later."""

    def stop_waiting(self) -> None:
        """The run has ended before its launch."""

    def stopped(self) -> None:
        """Nothing is left to wait for. It calls `deliver` when the outcome may be seen."""

    def delivered(self) -> None: ...

    def lingers(self, liveness: Liveness) -> None:
        """Something of the run has changed since its outcome, and it is still not gone."""

    def gone(self) -> None:
        """Nothing of the run is alive any more."""


@dataclass(slots=True, eq=False, repr=False)
class Execution:
    services: Services
    id: str
    session: str | None
    plan: Plan
    state: RunState
    worker: Worker | None
    observers: Observers
    pauses: Credit
    """Those of the gateway that are added to its silences."""
    metadata: Mapping[str, Any]
    parent_id: str | None = None
    context: Context = field(default_factory=caller_context)
    launcher: Launcher = field(init=False)
    link: "ChildLink[Execution] | None" = None
    """To its parent."""
    stop: Stop | None = None
    outcome: Outcome[Any] | None = None
    _children: "dict[ChildLink[Execution], None] | None" = None
    poll: PollLoop | None = None
    sink: RunSink | None = None
    _unannounced: list[tuple[str, Snapshot, str]] | None = None
    _waiters: list[asyncio.Future[None]] | None = None

    # 1. Before it starts.

    def add_child(self, child: "Execution") -> None:
        child.link = ChildLink(self, child, self.link)
        self._children = self._children or {}
        self._children[child.link] = None

    def add_observer(self, observer: Observer) -> None:
        self.observers = self.observers.plus(observer)

    def queued(self, message: str) -> None:
        self.announce("queued", message)
        if self.link is not None:
            self.link.queued()

    # 2. Execute and poll.

    def launch(self) -> bool:
        """False if another thread has just cancelled it, so that `begin_stop` is on its way."""
        state, plan, worker = self.state, self.plan, self.worker
        log, limits = state.log, plan.limits
        with state.lock:
            if worker is None or not state.launch(ready=limits.startup_timeout is None):
                return False
            log.sink = self.sink = RunSink(self)
        if plan.has_step_limits and worker.has_steps:
            self.sink.watch_steps()
        if limits.repeat_limit:
            log.step_counter = StepCounter(limits.repeat_limit, limits.repeat_exempt)
        log.quiet_tools, log.hidden_quiet_for = limits.quiet_tools, plan.hidden_quiet_for
        log.shortest_limit = plan.shortest_silence or inf
        self.services.monitor.hold(plan.shortest_limit)
        if self.link is not None:
            self.link.started()
        self.poll = PollLoop(self, sends_notices="still_working" in self.observers.kinds)
        self.announce("started")
        context = self.context.copy()
        context.run(CURRENT.set, Tracker(log))
        if ROLE in context:
            context.run(ROLE.set, Role.AGENT)
        worker.start(self, context)
        return True

    # 3. Stop.

    def finished(self, reason: Reason | None) -> None:
        if self.state.ending is not None and on_loop(self.services.loop):
            self.changed()
        elif self.state.ending is None and self.launcher.agent_finished(reason):
            self.state.in_review = True
        elif not self.end(reason):
            self.services.post(self.changed)

    def conclude(self, reason: Reason | None, verdict: Deadline | None = None) -> None:
        """Like `end`, for the launcher, which alone can end a run that it has in review."""
        with self.state.lock:
            self.state.in_review = False
            claimed = self.claim(reason, verdict)
        if claimed:
            self.begin_stop()

    def end(self, reason: Reason | None, verdict: Deadline | None = None) -> bool:
        """Claim a final state and begin the stop, from any thread. True if this call ended it."""
        if not self.claim(reason, verdict):
            return False
        if on_loop(self.services.loop):
            self.begin_stop()
        else:
            self.services.post(self.begin_stop)
        return True

    def time_out(self, verdict: Deadline, stack: str | None = None) -> bool:
        """Act on a verdict: as `claim`, unless it is withheld. The caller holds the lock."""
        if not self.plan.limits.observe_only:
            if (claimed := self.claim(verdict.reason, verdict)) and self.stop and stack:
                self.stop.stack = stack
            return claimed
        if self.state.ending is None and self.worker and self.sink:
            log, in_jobs = self.state.log, self.sink.jobs.stacks() if self.sink.jobs else {}
            stack = stack or whereabouts(self.worker, list(log.spans), in_jobs)[0]
            withhold(self, verdict, Cut(*verdict[1:4], log.snapshot(), stack))
        return False

    def claim(self, reason: Reason | None, verdict: Deadline | None = None) -> bool:
        """The half of `end` that is done under the lock. If it is true, `begin_stop` is owed."""
        state = self.state
        with state.lock:
            if state.ending is not None:
                return False
            worker, sink = self.worker, self.sink
            cut = cut_behind(worker.error) if reason and worker and reason is Reason.ERROR else None
            if cut is not None and cut.run_id != self.id:  # A shared task has passed it on.
                cut = None
            if not (state.claim_for(cut) if cut else state.claim(reason, verdict)):
                return False
            if sink is None or worker is None:  # It never started.
                return True
            adopted = sink.adopted.prune_released() if sink.adopted else ()
            if state.was_interrupted:
                self.stop = Stop(self, worker, adopted)
                sink.jobs = sink.jobs or RunningJobs(self)
                self.stop.interrupt(state, sink.jobs)
                self.stop.stack = cut.stack if cut else self.stop.stack
                return True
            state.log.sink = None
            state.log.interrupt.close()
            if adopted and reason:
                self.stop = Stop(self, worker, adopted)
            elif sink.adopted:
                sink.adopted.let_go()
            return True

    def begin_stop(self) -> None:
        if self.poll is not None:
            self.poll.sleep_until(inf)
            self.poll = None
        if self.sink is not None and self.sink.cutter is not None:
            self.sink.cutter.release()
        worker = self.worker
        if self.state.started is None:
            worker = None
            self.launcher.stop_waiting()
        self.announce("stopping")
        if self.stop is None and worker is not None and (self._children or not worker.stopped):
            self.stop = Stop(self, worker, ())
        if self.stop is None:
            self._stop_is_over()
            return
        for link in reversed(list(self._children or ())):  # The last first, so that none starts.
            link.end_child()
        self.stop.begin(self._children or ())
        self.changed()

    def changed(self) -> None:
        if (stop := self.stop) is None:
            return
        if self.state.stopped is None:
            if stop.advance() and self.state.stopped is None:
                self._stop_is_over()
        elif self.outcome is None:
            return
        elif (liveness := stop.liveness) is Liveness.EXITED:
            self.announce("exited_late")
            self._forget()
        else:
            self.launcher.lingers(liveness)

    def _stop_is_over(self) -> None:
        self.state.stopped = self.services.clock.now()
        self.launcher.stopped()

    # 4. Deliver.

    def deliver(self) -> None:
        launcher, link, self.link = self.launcher, self.link, None
        outcome = self.outcome = outcome_of(
            self, self.liveness, self.stop.stack if self.stop else ""
        )
        is_gone = outcome.liveness is Liveness.EXITED
        if outcome.message or not is_gone:
            self.announce("went_wrong")
        self.announce("finished", outcome.message)
        for waiter in self._waiters or ():
            if not waiter.done():
                waiter.set_result(None)
        if self.state.started is not None:
            self.services.monitor.release(self.plan.shortest_limit)
        if is_gone:
            self._forget()
        launcher.delivered()
        if link is not None and link.parent._children is not None:
            del link.parent._children[link]
            link.close(failed=not outcome.ok)

    def _forget(self) -> None:
        """Drop all that would keep the agent, its arguments or this run alive."""
        self.launcher.gone()
        del self.launcher
        if self.worker is not None:
            self.worker.value = self.worker.error = None
        if self.sink is not None:
            self.sink.adopted = self.sink.jobs = self.sink.cutter = None
        self.worker = self.stop = self.sink = None
        self.context, self.observers = _NO_CONTEXT, NOBODY
        self.state.forget_agent()

    async def wait(self, *, owns: bool = False) -> Outcome[Any]:
        """If the caller `owns` the run, cancelling this cancels the run."""
        if self.outcome is None:
            waiter, link = self.services.loop.create_future(), self.link
            if link is not None and not owns and execution_of(CURRENT.get()) is not link.parent:
                link = None  # Someone else's waiting is no excuse for the parent's silence.
            waiters = self._waiters = self._waiters or []
            waiters.append(waiter)
            try:
                if link is not None:
                    link.awaited(1)
                await waiter
            finally:
                waiters.remove(waiter)
                if link is not None:
                    link.awaited(-1)
                if owns and self.outcome is None:
                    self.end(Reason.REQUESTED)
        elif owns:
            await asyncio.sleep(0)  # Or a loop that retries rejections would never yield.
        assert self.outcome is not None
        if self.outcome.reason or self.stop:
            wait_for_the_log()
        return self.outcome

    # What can be asked at any time.

    @property
    def activity(self) -> Activity:
        state = self.state
        with state.lock:
            return state.log.snapshot() if state.ending is None else state.ending.activity

    @property
    def liveness(self) -> Liveness:
        if part := self.stop or (self.state.started is not None and self.worker):
            return part.liveness
        return Liveness.EXITED

    def snapshot(self, cut: Cut | None = None) -> Snapshot:
        state = self.state
        with state.lock:
            fixed = (self.id, self.session, self.plan, self.context, self.metadata, self.parent_id)
            history = (state.started, state.ending, state.stopped, self.outcome, cut)
            return Snapshot._make((*fixed, state.value, self.liveness, self.activity, *history))

    def announce(self, kind: str, message: str = "") -> None:
        if self._unannounced:
            self._catch_up()
        if kind in self.observers.kinds:
            self.observers.observe(kind, self.snapshot(), message)

    def announce_soon(self, kind: str, message: str = "", cut: Cut | None = None) -> None:
        """From any thread. It is told as things stand now, and before anything later is."""
        if kind in self.observers.kinds:
            with self.state.lock:
                news = (kind, self.snapshot(cut), message)
                if self._unannounced is None:
                    self._unannounced = []
                    self.services.post(self._catch_up)
                self._unannounced.append(news)

    def _catch_up(self) -> None:
        with self.state.lock:
            unannounced, self._unannounced = self._unannounced or [], None
        for news in unannounced:
            self.observers.observe(*news)


def execution_of(tracker: Tracker) -> Execution | None:
    """None outside a run, and once the run has ended by itself."""
    sink = log_of(tracker).sink
    return sink.run if isinstance(sink, RunSink) and isinstance(sink.run, Execution) else None
