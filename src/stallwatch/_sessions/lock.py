"""Holding a session around a handler."""

import asyncio
import itertools
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from stallwatch._core import messages
from stallwatch._core.activity import Activity
from stallwatch._core.deadlines import Verdict, silence_ends
from stallwatch._core.lifecycle import TRANSITIONS, Liveness, Reason, State
from stallwatch._core.limits import CONFIRM_TIME, Limits, Plan
from stallwatch._core.outcome import Event, SessionBusy
from stallwatch._sessions.line import Line
from stallwatch._sessions.waiter import Waiter, WaitingRoom
from stallwatch._system.callbacks import Callback
from stallwatch._system.clock import Timer
from stallwatch._system.log import log
from stallwatch._system.stacks import task_stack
from stallwatch._tracking.tracker import caller_context


class Lease:
    """A hold on a session, from `Supervisor.lock`. Pass it as the `session` of runs."""

    __slots__ = ("_lock",)

    def __init__(self, lock: "SessionLock") -> None:
        self._lock = lock

    @property
    def session(self) -> str:
        """The session's name."""
        return self._lock.session

    @property
    def held(self) -> bool:
        """Whether it is still safe to save, as nobody else can have the session yet."""
        lock = self._lock
        return lock.held and (lock.place is None or lock.place.is_valid)

    @property
    def token(self) -> int:
        """A fencing number, which rises with each lease of a session."""
        return self._lock.token

    def __repr__(self) -> str:
        return f"<Lease of {self.session!r}, {'held' if self.held else 'not held'}>"


def time_to_save(limits: Limits) -> float:
    """How long the holder of a revoked lease keeps the session once its runs have stopped."""
    return max(limits.interrupt_grace, CONFIRM_TIME)


def lock_of(lease: Lease) -> "SessionLock":
    return lease._lock


@dataclass
class Locks:
    """What the locks of one supervisor share."""

    on_event: Callback | None
    granted: "dict[SessionLock, None]" = field(default_factory=dict)
    tokens: "itertools.count[int]" = field(default_factory=lambda: itertools.count(1))


class SessionLock(Waiter):
    """A lease, from the request to the release.

    It keeps its place in the session's line until its last run has stopped, even when it is no
    longer `held`. It can give up only that place, so it never frees a successor's.
    """

    is_lock = True

    def __init__(self, room: WaitingRoom, locks: Locks, plan: Plan, session: str) -> None:
        super().__init__(room, plan)
        self.session = session
        self.task = asyncio.current_task()
        self.runs = Line(messages.SESSION, 1, lambda _: self._runs_ended())
        self.held = self.has_run = False
        self.revoked: Reason | None = None
        """Once this is set it takes no more runs, though it may still be held for a save."""
        self.ended = asyncio.Event()
        self.token = 0
        self.last_activity = "locked the session"
        self._locks, self._services = locks, room.services
        self._reason: Reason | None = None
        self._verdict: Verdict | None = None
        self._last_call: Reason | None = None
        self._next_look: Timer | None = None
        self._save_limits: list[Timer] = []
        self._answered = asyncio.Event()
        self._context = caller_context()
        self._granted = self._idle_since = self.created

    async def acquire(self) -> Lease:
        await self._answered.wait()
        if (reason := self._reason) is None:
            return Lease(self)
        state = TRANSITIONS[State.QUEUED][reason]
        text = messages.ending(state, reason, self._verdict, Activity(), Liveness.EXITED, self.plan)
        raise SessionBusy(text, reason)

    def end(self, reason: Reason, verdict: Verdict | None = None) -> bool:
        if self._reason is not None:
            return False
        self._reason, self._verdict, self.task = reason, verdict, None
        self.stop_waiting()
        self._stop_looking()
        for timer in self._save_limits:
            timer.cancel()
        if self.held:
            self.held = False
            self._services.monitor.release(self.plan.limits.idle_timeout)
        self._answered.set()
        self.ended.set()
        self._end_runs(reason)
        return True

    def revoke(self, reason: Reason) -> bool:
        """A holder that has had a run keeps the session for a moment, to save what that left."""
        if not (self.held and self.has_run):
            return self.end(reason)
        if self.revoked is not None:
            return False
        self.revoked = reason
        self._stop_looking()
        self._end_runs(reason)
        return True

    def end_when_idle(self, reason: Reason) -> None:
        self._last_call = reason
        if not self.runs.is_full:
            self.end(reason)

    def admitted(self) -> None:
        self.held, self.token = True, (self.place and self.place.token) or next(self._locks.tokens)
        self._granted = self._services.clock.now()
        self._locks.granted[self] = None
        self._services.monitor.hold(self.plan.limits.idle_timeout)
        self._answered.set()
        self._runs_ended()

    def _end_runs(self, reason: Reason) -> None:
        if self.runs.is_full:
            self.runs.clear(reason)
        else:
            self._runs_ended()

    def _runs_ended(self) -> None:
        if not self.held:
            self._locks.granted.pop(self, None)
            self.leave_gates()
        elif self._last_call is not None:
            self.end(self._last_call)
        elif self.revoked is not None:
            # Real time counts too, or a cancel would hang in a test that never advances its clock.
            seconds, end = time_to_save(self.plan.limits), partial(self.end, self.revoked)
            for clock in {self._services.clock, self._services.real_clock}:
                self._save_limits.append(clock.call_later(seconds, end))
        else:
            self._idle_since = self._services.clock.now()
            self._look()

    def _look(self) -> None:
        """A handler that has no run going is evicted after `idle_timeout`."""
        limit, monitor = self.plan.limits.idle_timeout, self._services.monitor
        if limit is None or self.runs.is_full:
            return
        now = monitor.now()
        due = silence_ends(self._idle_since, limit, monitor.pauses)
        self._stop_looking()
        if now < due:
            self._next_look = self._services.clock.call_at(due, self._look)
        else:
            self._context.copy().run(self._evict, now - self._granted, now - self._idle_since)

    def _stop_looking(self) -> None:
        if self._next_look is not None:
            self._next_look.cancel()

    def _evict(self, age: float, idle: float) -> None:
        doing, is_withheld = self.last_activity, self.plan.limits.observe_only
        event = Event("evicted", None, self.session, Activity(idle, idle, doing))
        facts: dict[str, Any] = {"age": round(age, 3), "seconds_since_activity": round(idle, 3)}
        if is_withheld:  # The next is told only after another run.
            stack = task_stack(self.task) if self.task else ""
            text, why = self.plan.words("ended_evicted"), Reason.EVICTED
            event = replace(event, kind="would_time_out", message=text, reason=why, stack=stack)
            facts |= {"reason": why.value, "diagnosis": text, "stack": stack}
        log("warning", event.kind, session=self.session, **facts, last_activity_desc=doing)
        if (on_event := self._locks.on_event) is not None:
            self._services.callbacks.call_soon(self._context, on_event, event)
        if not is_withheld:
            self.end(Reason.EVICTED)
