"""The one place that acts on a verdict: it stops the run, cuts a step, or only tells of it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol

from stallwatch._core import messages
from stallwatch._core.causes import stalled_by
from stallwatch._core.deadlines import Verdict, withheld_after
from stallwatch._core.lifecycle import Liveness, Reason, State
from stallwatch._run.state import RunState
from stallwatch._run.whereabouts import with_place, with_whereabouts
from stallwatch._tracking.place import Callback
from stallwatch._tracking.scope import Kind, Scope
from stallwatch._workers.base import Host, Worker

Sequel = list[Callable[[], object]]
"""What is left to do once the run's lock has been released."""


class Judged(Host, Protocol):
    """A run, as a verdict sees it."""

    state: RunState
    worker: Worker | None

    def claim(self, reason: Reason | None, verdict: Verdict | None = None) -> bool: ...
    def stop_soon(self) -> None: ...
    def call_back(self, callback: Callback) -> None: ...
    def stack(self) -> str: ...
    def announce_soon(
        self, kind: str, message: str = "", verdict: Verdict | None = None
    ) -> None: ...


def enforce(run: Judged, verdicts: Sequence[Verdict]) -> Sequel:
    """From any thread, under the run's lock. `verdicts` has the run's own, or those of steps."""
    journal, sequel = run.journal, Sequel()
    if not run.state.is_undecided:
        return sequel
    verdicts = with_whereabouts(run, run.worker, verdicts)
    for verdict in verdicts:
        scope = verdict.scope if isinstance(verdict.scope, Scope) else None
        if run.plan.limits.observe_only and verdict.is_about_agent:
            if verdict is verdicts[0]:  # The others have had no progress since this one.
                _withhold(run, verdict)
            if scope is not None:
                journal.spare(scope, until_heard=True)
        elif scope is not None:
            run.announce_soon("stalled", "", verdict)
            tool = scope.name if scope.kind is Kind.TOOL else None
            callbacks = journal.cut(scope, stalled_by(verdict, run.plan.words, scope.label, tool))
            sequel += [partial(run.call_back, callback) for callback in callbacks]
        elif run.claim(verdict.reason, verdict):
            sequel.append(run.stop_soon)
    return sequel


def _withhold(run: Judged, verdict: Verdict) -> None:
    """Tell of it, unless there has been no progress since the last one that was told."""
    journal, reading = run.journal, run.state.read()
    if reading.awaits_progress:
        return
    withheld = withheld_after(verdict, reading, journal.now())
    journal.withheld(withheld, of_repeats=verdict.reason is Reason.REPETITION)
    activity = verdict.activity or journal.snapshot()
    verdict = verdict._replace(activity=activity, stack=verdict.stack or run.stack())
    verdict = with_place(verdict, verdict.stack, run.worker)
    facts = (verdict.reason, verdict, activity, Liveness.EXITED, run.plan)
    run.announce_soon("would_time_out", messages.ending(State.TIMED_OUT, *facts), verdict)
