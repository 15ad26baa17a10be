"""The poll loop: read what the agent has reported, judge it, and then act or sleep.

Each turn of the loop is a timer's callback, so a run that waits costs one timer and no task.
"""

from math import inf
from typing import Protocol

from stallwatch._core import messages
from stallwatch._core.activity import Reading
from stallwatch._core.deadlines import Assessment, NoticesSent, Verdict, assess
from stallwatch._core.lifecycle import Reason
from stallwatch._core.pauses import Credit
from stallwatch._run.sources import SummaryRead, confirmed, sample_period
from stallwatch._run.verdicts import Judged, enforce
from stallwatch._system.clock import Timer

_LONGEST_TIE = 2.0


class Watched(Judged, Protocol):
    credit: Credit

    def announce(self, kind: str, message: str = "") -> None: ...


class PollLoop:
    """It belongs to the event loop."""

    __slots__ = ("_due", "_run", "_saw_wait", "_sent", "_step_limit", "_timer")

    def __init__(self, run: Watched, *, sends_notices: bool) -> None:
        self._run = run
        self._sent = NoticesSent() if sends_notices else None
        self._saw_wait = False
        self._step_limit: float | None = None
        self._timer: Timer | SummaryRead | None = None
        first = run.plan.first_look if sends_notices else run.plan.first_judging
        self._sleep_until((run.state.started or 0.0) + (first or inf))

    def _look(self) -> None:
        run, state = self._run, self._run.state
        now = run.services.monitor.now()
        with run.journal.lock:  # So that no span begins between the reading and the verdict on it.
            errands_at = run.journal.run_errands(now)
            reading = confirmed(run, state.read(), run.credit, self._sent, now)
            due = assess(run.plan.limits, reading, run.credit, self._sent, now)
            if due.verdicts and (after_tie := self._after_a_tie(due.verdicts[0])) > now:
                self._sleep_until(after_tie)
                return
            sequel = enforce(run, due.verdicts)
            if state.is_undecided:
                send_notices(run, due, reading, now)
        for step in sequel:
            step()
        if state.is_undecided and due.verdicts:  # The run has outlived them, so it is judged anew.
            self._look()
        elif state.is_undecided:
            self._sent, self._saw_wait = due.sent, bool(reading.waits)
            sample_at = now + sample_period(run.plan) if run.journal.followed else inf
            again_at = due.again_at
            if due.coming is not None and due.coming.at == again_at:
                again_at = self._after_a_tie(due.coming)
            self._sleep_until(min(again_at, sample_at, errands_at))

    def _after_a_tie(self, verdict: Verdict) -> float:
        """A tool or a request may have a timeout of its own, of the same length as the idle limit.

        That one lets the turn go on, so it has a moment to come first. It goes by real time.
        """
        run = self._run
        is_real = run.services.clock is run.services.real_clock
        may_tie = is_real and verdict.reason is Reason.IDLE and run.journal.is_in_step
        return verdict.at + (min(verdict.limit / 10, _LONGEST_TIE) if may_tie else 0.0)

    def look_by(self, when: float, step_limit: float) -> None:
        """Make sure of a look at `when`, or before. The cost does not grow with the open spans."""
        run = self._run
        if run.state.ending is not None:
            return
        if step_limit < (self._step_limit or inf):  # A shorter pause of the gateway now matters.
            run.services.monitor.hold(step_limit)
            run.services.monitor.release(self._step_limit)
            self._step_limit = step_limit
        if self._saw_wait and not run.journal.is_waiting:  # The total limit and notices run again.
            when = min(when, run.journal.now())
        if when < self._due:
            self._sleep_until(when)

    def close(self) -> None:
        self._sleep_until(inf)
        self._run.services.monitor.release(self._step_limit)

    def _sleep_until(self, when: float) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._due = when
        self._timer = None if when == inf else self._run.services.clock.call_at(when, self._wake)

    def _wake(self) -> None:
        if self._run.journal.followed:
            self._due = -inf  # No look may overtake the summaries.
            self._timer = SummaryRead(self._run, self._look)
        else:
            self._look()


def send_notices(run: Watched, due: Assessment, reading: Reading, now: float) -> None:
    """The caller holds the run's lock, so that no `resumed` comes before its warning."""
    words, journal = run.plan.words, run.journal
    if due.warn:
        journal.warned(now, of_progress=due.warn is Reason.PROGRESS)
        coming = None if run.plan.limits.observe_only else due.coming
        text = messages.idle_warning(words, due.warn, journal.snapshot(), coming, now)
        run.announce("idle_warning", text)
    if due.warn_of_repeats:
        length, tools, _ = reading.repeats
        run.announce("repeat_warning", messages.repeating(words, length, tools))
    if due.notice and due.sent:
        silent = due.sent.has_warned(reading)
        text = messages.still_working(words, now - reading.started, journal.snapshot(), silent)
        run.announce("still_working", text)
