"""What the person in the chat reads.

Text from an agent enters only through `_quoted`. Exception text, stacks and stderr never do.
"""

from functools import lru_cache
from math import inf
from pathlib import PurePath

from stallwatch._core.activity import Activity, Reading
from stallwatch._core.deadlines import Deadline
from stallwatch._core.durations import format_duration, format_seconds
from stallwatch._core.lifecycle import Liveness, Reason, State
from stallwatch._core.limits import Plan
from stallwatch._core.text import inert

SESSION = "session"
SLOT = "slot"
STORE = "store"

_WAITING_FOR = {
    SESSION: "an earlier request in this session to finish",
    SLOT: "a free execution slot",
    STORE: "the service's store to answer",
}
_TIMEOUTS = {
    Reason.IDLE: "The agent timed out after {} with no activity.",
    Reason.PROGRESS: "The agent timed out after {} with no progress.",
    Reason.TOTAL: "The agent timed out at its total time limit of {}.",
    Reason.STARTUP: "The agent's worker never became ready, and timed out after {}.",
}
_ENDINGS = {
    Reason.ERROR: "The agent ran into an error and could not finish.",
    Reason.EXITED: "The agent's program exited before it finished its work.",
    Reason.REQUESTED: "The request was cancelled.",
    Reason.SUPERSEDED: "The request was replaced by a newer one.",
    Reason.PARENT: "The task was cancelled because the request it belongs to has ended.",
    Reason.SHUTDOWN: "The request was cancelled because the service is shutting down.",
    Reason.EVICTED: "The request was dropped because it no longer holds this session.",
    Reason.BUSY: "The agent is busy with an earlier request. Try again when it has finished.",
    Reason.OVERLOADED: "The service is overloaded right now. Try again in a moment.",
    Reason.CLOSED: "The service is shutting down and takes no new requests. Try again shortly.",
}
_LEFT_BEHIND = {
    Liveness.LIVE: "It has not stopped yet, and may still be running in the background.",
    Liveness.UNVERIFIABLE: "Its processes could not be confirmed as stopped, and may still run.",
}
_WORTH_A_RETRY = {State.TIMED_OUT, State.FAILED}


def ending(
    state: State,
    reason: Reason,
    verdict: Deadline | None,
    activity: Activity,
    liveness: Liveness,
    plan: Plan,
) -> str:
    """The message of a run that did not complete. Only a timeout has a verdict."""
    lines = [_ENDINGS[reason]] if verdict is None else _diagnosis(verdict, activity)
    lines.append(_LEFT_BEHIND.get(liveness, ""))
    if verdict is not None and verdict.field is not None and plan.config_hint:
        lines.append(_how_to_raise(reason, verdict.limit, verdict.field, plan))
    if state in _WORTH_A_RETRY:
        lines.append(plan.retry_hint)
    return "\n".join(line for line in lines if line)


def setting_name(field: str, plan: Plan) -> str:
    """A setting as the operator would find it."""
    origin = plan.origins[field]
    if origin.path is None:
        return origin.name
    return f"{origin.name} in {inert(PurePath(origin.path).name)}"


def queued(waiting_for: str) -> str:
    return f"Your request is waiting for {_WAITING_FOR[waiting_for]}."


def still_working(elapsed: float, activity: Activity, silent: bool) -> str:
    opening = "Still waiting for the agent" if silent else "Still working"
    return f"{opening} after {format_duration(elapsed)}{_brackets(_facts(activity))}."


def idle_warning(activity: Activity, coming: Deadline | None, now: float) -> str:
    quiet = format_duration(activity.seconds_since_activity)
    text = f"The agent has shown no activity for {quiet}{_brackets(_facts(activity))}."
    if coming is None or coming.at == inf:
        return text
    why = "at its total time limit" if coming.reason is Reason.TOTAL else "unless it responds"
    return f"{text} It will be stopped in {format_duration(coming.at - now)} {why}."


