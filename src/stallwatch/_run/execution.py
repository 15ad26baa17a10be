"""One run, from its launch to its outcome: execute, poll, stop, deliver.

The steps are callbacks on the loop rather than a task, so nobody's cancellation can cut a stop
short. Only the claim of a final state happens in any thread; every step after it is the loop's.
"""

import asyncio
import weakref
from asyncio import CancelledError
from collections.abc import Callable, Mapping
from contextvars import Context
from dataclasses import dataclass, field
from functools import partial
from math import inf
from typing import Any, Protocol

from stallwatch._core import messages
from stallwatch._core.activity import Activity
from stallwatch._core.causes import verdict_behind
from stallwatch._core.deadlines import Verdict, assess
from stallwatch._core.errors import Interrupted
from stallwatch._core.hedges import Hedge
from stallwatch._core.lifecycle import Liveness, Reason, State
from stallwatch._core.limits import Plan
from stallwatch._core.outcome import Outcome
from stallwatch._core.pauses import Credit, PausesOfOthers
from stallwatch._run.children import ChildLink
from stallwatch._run.observers import NOBODY, Observer, Observers, Snapshot
from stallwatch._run.parts import CallbackCall, thread_stacks
from stallwatch._run.poll import PollLoop
from stallwatch._run.state import RunState
from stallwatch._run.stop import Stop
from stallwatch._run.verdicts import enforce
from stallwatch._run.whereabouts import with_place
from stallwatch._system.log import wait_for_the_log
from stallwatch._system.services import Services
from stallwatch._tracking.journal import Journal
from stallwatch._tracking.place import Callback
from stallwatch._tracking.scope import Scope
from stallwatch._tracking.sources import FollowedAgent
from stallwatch._tracking.tracker import CURRENT, Tracker, caller_context, owner_of
from stallwatch._workers.base import Worker
from stallwatch._workers.process.adopted import AdoptedProcess, Adoptions

