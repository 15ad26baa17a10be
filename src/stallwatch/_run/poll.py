"""The poll loop: read what the agent has reported, judge it, and then act or sleep.

Each turn of the loop is a timer's callback, so a run that waits costs one timer and no task.
"""

from math import inf
from typing import Protocol

from stallwatch._core.deadlines import Deadline, NoticesSent, assess
from stallwatch._core.pauses import Credit
from stallwatch._run.notices import send_notices
from stallwatch._run.observers import Announcing
from stallwatch._run.probes import confirmed
from stallwatch._run.summaries import SummaryRead, sample_period
from stallwatch._system.clock import Timer

_NONE_SENT = NoticesSent()


class Watched(Announcing, Protocol):
    pauses: Credit

    def time_out(self, verdict: Deadline) -> bool: ...
    def begin_stop(self) -> None: ...


class PollLoop:
    __slots__ = ("_due", "_run", "_saw_wait", "_sent", "_timer")

    def __init__(self, run: Watched, *, sends_notices: bool) -> None:
        self._run = run
        self._sent = _NONE_SENT if sends_notices else None
        self._saw_wait = False
        self._timer: Timer | SummaryRead | None = None
        first = run.plan.first_look if sends_notices else run.plan.first_judging
        self.sleep_until(run.state.log.started + (first or inf))

    def _look(self) -> None:
        run, state = self._run, self._run.state
        now = run.services.monitor.now()
        if (steps := state.log.steps) is not None:
            steps.cutter.cut_stalled(run.pauses, now)
        with state.lock:  # So no span is entered between the reading and the verdict on it.
            reading = confirmed(run, state.log, state.read(), run.pauses, self._sent, now)
            assessment = assess(run.plan.limits, reading, run.pauses, self._sent, now)
            verdict = assessment.verdict
            timed_out = verdict is not None and run.time_out(verdict)
            if verdict is None and state.ending is None and not state.in_review:
                send_notices(run, assessment, reading, now)
        if timed_out:
            run.begin_stop()
        elif state.ending is not None or state.in_review:
            return
        elif verdict is not None:  # It was withheld, or the agent became ready just in time.
            self._look()
        else:
            self._sent, self._saw_wait = assessment.sent, bool(reading.waits)
            sample_at = now + sample_period(run.plan) if state.log.followed else inf
            self.sleep_until(min(assessment.again_at, sample_at))

    def look_by(self, when: float) -> None:
        """Make sure of a look at `when`, or before. The cost does not grow with the open spans."""
        state = self._run.state
        if self._saw_wait and not state.log.open_waits:  # The total limit and notices run again.
            when = min(when, state.log.now())
        if when < self._due and state.ending is None:
            self.sleep_until(when)

    def sleep_until(self, when: float) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._due = when
        self._timer = None if when == inf else self._run.services.clock.call_at(when, self._wake)

    def _wake(self) -> None:
        if (log := self._run.state.log).followed:
            self._due = -inf  # No look may overtake the summaries.
            self._timer = SummaryRead(self._run, log, self._look)
        else:
            self._look()
