"""Holding a session around a handler."""

import asyncio
from typing import TYPE_CHECKING

from stallwatch._core import messages
from stallwatch._core.activity import Activity
from stallwatch._core.deadlines import Deadline, silence_ends
from stallwatch._core.lifecycle import TRANSITIONS, Liveness, Reason, State
from stallwatch._core.outcome import Event, SessionBusy
from stallwatch._runtime.admission import Entrant, Line
from stallwatch._system.log import log
from stallwatch._tracking.tracker import caller_context

if TYPE_CHECKING:
    from stallwatch._runtime.engine import Engine


class Lease:
    """A hold on a session, from `Supervisor.lock`. Pass it as the `session` of runs."""

    __slots__ = ("_holder",)

    def __init__(self, holder: "Holder") -> None:
        self._holder = holder

    @property
    def session(self) -> str:
        """The session's name."""
        return self._holder.name

    @property
    def held(self) -> bool:
        """False once the block is left, or the lease is evicted or revoked."""
        holder = self._holder
        return holder.held and (holder.claim is None or holder.claim.is_valid)

    @property
    def token(self) -> int:
        """A fencing number, which rises with each lease of a session."""
        return self._holder.token

    def __repr__(self) -> str:
        return f"<Lease of {self.session!r}, {'held' if self.held else 'not held'}>"


class Holder(Entrant):
    """A lease, from the request to the release.

    It keeps its place in the session's line until its last run has stopped, even when it is no
    longer `held`. It can give up only that place, so it never frees a successor's.
    """

    is_lock = True

    def __init__(self, engine: "Engine", session: str) -> None:
        super().__init__(engine, engine.default_plan, session)
        self.name = session
        self.task = asyncio.current_task()
        self.runs = Line(messages.SESSION, 1, self._runs_ended)
        self.held = self.has_run = False
        self.token = 0
        self.last_activity = "locked the session"
        self._reason: Reason | None = None
        self._last_call: Reason | None = None
        self._answered = asyncio.Event()
        self._context = caller_context()
        self._granted = self._idle_since = self.created

    async def acquire(self) -> Lease:
        await self._answered.wait()
        if (reason := self._reason) is None:
            return Lease(self)
        state = TRANSITIONS[State.QUEUED][reason]
        write = self.engine.messages.ending
        text = write(state, reason, self.verdict, Activity(), Liveness.EXITED, self.plan)
        raise SessionBusy(text, reason)

    def end(self, reason: Reason, verdict: Deadline | None = None) -> bool:
        if self._reason is not None:
            return False
        self._reason, self.verdict, self.task = reason, verdict, None
        self._leave_queue()
        if self.held:
            self.held = False
            self.engine.pulse.release(self.plan.limits.idle_timeout)
        self._answered.set()
        if self.runs.is_full:
            self.runs.clear(reason)
        else:
            self._release()
        return True

    def end_when_idle(self, reason: Reason) -> None:
        self._last_call = reason
        if not self.runs.is_full:
            self.end(reason)

    def _admitted(self) -> None:
        engine = self.engine
        self.held, self.token = True, (self.claim and self.claim.token) or next(engine.numbers)
        self._granted = engine.clock.now()
        engine.holders[self] = None
        engine.pulse.hold(self.plan.limits.idle_timeout)
        self._answered.set()
        self._runs_ended()

    def _runs_ended(self) -> None:
        if not self.held:
            self._release()
        elif self._last_call is not None:
            self.end(self._last_call)
        else:
            self._idle_since = self.engine.clock.now()
            self._look()

    def _look(self) -> None:
        limit, pulse = self.plan.limits.idle_timeout, self.engine.pulse
        if limit is None or self.runs.is_full:
            return
        now = pulse.now()
        due = silence_ends(self._idle_since, limit, pulse.pauses)
        if now < due:
            self._set_timer(due, self._look)
        else:
            self._evict(now - self._granted, now - self._idle_since)

    def _evict(self, age: float, idle: float) -> None:
        self._context.copy().run(
            log,
            "warning",
            "evicted",
            session=self.name,
            age=round(age, 3),
            seconds_since_activity=round(idle, 3),
            last_activity_desc=self.last_activity,
        )
        activity = Activity(idle, idle, self.last_activity)
        self.engine.events.emit(self._context, Event("evicted", None, self.name, activity))
        self.end(Reason.EVICTED)

    def _release(self) -> None:
        self._leave_gates()
        self.engine.holders.pop(self, None)
        self.engine.check_quiet()