_NO_CONTEXT = Context()
_SILENCES = (Reason.IDLE, Reason.PROGRESS)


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
    journal: Journal
    state: RunState
    worker: Worker | None
    observers: Observers
    credit: Credit
    """The pauses of the gateway that are added to its silences."""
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
    _adopted: Adoptions | None = None
    _unannounced: list[tuple[str, Snapshot, str]] | None = None
    _alone_at: int = 0
    """Its number among the supervisor's launches, if no other run was executing then."""
    _callers: list[asyncio.Future[None]] | None = None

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
        plan, worker = self.plan, self.worker
        if worker is None or not self.state.launch(self, ready=plan.limits.startup_timeout is None):
            return False
        services = self.services
        services.launches, services.executing = services.launches + 1, services.executing + 1
        self._alone_at = services.launches if services.executing == 1 else 0
        services.monitor.hold(plan.shortest_limit)
        if self.link is not None:
            self.link.started()
        self.poll = PollLoop(self, sends_notices="still_working" in self.observers.kinds)
        self.announce("started")
        context = self.context.copy()
        context.run(CURRENT.set, Tracker(self.journal))
        worker.start(self, context)
        return True

    # What its journal asks of it meanwhile, in any thread.

    def look_by(self, when: float, limit: float = inf) -> None:
        if (poll := self.poll) is not None:
            self.services.post(poll.look_by, when, limit)

    def pauses(self) -> Credit:
        """Its credit, with the pause that the gateway is in at this moment."""
        credit, ongoing = self.credit, self.services.monitor.ongoing_pause()
        if ongoing is None:
            return credit
        of_others = credit if isinstance(credit, PausesOfOthers) else PausesOfOthers(credit, [])
        return of_others._replace(ongoing=ongoing)

    def time_to_answer(self, model: str) -> float:
        return self.services.slow_models.took(model, self.journal.now())

    def hedged(self, hedge: Hedge) -> None:
        self.services.slow_models.learn(hedge, self.journal.now())
        self._announce_later("hedged", self.snapshot()._replace(hedge=hedge), "")

    def judge_step(self, scope: Scope) -> None:
        with self.journal.lock:
            now = self.journal.now()
            due = assess(self.plan.limits, self.state.read(), self.pauses(), None, now)
            sequel = enforce(self, [each for each in due.verdicts if each.scope is scope])
        for step in sequel:
            step()

    def call_back(self, callback: Callback) -> None:
        CallbackCall(self, callback).stop()

    def follow(self, followed: FollowedAgent) -> None:
        with self.journal.lock:
            is_late = self.journal.is_interrupted
            if not self.journal.follow(followed):
                return
        if is_late:  # In a thread, whoever follows it is about to run it, so this cannot wait.
            interrupt = partial(followed.agent.interrupt, self._interrupt_text())
            self.call_back(Callback(interrupt, is_quick=not self.on_loop()))
        else:
            self.journal.look_now()

    def adopt(self, process: object, scope: Scope, within: Scope | None) -> Callable[[], None]:
        """Stop the process if `scope` is cut, or if that is explicit and the run fails."""
        journal, new = self.journal, AdoptedProcess(process, self)
        with journal.lock:
            if journal.owner is None:
                return lambda: None
            self._adopted = self._adopted or Adoptions()
            adopted = self._adopted.add(new)
            release, stop = adopted.hold(scope.is_explicit), partial(self._stop_process, adopted)
            scope.on_cut = Callback(stop, is_quick=True)
            is_cut = not journal.await_cut(scope, within)
        if is_cut:
            stop()

        def undo() -> None:
            journal.close(scope)
            release()

        return undo

    def _stop_process(self, adopted: AdoptedProcess) -> None:
        """From now on it is the run's until it is gone."""
        adopted.hold(is_firm=True)
        adopted.stop_without_loop()
        if (stop := self.stop) is not None:
            stop.add(adopted)

    def trace(self, pid: int) -> None:
        with self.journal.lock:
            adopted = self._adopted and self._adopted.get(pid)
        if adopted:
            adopted.trace()

    def thread_left(self) -> None:
        self.services.post(self.changed)

    def on_loop(self) -> bool:
        return self.services.on_loop()

    def runners(self) -> list[object]:
        return self.worker.runners() if self.worker else []

    def is_alone(self) -> bool:
        return self._alone_at == self.services.launches

    # 3. Stop.

    def finished(self, reason: Reason | None) -> None:
        if self.state.ending is not None and self.on_loop():
            self.changed()
        elif self.state.ending is None and self.launcher.agent_finished(reason):
            self.state.in_review = True
        elif not self.end(reason):
            self.services.post(self.changed)

    def end(
        self, reason: Reason | None, verdict: Verdict | None = None, *, after_review: bool = False
    ) -> bool:
        """Claim a final state and begin the stop, from any thread. True if this call ended it.

        Only the launcher can end a run that it has in review.
        """
        with self.journal.lock:
            self.state.in_review &= not after_review
            if reason is Reason.ERROR and self.worker is not None:
                tree = self.journal.tree
                cause = tree.cause_of(self.worker.error)
                verdict = verdict_behind(cause, self.id, only_causes=tree.has_failed_since_cut)
            has_ended = bool(enforce(self, [verdict])) if verdict else self.claim(reason)
        if has_ended:
            self.stop_soon()
        return has_ended

    def claim(self, reason: Reason | None, verdict: Verdict | None = None) -> bool:
        """The half of `end` that is done under the lock. If it is true, `begin_stop` is owed."""
        state, worker = self.state, self.worker
        with self.journal.lock:
            if not state.claim(reason, verdict):
                return False
            if state.started is None or worker is None:
                return True
            adopted = self._adopted.firmly_held() if self._adopted else ()
            if state.was_interrupted:
                self.stop = Stop(self, worker, adopted)
                self.stop.stack = (verdict and verdict.stack) or self.stack()
                self.stop.interrupt(self._interrupt_text(), has_stalled=reason in _SILENCES)
                return True
            self.journal.finish()
            if adopted and reason:
                self.stop = Stop(self, worker, adopted)
            elif self._adopted:
                self._adopted.let_go()
            return True

    def _interrupt_text(self) -> str:
        """What a followed agent is told. It takes any other text for the user's message."""
        if self.state.value is State.TIMED_OUT:
            return "Execution timed out (inactivity)"
        is_shutdown = self.state.ending is not None and self.state.ending.reason is Reason.SHUTDOWN
        return "Gateway shutting down" if is_shutdown else "Stop requested"

    def stop_soon(self) -> None:
        if self.services.on_loop():
            self.begin_stop()
        else:
            self.services.post(self.begin_stop)

    def begin_stop(self) -> None:
        if self.poll is not None:
            self.poll.close()
            self.poll = None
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
        outcome = self.outcome = self._diagnose()
        is_gone = outcome.liveness is Liveness.EXITED
        if outcome.message or not is_gone:
            self.announce("went_wrong")
        self.announce("finished", outcome.message)
        for waiter in self._callers or ():
            if not waiter.done():
                waiter.set_result(None)
        if self.state.started is not None:
            self.services.executing -= 1
            self.services.monitor.release(self.plan.shortest_limit)
        if is_gone:
            self._forget()
        launcher.delivered()
        if link is not None and link.parent._children is not None:
            del link.parent._children[link]
            link.close(failed=not outcome.ok)

    def _diagnose(self) -> Outcome[Any]:
        state, worker, liveness = self.state, self.worker, self.liveness
        assert state.ending and state.stopped is not None and worker  # noqa: PT018
        (reason, verdict, _, activity, _, tools), final = state.ending, state.value
        message, note, error = "", "", worker.error
        stack = (self.stop.stack if self.stop else "") + worker.later_stack
        if reason is not None:
            error = error if final is State.FAILED else _own_error(error)
            verdict = verdict and with_place(verdict, verdict.stack or stack, worker)
            message = messages.ending(final, reason, verdict, activity, liveness, self.plan)
            note = messages.model_note(self.plan.words, tools, liveness)
        return Outcome(
            state=final,
            reason=reason,
            liveness=liveness,
            run_id=self.id,
            session=self.session,
            elapsed=0.0 if state.started is None else state.stopped - state.started,
            error=error,
            message=message,
            activity=activity,
            stack=stack,
            model_note=note,
            left_running=self.stop.left_running() if self.stop else (),
            _returned=worker.value,
            _too_long=worker.too_long,
        )

    def _forget(self) -> None:
        """Drop all that would keep the agent, its arguments or this run alive."""
        self.launcher.gone()
        if self.worker is not None:
            self.worker.value = self.worker.error = None
        if self._adopted:
            self._adopted.let_go()
        self.worker = self.stop = self._adopted = None
        self.context, self.observers = _NO_CONTEXT, NOBODY
        del self.launcher
        # Work that was left behind may still come to be interrupted, but must not keep the outcome.
        if self.journal.is_interrupted:
            # Nor must it keep its own journal, which would then have to wait for the collector.
            journal = self.state.journal = weakref.proxy(self.journal)
            kept = (self.services, self.id, None, self.plan, journal, self.state)
            heir = Execution(*kept, None, NOBODY, self.credit, {}, context=_NO_CONTEXT)
            self.journal.finish(heir)

    async def wait(self, *, owns: bool = False) -> Outcome[Any]:
        """If the caller `owns` the run, cancelling this cancels the run."""
        if self.outcome is None:
            waiter, link = self.services.loop.create_future(), self.link
            if link is not None and not owns and execution_of(CURRENT.get()) is not link.parent:
                link = None  # Someone else's waiting is no excuse for the parent's silence.
            waiters = self._callers = self._callers or []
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
        with self.journal.lock:
            ending = self.state.ending
            return self.journal.snapshot() if ending is None else ending.activity

    @property
    def liveness(self) -> Liveness:
        if part := self.stop or (self.state.started is not None and self.worker):
            return part.liveness
        return Liveness.EXITED

    def stack(self) -> str:
        """Where all that works for it is now."""
        return "\n".join([self.worker.stack() if self.worker else "", *thread_stacks(self.journal)])

    def snapshot(self, verdict: Verdict | None = None) -> Snapshot:
        state = self.state
        with self.journal.lock:
            return Snapshot(
                id=self.id,
                session=self.session,
                plan=self.plan,
                context=self.context,
                metadata=self.metadata,
                parent_id=self.parent_id,
                state=state.value,
                liveness=self.liveness,
                activity=(verdict and verdict.activity) or self.activity,
                started=state.started,
                ending=state.ending,
                stopped=state.stopped,
                outcome=self.outcome,
                verdict=verdict,
            )

    def announce(self, kind: str, message: str = "") -> None:
        if self._unannounced:
            self._catch_up()
        if kind in self.observers.kinds:
            self.observers.observe(kind, self.snapshot(), message)

    def announce_soon(self, kind: str, message: str = "", verdict: Verdict | None = None) -> None:
        """From any thread. It is told as things stand now, and before anything later is."""
        if kind in self.observers.kinds and self.state.ending is None:
            with self.journal.lock:
                self._announce_later(kind, self.snapshot(verdict), message)

    def _announce_later(self, kind: str, snapshot: Snapshot, message: str) -> None:
        with self.journal.lock:
            if self._unannounced is None:
                self._unannounced = []
                self.services.post(self._catch_up)
            self._unannounced.append((kind, snapshot, message))

    def _catch_up(self) -> None:
        with self.journal.lock:
            unannounced, self._unannounced = self._unannounced or [], None
        for news in unannounced:
            self.observers.observe(*news)


def execution_of(tracker: Tracker) -> Execution | None:
    """None outside a run, and once the run has ended by itself."""
    owner = owner_of(tracker)
    return owner if isinstance(owner, Execution) else None


def _own_error(error: BaseException | None) -> BaseException | None:
    """What an interrupted agent raised, apart from the interrupt itself."""
    ours = (Interrupted, CancelledError)
    if isinstance(error, BaseExceptionGroup):
        return error.split(ours)[1]
    return None if isinstance(error, ours) else error
