"""The one place that acts on a verdict: it stops the run, cuts a step, or only tells of it."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Protocol

from stallwatch._core import messages
from stallwatch._core.causes import stalled_by
from stallwatch._core.deadlines import Verdict, withheld_after
from stallwatch._core.lifecycle import Liveness, Reason, State
from stallwatch._run.state import RunState
from stallwatch._tracking.place import Callback
from stallwatch._tracking.scope import Kind, Scope
from stallwatch._workers.base import Host

Sequel = list[Callable[[], object]]
"""What is left to do once the run's lock has been released."""


class Judged(Host, Protocol):
    """A run, as a verdict sees it."""

    state: RunState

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
    verdicts = _with_whereabouts(run, verdicts)
    for verdict in verdicts:
        scope = verdict.scope if isinstance(verdict.scope, Scope) else None
        if run.plan.limits.observe_only and verdict.is_about_agent:
            if verdict is verdicts[0]:  # The others have had no progress since this one.
                _withhold(run, verdict)
            if scope is not None:
                journal.spare(scope, until_heard=True)
        elif scope is not None:
            run.announce_soon("stalled", "", verdict)
            callbacks = journal.cut(scope, stalled_by(verdict, scope.label))
            sequel += [partial(run.call_back, callback) for callback in callbacks]
        elif run.claim(verdict.reason, verdict):
            sequel.append(run.stop_soon)
    return sequel


def _with_whereabouts(run: Judged, verdicts: Sequence[Verdict]) -> list[Verdict]:
    """Each with where its step is, before any is cut. A step at a `yield` is its reader's turn."""
    found, activity = [], None
    for verdict in verdicts:
        if not isinstance(scope := verdict.scope, Scope) or scope.place is None:
            found.append(_with_clues(run, verdict._replace(run_id=run.id)))
        elif scope.place.is_at_yield():
            run.journal.spare(scope, until_heard=False)
        else:
            activity = activity or run.journal.snapshot()
            is_named = scope.kind is Kind.TOOL and run.journal.is_sure_of(scope.author)
            in_step = replace(activity, current_tool=scope.name if is_named else None)
            found.append(verdict._replace(activity=in_step, stack=scope.place.stack()))
    return found


def _with_clues(run: Judged, verdict: Verdict) -> Verdict:
    """What only a look at the agent's waits can show."""
    journal = run.journal
    if verdict.reason not in (Reason.IDLE, Reason.PROGRESS) or not journal.tree.has_strands:
        return verdict
    is_queued = journal.work_of(journal.tree.root).waits_for_a_pool()
    return verdict._replace(clues=verdict.clues._replace(waits_for_a_pool=is_queued))


def _withhold(run: Judged, verdict: Verdict) -> None:
    """Tell of it, unless there has been no progress since the last one that was told."""
    journal, reading = run.journal, run.state.read()
    if reading.awaits_progress:
        return
    withheld = withheld_after(verdict, reading, journal.now())
    journal.withheld(withheld, of_repeats=verdict.reason is Reason.REPETITION)
    activity = verdict.activity or journal.snapshot()
    verdict = verdict._replace(activity=activity, stack=verdict.stack or run.stack())
    facts = (verdict.reason, verdict, activity, Liveness.EXITED, run.plan)
    run.announce_soon("would_time_out", messages.ending(State.TIMED_OUT, *facts), verdict)
