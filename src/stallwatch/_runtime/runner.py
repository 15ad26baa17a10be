"""One run, from its admission to its outcome: admit, execute, poll, stop, release.

The steps are callbacks on the loop rather than a task. So nobody's cancellation can cut a stop
short, and a waiting run costs one timer. Only the claim of a final state happens in any thread,
under the tracker's lock; every step after it is the loop's.
"""

import asyncio
from collections.abc import Callable, Mapping
from math import inf
from typing import TYPE_CHECKING, Any

from stallwatch._core import messages
from stallwatch._core.activity import Activity, Reading
from stallwatch._core.deadlines import Deadline, Look, Told, assess, next_deadline
from stallwatch._core.lifecycle import Liveness, Reason, State, Step, is_final, transition
from stallwatch._core.limits import Limits, Plan
from stallwatch._core.outcome import Event, Outcome
from stallwatch._runtime.admission import Entrant
from stallwatch._runtime.children import Tie
from stallwatch._runtime.follow import Refresh, sample_period
from stallwatch._runtime.report import build_outcome, log_late_exit
from stallwatch._runtime.stopping import Stop
from stallwatch._tracking.tracker import CURRENT, NO_TRACKER, Tracker, caller_context
from stallwatch._workers.base import Stoppable, Worker

if TYPE_CHECKING:
    from stallwatch._runtime.engine import Engine
    from stallwatch._runtime.leases import Holder

_NOTHING_TOLD = Told()
_BY_ITSELF = (State.COMPLETED, State.FAILED)


