"""The observer that logs how a run ended, unless it completed and left nothing behind."""

from typing import Any

from stallwatch._core.activity import Clues
from stallwatch._core.causes import comes_from_another_run
from stallwatch._core.deadlines import Verdict
from stallwatch._core.lifecycle import Liveness, State
from stallwatch._core.messages import setting_name
from stallwatch._core.outcome import Outcome
from stallwatch._run.observers import Snapshot
from stallwatch._system.clock import Clock
from stallwatch._system.log import is_logged, log
from stallwatch._workers.isolated.function import PREPARATIONS
from stallwatch._workers.process.command import CommandResult

_LEVELS = {State.FAILED: "error", State.CANCELLED: "info"}
_UNHEARD = "The agent reported nothing. It may use a library that stallwatch does not hear."
_NOT_INSTRUMENTED = (
    "The agent reported nothing. stallwatch.instrument() may be missing at start-up."
)


class LogLines:
    kinds = frozenset({"went_wrong", "stalled", "hedged", "would_time_out", "exited_late"})

    def __init__(self, clock: Clock) -> None:
        self._clock = clock

    def observe(self, kind: str, run: Snapshot, message: str) -> None:
        if kind == "exited_late":
            age = round(self._clock.now() - (run.started or 0.0), 3)
            facts = {"run_id": run.id, "session": run.session, "elapsed": age}
            run.context.copy().run(log, "info", kind, **facts)
        elif (hedge := run.hedge) is not None:
            facts = {"run_id": run.id, "session": run.session, **hedge._asdict()}
            run.context.copy().run(
                log, "info", kind, **facts | {"seconds": round(hedge.seconds, 3)}
            )
        elif run.verdict is not None:
            run.context.copy().run(_log_verdict, kind, run, run.verdict, message)
        elif run.outcome is not None:
            run.context.copy().run(_log_outcome, run, run.outcome)


def _log_verdict(kind: str, run: Snapshot, verdict: Verdict, message: str) -> None:
    fields: dict[str, Any] = {
        "run_id": run.id,
        "session": run.session,
        "reason": verdict.reason.value,
        "limit": verdict.limit,
        "setting": verdict.field and setting_name(verdict.field, run.plan),
        "current_tool": run.activity.current_tool,
        "api_call_count": run.activity.api_call_count,
        "stack": verdict.stack,
    }
    if message:  # Not as `message`, for which the standard library's logging refuses a line.
        fields["diagnosis"] = message
    log("warning", kind, **fields)


def _log_outcome(run: Snapshot, outcome: Outcome[Any]) -> None:
    left_behind, activity = outcome.liveness is not Liveness.EXITED, outcome.activity
    level = "warning" if left_behind else _LEVELS.get(outcome.state, "warning")
    if not is_logged(level):
        return
    fields: dict[str, Any] = {
        "run_id": outcome.run_id,
        "session": outcome.session,
        "reason": outcome.reason and outcome.reason.value,
        "liveness": outcome.liveness.value,
        "elapsed": round(outcome.elapsed, 3),
    }
    if verdict := run.ending and run.ending.verdict:
        fields["limit"] = verdict.limit
        fields["setting"] = verdict.field and setting_name(verdict.field, run.plan)
        if verdict.subject:
            fields["waiting_for"] = verdict.subject
        fields |= _clues(verdict.clues, outcome)
    if run.started is not None:
        fields |= {
            "seconds_since_activity": round(activity.seconds_since_activity, 3),
            "seconds_since_progress": round(activity.seconds_since_progress, 3),
            "last_activity_desc": activity.last_activity_desc,
            "current_tool": activity.current_tool,
            "api_call_count": activity.api_call_count,
            "max_iterations": activity.max_iterations,
            "trail": activity.trail,
        }
    if outcome.left_running:
        fields["left_running"] = outcome.left_running
    if outcome.stack and (verdict or left_behind):
        fields["stack"] = outcome.stack
    if comes_from_another_run(outcome.error, run.id):
        fields["error_type"] = type(outcome.error).__name__
    else:
        fields["error"] = outcome.error
    # Whoever takes the outcome waits for the line, so a burst of verdicts waits only once.
    log(level, outcome.state.value, False, **fields)


def _clues(clues: Clues, outcome: Outcome[Any]) -> dict[str, object]:
    is_unheard = clues.reported_nothing and not isinstance(outcome.partial, CommandResult)
    fields = {
        "requested_tools": clues.requested_tools,
        "rate_limit": clues.rate_limit,
        "hint": is_unheard and (_UNHEARD if PREPARATIONS else _NOT_INSTRUMENTED),
    }
    return {name: value for name, value in fields.items() if value}
