"""One run, from its launch to its outcome: execute, poll, stop, deliver.

The steps are callbacks on the loop rather than a task, so nobody's cancellation can cut a stop
short. Only the claim of a final state happens in any thread; every step after it is the loop's.
"""

import asyncio
from collections.abc import Callable
from contextvars import Context
from dataclasses import dataclass, field
from functools import partial
from math import inf
from types import FrameType
from typing import Any, Protocol

from stallwatch._core import messages
from stallwatch._core.activity import Activity, Reading
from stallwatch._core.deadlines import Assessment, Deadline
from stallwatch._core.lifecycle import Liveness, Reason
from stallwatch._core.limits import Plan
from stallwatch._core.outcome import Outcome
from stallwatch._run.children import ChildLink
from stallwatch._run.diagnosis import outcome_of
from stallwatch._run.hooks import ThreadHook, call_hook, interrupt_text
from stallwatch._run.jobs import RunningJobs
from stallwatch._run.observers import Observer, Snapshot
from stallwatch._run.poll import PollLoop
from stallwatch._run.state import RunState
from stallwatch._run.stop import Stop
from stallwatch._system.services import Services
from stallwatch._system.threads import on_loop
from stallwatch._tracking.followed import FollowedAgent
from stallwatch._tracking.role import ROLE, Role
from stallwatch._tracking.spans import Span
from stallwatch._tracking.tracker import CURRENT, Tracker, caller_context, log_of
from stallwatch._workers.base import Worker
from stallwatch._workers.process.adopted import AdoptedProcess, Adoptions

_NO_CONTEXT = Context()


