"""The diagnosis of a run that has stopped: its outcome, and the same facts for the log."""

from asyncio import CancelledError
from typing import TYPE_CHECKING, Any

from stallwatch._core.activity import Activity
from stallwatch._core.errors import Interrupted
from stallwatch._core.lifecycle import State
from stallwatch._core.messages import setting_name
from stallwatch._core.outcome import Outcome
from stallwatch._core.text import one_line
from stallwatch._system.log import is_logged, log

if TYPE_CHECKING:
    from stallwatch._runtime.runner import Runner

_LEVELS = {State.FAILED: "error", State.CANCELLED: "info"}


def build_outcome(runner: "Runner") -> Outcome[Any]:
    """Also logs it, unless the run completed and left nothing behind."""
    worker, engine = runner.worker, runner.engine
    assert worker is not None
    assert runner.ended_at is not None
    state, reason, activity, liveness = (
        runner.state,
        runner.reason,
        runner.activity,
        runner.liveness,
    )
    message, error = "", worker.error
    if reason is not None:
        error = error if state is State.FAILED else _own_error(error)
        write = engine.messages.ending
        message = write(state, reason, runner.verdict, activity, liveness, runner.plan)
    outcome: Outcome[Any] = Outcome(
        state=state,
        reason=reason,
        liveness=liveness,
        run_id=runner.id,
        session=runner.session,
        elapsed=0.0 if runner.started is None else runner.ended_at - runner.started,
        error=error,
        message=message,
        activity=activity,
        stack=runner.stack,
        _returned=worker.value,
    )
    if reason is not None or liveness != "exited":
        runner.context.copy().run(_log_outcome, runner, outcome)
    return outcome


def log_late_exit(runner: "Runner") -> None:
    age = runner.engine.clock.now() - (runner.started or 0.0)
    log("info", "exited_late", run_id=runner.id, session=runner.session, elapsed=round(age, 3))


def _own_error(error: BaseException | None) -> BaseException | None:
    """What an interrupted agent raised, apart from the interrupt itself."""
    ours = (Interrupted, CancelledError)
    if isinstance(error, BaseExceptionGroup):
        return error.split(ours)[1]
    return None if isinstance(error, ours) else error


def _log_outcome(runner: "Runner", outcome: Outcome[Any]) -> None:
    left_behind = outcome.liveness != "exited"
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
    if verdict := runner.verdict:
        fields["limit"] = verdict.limit
        fields["setting"] = verdict.field and setting_name(verdict.field, runner.plan)
        if verdict.subject:
            fields["waiting_for"] = verdict.subject
    if runner.started is not None:
        fields |= activity_fields(outcome.activity)
    if outcome.stack and (verdict or left_behind):
        fields["stack"] = outcome.stack
    log(level, outcome.state.value, error=outcome.error, **fields)


def activity_fields(activity: Activity) -> dict[str, object]:
    return {
        "seconds_since_activity": round(activity.seconds_since_activity, 3),
        "seconds_since_progress": round(activity.seconds_since_progress, 3),
        "last_activity_desc": activity.last_activity_desc,
        "current_tool": activity.current_tool,
        "api_call_count": activity.api_call_count,
        "max_iterations": activity.max_iterations,
        "trail": [one_line(span) for span in activity.trail],
    }