def summary(
    state: State, reason: Reason | None, age: float, activity: Activity, liveness: Liveness
) -> str:
    """One line on a run that has started, or has ended."""
    if state in (State.STARTING, State.RUNNING):
        idle = f"idle {format_duration(activity.seconds_since_activity)}"
        return f"{state} for {format_duration(age)}{_brackets([*_facts(activity), idle])}"
    left = {Liveness.LIVE: "still running", Liveness.UNVERIFIABLE: "exit not confirmed"}
    notes = [note for note in (reason, left.get(liveness)) if note]
    return f"{state.replace('_', ' ')} after {format_duration(age)}{_brackets(notes)}"


def paused_summary(age: float, activity: Activity, reading: Reading) -> str:
    """One line on a run whose clocks a wait or a child run has stopped."""
    waiting_for = reading.waits[0].description if reading.waits else "a child run"
    subject = _quoted(waiting_for) if inert(waiting_for) else "an answer"
    facts = [*_iteration(activity), f"waiting for {subject}"]
    return f"running for {format_duration(age)}{_brackets(facts)}"


def queued_summary(age: float, waiting_for: str) -> str:
    return f"queued for {format_duration(age)} (waiting for {_WAITING_FOR[waiting_for]})"


def _diagnosis(verdict: Deadline, activity: Activity) -> list[str]:
    limit = format_duration(verdict.limit)
    if verdict.reason is Reason.OVERLOADED:
        return ["The service cannot reach its store right now. Try again in a moment."]
    if verdict.reason is Reason.QUEUE:
        cause = _WAITING_FOR[verdict.subject]
        return [f"The request timed out before it started, after waiting {limit} for {cause}."]
    if verdict.reason is Reason.WAIT:
        subject = f" for {_quoted(verdict.subject)}" if inert(verdict.subject) else ""
        opening = f"The agent timed out after waiting {limit}{subject} with no answer"
        return [f"{opening}{_brackets(_iteration(activity))}."]
    opening = _TIMEOUTS[verdict.reason].format(limit)
    if verdict.reason is Reason.STARTUP:
        return [opening, "Inspect its output for the cause, then retry."]
    return [opening, _whereabouts(verdict.reason, activity)]


def _whereabouts(reason: Reason, activity: Activity) -> str:
    since = [f"last activity {format_seconds(activity.seconds_since_activity)} ago"]
    if reason is Reason.PROGRESS:
        since.insert(0, f"last progress {format_seconds(activity.seconds_since_progress)} ago")
    details = _brackets(since + _iteration(activity))
    if activity.current_tool is not None:
        verb = "using" if reason is Reason.TOTAL else "stuck on"
        return f"It was {verb} the tool {_quoted(activity.current_tool)}{details}."
    if description := inert(activity.last_activity_desc):
        seen = f'The last thing it reported was "{description}"{details}.'
    else:
        seen = f"It did not report what it was doing{details}."
    return seen if reason is Reason.TOTAL else f"{seen} It may have been waiting for the model."


@lru_cache(maxsize=64)
def _how_to_raise(reason: Reason, limit: float, field: str, plan: Plan) -> str:
    name, notes = setting_name(field, plan), ["0 means no limit"]
    if reason is Reason.WAIT:
        notes.insert(0, "a wait may last ten times as long")
    elif limit > (getattr(plan.limits, field) or inf):
        name = f"the tool's quiet_for, or {name}"
    elif field == "progress_timeout" and field not in plan.limits.model_fields_set:
        notes.insert(0, f"by default twice {setting_name('idle_timeout', plan)}")
    return f"To allow more time, raise {name} ({'; '.join(notes)})."


def _facts(activity: Activity) -> list[str]:
    facts = _iteration(activity)
    if activity.current_tool is not None:
        facts.append(f"in the tool {_quoted(activity.current_tool)}")
    elif inert(activity.last_activity_desc):
        facts.append(f"last reported {_quoted(activity.last_activity_desc)}")
    return facts


def _iteration(activity: Activity) -> list[str]:
    count, most = activity.api_call_count, activity.max_iterations
    if most:
        return [f"iteration {count}/{most}"]
    return [f"iteration {count}"] if count else []


def _brackets(facts: list[str]) -> str:
    return f" ({', '.join(facts)})" if facts else ""


def _quoted(text: str) -> str:
    return f'"{inert(text)}"'