class Owner(Protocol):
    """Whoever calls `launch`. All but the first of these are called on the loop."""

    def agent_finished(self, reason: Reason | None) -> bool:
        """The agent has ended by itself. True if the owner will call `end` for that, later."""

    def stop_waiting(self) -> None:
        """The run has ended before its launch."""

    def stopped(self) -> None:
        """Nothing is left to wait for. The owner calls `deliver` when the outcome may be seen."""

    def delivered(self) -> None: ...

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
    observers: tuple[Observer, ...]
    context: Context = field(default_factory=caller_context)
    owner: Owner = field(init=False)
    link: "ChildLink[Execution] | None" = None
    """To its parent."""
    stop: Stop | None = None
    outcome: Outcome[Any] | None = None
    _children: "dict[ChildLink[Execution], None] | None" = None
    _poll: PollLoop | None = None
    _adopted: Adoptions | None = None
    _jobs: RunningJobs | None = None
    _waiters: list[asyncio.Future[None]] = field(default_factory=list)

    # 1. Before it starts.

    def add_child(self, child: "Execution") -> None:
        child.link = ChildLink(self, child, self.link)
        self._children = self._children or {}
        self._children[child.link] = None

    def queued(self, message: str) -> None:
        self._announce("queued", message)
        if self.link is not None:
            self.link.queued()

    # 2. Execute and poll.

    def launch(self) -> bool:
        """False if another thread has just cancelled it, so that `begin_stop` is on its way."""
        state, plan, worker = self.state, self.plan, self.worker
        if worker is None or not state.launch(ready=plan.limits.startup_timeout is None):
            return False
        state.log.sink, state.log.quiet_tools = self, plan.limits.quiet_tools
        self.services.monitor.hold(plan.shortest_silence)
        if self.link is not None:
            self.link.started()
        self._poll = PollLoop(self)
        self._poll.sleep_until(state.log.started + (plan.first_look or inf))
        self._announce("started")
        context = self.context.copy()
        context.run(CURRENT.set, Tracker(state.log))
        if ROLE in context:
            context.run(ROLE.set, Role.AGENT)
        worker.start(self, context)
        return True

    def send_notices(self, assessment: Assessment, reading: Reading, now: float) -> None:
        if not any("still_working" in observer.kinds for observer in self.observers):
            return
        if assessment.warn:
            text = messages.idle_warning(self.plan.words, self.activity, assessment.coming, now)
            self._announce("idle_warning", text)
        if assessment.notice:
            silent = assessment.sent.warned_at > reading.alive_at
            text = messages.still_working(
                self.plan.words, now - reading.started, self.activity, silent
            )
            self._announce("still_working", text)

    # What its tracker reports to it, from any thread: see `ActivitySink`.

    def on_loop(self) -> bool:
        return on_loop(self.services.loop)

    def span_changed(self, span: Span) -> None:
        self._look_within(min(self.plan.first_look or inf, span.seconds or inf))

    def follow(self, followed: FollowedAgent) -> None:
        with self.state.lock:
            log, late = self.state.log, self.state.was_interrupted
            for known in log.followed:
                if known.agent is followed.agent:
                    known.is_progress = followed.is_progress
                    return
            if log.sink is self:
                log.followed += (followed,)
        interrupt = partial(followed.agent.interrupt, interrupt_text(self.state))
        if not late:
            self._look_within(0.0)
        elif self.on_loop():
            ThreadHook(self, interrupt).stop()
        else:  # Whoever follows it is about to run it, so this cannot wait.
            self.call_hook(interrupt)

    def adopt(self, process: object) -> None:
        self._adopt(AdoptedProcess(process, self), Stop.add_late)

    def hold_process(self, process: object) -> Callable[[], object]:
        return self._adopt(AdoptedProcess(process, self), Stop.add_within_grace).holds.pop

    def _adopt(
        self, new: AdoptedProcess, join: Callable[[Stop, AdoptedProcess], None]
    ) -> AdoptedProcess:
        """`join` adds it to a stop that has begun. Gives the run's one record of the process."""
        with self.state.lock:
            if self.state.ending is not None and not self.state.was_interrupted:
                return new
            self._adopted = self._adopted or Adoptions()
            adopted = self._adopted.add(new)
            if adopted is new and self.state.was_interrupted:
                self.services.post(new.stop if self.stop is None else partial(join, self.stop, new))
            return adopted

    def trace_process(self, pid: int) -> None:
        with self.state.lock:
            adopted = self._adopted and self._adopted.get(pid)
        if adopted:
            adopted.trace()

    def begin_job(self, caller: FrameType) -> Callable[[], None]:
        with self.state.lock:
            jobs = self._jobs or RunningJobs(self)
            if self.state.ending is None:
                self._jobs = jobs
            return jobs.begin(caller)

    def call_hook(self, callback: Callable[[], object]) -> None:
        call_hook(self, callback)

    def _look_within(self, seconds: float) -> None:
        if (poll := self._poll) is not None:
            self.services.post(poll.look_by, self.services.clock.now() + seconds)

    # 3. Stop.

    def finished(self, reason: Reason | None) -> None:
        if self.state.ending is None and self.owner.agent_finished(reason):
            return
        if not self.end(reason):
            self.services.post(self.changed)

    def end(self, reason: Reason | None, verdict: Deadline | None = None) -> bool:
        """Claim a final state and begin the stop, from any thread. True if this call ended it."""
        if not self.claim(reason, verdict):
            return False
        if on_loop(self.services.loop):
            self.begin_stop()
        else:
            self.services.post(self.begin_stop)
        return True

    def claim(self, reason: Reason | None, verdict: Deadline | None = None) -> bool:
        """The half of `end` that is done under the lock. If it is true, `begin_stop` is owed."""
        state, worker = self.state, self.worker
        with state.lock:
            if not state.claim(reason, verdict):
                return False
            adopted = self._adopted.prune_released() if self._adopted else ()
            if state.started is None or worker is None:
                return True
            if not state.was_interrupted:
                state.log.sink = None
                state.log.interrupt.close()
                self.stop = Stop(self, worker, adopted) if adopted and reason else None
            else:
                self.stop = Stop(self, worker, adopted)
                self._jobs = self._jobs or RunningJobs(self)
                self.stop.interrupt(state, self._jobs)
            return True

    def begin_stop(self) -> None:
        if self._poll is not None:
            self._poll.sleep_until(inf)
            self._poll = None
        if self.state.started is None:
            self.owner.stop_waiting()
        self._announce("stopping")
        worker = None if self.state.started is None else self.worker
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
        elif self.outcome is not None and stop.liveness is Liveness.EXITED:
            self._announce("exited_late")
            self._forget()

    def _stop_is_over(self) -> None:
        self.state.stopped = self.services.clock.now()
        self.owner.stopped()

    # 4. Deliver.

    def deliver(self) -> None:
        owner, link, self.link = self.owner, self.link, None
        outcome = self.outcome = outcome_of(
            self, self.liveness, self.stop.stack if self.stop else ""
        )
        if outcome.message or outcome.liveness is not Liveness.EXITED:
            self._announce("went_wrong")
        self._announce("finished", outcome.message)
        for waiter in self._waiters:
            if not waiter.done():
                waiter.set_result(None)
        if self.state.started is not None:
            self.services.monitor.release(self.plan.shortest_silence)
        if outcome.liveness is Liveness.EXITED:
            self._forget()
        owner.delivered()
        if link is not None and link.parent._children is not None:
            del link.parent._children[link]
            link.close(failed=not outcome.ok)

    def _forget(self) -> None:
        """Drop all that would keep the agent, its arguments or this run alive."""
        self.owner.gone()
        del self.owner
        if self.worker is not None:
            self.worker.value = self.worker.error = None
        self.worker = self.stop = self._adopted = self._jobs = None
        self.context, self.observers = _NO_CONTEXT, ()
        self.state.forget_agent()

    async def wait(self, *, owns: bool = False) -> Outcome[Any]:
        """If the caller `owns` the run, cancelling this cancels the run."""
        if self.outcome is None:
            waiter, link = self.services.loop.create_future(), self.link
            if link is not None and not owns and execution_of(CURRENT.get()) is not link.parent:
                link = None  # Someone else's waiting is no excuse for the parent's silence.
            self._waiters.append(waiter)
            try:
                if link is not None:
                    link.awaited(1)
                await waiter
            finally:
                self._waiters.remove(waiter)
                if link is not None:
                    link.awaited(-1)
                if owns and self.outcome is None:
                    self.end(Reason.REQUESTED)
        elif owns:
            await asyncio.sleep(0)  # Or a loop that retries rejections would never yield.
        assert self.outcome is not None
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

    def snapshot(self) -> Snapshot:
        state = self.state
        with state.lock:
            fixed = (self.id, self.session, self.plan, self.context)
            history = (state.started, state.ending, state.stopped, self.outcome)
            return Snapshot._make((*fixed, state.value, self.liveness, self.activity, *history))

    def _announce(self, kind: str, message: str = "") -> None:
        snapshot = None
        for observer in self.observers:
            if kind in observer.kinds:
                snapshot = snapshot or self.snapshot()
                observer.observe(kind, snapshot, message)


def execution_of(tracker: Tracker) -> Execution | None:
    """None outside a run, and once the run has ended by itself."""
    sink = log_of(tracker).sink
    return sink if isinstance(sink, Execution) else None