class Runner(Entrant):
    __slots__ = (
        "_notify",
        "_state",
        "_stop",
        "_told",
        "_waiters",
        "children",
        "claimed_at",
        "context",
        "ended_at",
        "final_activity",
        "handle",
        "holder",
        "id",
        "metadata",
        "outcome",
        "reason",
        "stack",
        "started",
        "tie",
        "tracker",
        "worker",
    )

    def __init__(
        self,
        engine: "Engine",
        plan: Plan,
        worker: Worker,
        session: str | None,
        notify: Callable[[Event], object] | None,
        metadata: Mapping[str, Any],
    ) -> None:
        super().__init__(engine, plan, session)
        self.id = f"{engine.name}-{next(engine.numbers)}"
        self.metadata = metadata
        self.worker: Worker | None = worker
        self.tracker = Tracker(engine.clock.now, plan.limits.max_iterations)
        self.context = caller_context()
        self.tie: Tie | None = None
        self.children: dict[Runner, None] | None = None
        self.holder: Holder | None = None
        self.handle: Any = None
        self.started: float | None = None
        self.claimed_at: float | None = None
        self.ended_at: float | None = None
        self.reason: Reason | None = None
        self.final_activity: Activity | None = None
        self.stack = ""
        self.outcome: Outcome[Any] | None = None
        self._state = State.QUEUED
        self._notify = notify
        self._told = _NOTHING_TOLD
        self._stop: Stop | None = None
        self._waiters: list[asyncio.Future[None]] = []

    # 1. Admit: see `Entrant`.

    @property
    def takes_slot(self) -> bool:
        return self.tie is None

    def _queued(self) -> None:
        self._emit("queued", messages.queued(self.waiting_for))
        if self.tie is not None:
            self.tie.queued()

    # 2. Execute.

    def _admitted(self) -> None:
        tracker, plan, worker = self.tracker, self.plan, self.worker
        with tracker._lock:
            if worker is None or not self._step(Step.LAUNCH):
                return  # Another thread has just cancelled it, and `_begin_stop` is on its way.
            if plan.limits.startup_timeout is None:
                self._step(Step.READY)
            self.started = tracker._started = self.engine.clock.now()
            tracker._runner = self
        self.engine.pulse.hold(plan.shortest_silence)
        if self.tie is not None:
            self.tie.started()
        if self.holder is not None:
            self.holder.has_run = True
        self._set_timer(self.started + (plan.first_look or inf), self._poll)
        self._emit("started")
        context = self.context.copy()
        context.run(CURRENT.set, tracker)
        worker.start(self, context)

    # 3. Poll.

    def _poll(self) -> None:
        if not self.is_going or isinstance(self._timer, Refresh):
            return
        if followers := self.tracker._followers:
            self._clear_timer()
            self._timer = Refresh(self, followers, self._look)
        else:
            self._look()

    def _look(self) -> None:
        tracker, pulse = self.tracker, self.engine.pulse
        now = pulse.now()
        with tracker._lock:
            reading = tracker._read(ready=self.state is not State.STARTING)
            look = assess(self.plan.limits, reading, pulse.pauses, self._told, now)
            timed_out = look.verdict and self._claim(look.verdict.reason, look.verdict)
        if timed_out:
            self._begin_stop()
        elif look.verdict and self.is_going:  # It became ready between the reading and the claim.
            self._look()
        elif self.is_going:
            sample_at = now + sample_period(self.plan) if tracker._followers else inf
            self._set_timer(min(look.again_at, sample_at), self._poll)
            self._tell(look, reading, now)

    def _tell(self, look: Look, reading: Reading, now: float) -> None:
        self._told = look.told
        if self._notify is None and self.engine.events.on_event is None:
            return
        if look.warn:
            activity = self.activity
            text = messages.idle_warning(activity, look.coming, now)
            self._send_notice("idle_warning", activity, text)
        if look.notice:
            activity, silent = self.activity, look.told.warned_at > reading.alive_at
            text = messages.still_working(now - reading.started, activity, silent)
            self._send_notice("still_working", activity, text)

    def deadline(self) -> Deadline | None:
        """The verdict that is coming if nothing more happens."""
        with self.tracker._lock:
            if self.started is None or not self.is_going:
                return None
            reading = self.tracker._read(ready=self.state is not State.STARTING)
        return next_deadline(self.limits, reading, self.engine.pulse.pauses)

    def wake(self) -> None:
        """Look again soon. Safe from any thread."""
        self.post(self._poll)

    # 4. Stop.

    def end(self, reason: Reason | None, verdict: Deadline | None = None) -> bool:
        """Claim a final state and begin the stop. Safe from any thread."""
        with self.tracker._lock:
            if not self._claim(reason, verdict):
                return False
        if self.engine.on_loop():
            self._begin_stop()
        else:
            self.post(self._begin_stop)
        return True

    def _claim(self, reason: Reason | None, verdict: Deadline | None) -> bool:
        if reason is Reason.STARTUP and self.state is not State.STARTING:  # The last look.
            return False
        if not self._step(reason or Step.COMPLETE):
            return False
        tracker, worker = self.tracker, self.worker
        self.reason, self.verdict, self.final_activity = reason, verdict, tracker.snapshot()
        self.claimed_at = self.engine.clock.now()
        if self.started is None or worker is None:
            return True
        hooks, tracker._hooks = tracker._hooks, None
        if self._state in _BY_ITSELF:
            tracker._runner = None
            if hooks is not None and reason is not None:
                self._stop = Stop(self, worker, hooks.adopted)
        else:
            self._stop = Stop(self, worker, hooks.adopted if hooks else ())
            self.stack = self._stop.prepare_interrupt(hooks)
            tracker._interrupt()
        return True

    def _begin_stop(self) -> None:
        self._leave_queue()
        self.engine.events.drop_notices(self.id)
        worker = None if self.started is None else self.worker
        if self._stop is None and worker is not None and (self.children or not worker.stopped):
            self._stop = Stop(self, worker, ())
        if self._stop is None:  # Nothing is left to stop.
            self._release()
        else:
            self._stop.begin(self.children or ())
            self.changed()

    def overrule(self, reason: Reason) -> None:
        """A reaper timed this run out while this process was frozen, and so claimed it first."""
        field = None if reason is Reason.WAIT else f"{reason}_timeout"
        limit = getattr(self.limits, field or "idle_timeout") or 0.0
        verdict = Deadline(self.engine.clock.now(), reason, limit, field)
        self.end(Reason.IDLE, verdict)
        if self.outcome is None and self.worker is not None:
            self._state, self.reason, self.verdict = State.TIMED_OUT, reason, verdict
            self.worker.error = None

    def give_up(self) -> None:
        """Wait no longer for what cannot be forced."""
        if self._stop is not None:
            self._stop.abandon()

    def stop_late(self, part: Stoppable) -> None:
        """Stop something that an interrupted agent has started since."""
        if self._stop is not None:
            self._stop.add_late(part)
        else:
            part.stop()

    def changed(self) -> None:
        if (stop := self._stop) is None:
            return
        if self.ended_at is None:
            if stop.advance() and self.ended_at is None:
                self._release()
        elif self.outcome is not None and stop.liveness is Liveness.EXITED:
            self.context.copy().run(log_late_exit, self)
            self._emit("exited_late")
            self._forget()

    # 5. Release.

    def _release(self) -> None:
        self.ended_at = self.engine.clock.now()
        if self.engine.ledger is None:
            self._deliver()
        else:
            self.engine.ledger.close_run(self, self._deliver)

    def _deliver(self) -> None:
        engine = self.engine
        outcome = self.outcome = build_outcome(self)
        self._notify = None
        self._emit("finished", outcome.message)
        for waiter in self._waiters:
            if not waiter.done():
                waiter.set_result(None)
        if self.started is not None:
            engine.pulse.release(self.plan.shortest_silence)
            if self.holder is not None:
                self.holder.last_activity = outcome.activity.last_activity_desc or "ended a run"
        tie, self.tie, self.holder = self.tie, None, None
        if outcome.liveness is Liveness.EXITED:
            self._forget()
        else:
            engine.abandoned[self] = engine.runs.pop(self)
        self._leave_gates()
        if tie is not None:
            tie.cut()
        engine.check_quiet()

    def _forget(self) -> None:
        """Drop all that would keep the agent, its arguments or this run alive."""
        if self.entry is not None:
            self.entry.exited()
        self.engine.runs.pop(self, None)
        self.engine.abandoned.pop(self, None)
        self.tracker._followers = ()
        self.tracker = NO_TRACKER
        self.context = self.engine.blank_context
        if self.worker is not None:
            self.worker.value = self.worker.error = None
        self.worker = self._stop = self.handle = self.entry = None

    # What the gateway and the worker can ask.

    @property
    def state(self) -> State:
        if self._state is State.STARTING:
            with self.tracker._lock:
                handshake = self.worker is not None and self.worker.handshake
                if self._state is State.STARTING and self.tracker._is_ready(handshake):
                    self._step(Step.READY)
        return self._state

    @property
    def is_going(self) -> bool:
        return not is_final(self._state)

    @property
    def activity(self) -> Activity:
        tracker = self.tracker
        return self.final_activity or tracker.snapshot()

    @property
    def liveness(self) -> Liveness:
        if (stop := self._stop) is not None:
            return stop.liveness
        worker = self.worker
        return Liveness.EXITED if worker is None or self.started is None else worker.liveness

    @property
    def limits(self) -> Limits:
        return self.plan.limits

    @property
    def loop(self) -> asyncio.AbstractEventLoop:
        return self.engine.loop

    async def wait(self, *, owns: bool = False) -> Outcome[Any]:
        """If the caller `owns` the run, cancelling this cancels the run."""
        if self.outcome is None:
            waiter = self.engine.loop.create_future()
            self._waiters.append(waiter)
            try:
                await waiter
            finally:
                self._waiters.remove(waiter)
                if owns and self.outcome is None:
                    self.end(Reason.REQUESTED)
        elif owns:
            await asyncio.sleep(0)  # Or a loop that retries rejections would never yield.
        assert self.outcome is not None
        return self.outcome

    settle = end

    def post(self, callback: Callable[..., object], *args: object) -> bool:
        return self.engine.post(callback, *args)

    def call_out(self, callback: Callable[..., object], *args: object) -> None:
        self.engine.events.call_soon(self.context, callback, *args)

    def expect_thread(self, begun: Callable[[], bool]) -> None:
        self.engine.clock.expect(begun, patience=5.0, linger=0.05)

    def _step(self, event: Step | Reason) -> bool:
        if (state := transition(self._state, event)) is None:
            return False
        self._state = state
        return True

    def _emit(self, kind: str, message: str = "") -> None:
        if self.engine.events.on_event is not None:
            event = Event(kind, self.id, self.session, self.activity, message, self.outcome)
            self.engine.events.emit(self.context, event)

    def _send_notice(self, kind: str, activity: Activity, message: str) -> None:
        event = Event(kind, self.id, self.session, activity, message)
        self.engine.events.notice(self.context, self._notify, self.id, event)
