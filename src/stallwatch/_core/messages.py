"""What the person in the chat reads: which templates are chosen, and what fills them.

No word is written here. Text from an agent enters only through the catalogue's `quoted`,
`activity` and `subject`. Exception text, stacks and stderr never do.
"""

from functools import lru_cache
from math import inf
from pathlib import PurePath

from stallwatch._core.activity import Activity, Reading
from stallwatch._core.catalogue import Catalogue
from stallwatch._core.deadlines import READER, Verdict
from stallwatch._core.lifecycle import Liveness, Reason, State
from stallwatch._core.limits import Plan
from stallwatch._core.text import inert

SESSION = "session"
SLOT = "slot"
STORE = "store"

_IN_ENGLISH = Catalogue()
_MOST_TOOLS = 5
_WITH_WHEREABOUTS = {Reason.IDLE, Reason.PROGRESS, Reason.TOTAL, Reason.STALLED}
_WORTH_A_RETRY = {State.TIMED_OUT, State.FAILED}


def ending(
    state: State,
    reason: Reason,
    verdict: Verdict | None,
    activity: Activity,
    liveness: Liveness,
    plan: Plan,
) -> str:
    """The message of a run that did not complete. Only a timeout or an outage has a verdict."""
    words = plan.words
    lines = [words(f"ended_{reason}")] if verdict is None else _diagnosis(words, verdict, activity)
    limit, field = (0.0, None) if verdict is None else (verdict.limit, verdict.field)
    if verdict is not None and verdict.clues.waits_for_a_pool:  # No longer limit would mend that.
        field = None
    if verdict is not None and field == "repeat_limit" and not verdict.clues.repeated_tools:
        field = None  # There is no tool to exempt.
    return "\n".join(filter(None, (*lines, *_advice(state, reason, limit, field, liveness, plan))))


@lru_cache(maxsize=64)  # In an outage, thousands of messages end alike.
def _advice(
    state: State, reason: Reason, limit: float, field: str | None, liveness: Liveness, plan: Plan
) -> tuple[str, ...]:
    lines, words = [], plan.words
    if liveness is not Liveness.EXITED:
        lines.append(words(f"left_{liveness}"))
    if field is not None and plan.config_hint:
        lines.append(_how_to_raise(reason, limit, field, plan))
    if state in _WORTH_A_RETRY and liveness is Liveness.EXITED:  # Or both turns could act.
        lines.append(words("retry_hint") if plan.retry_hint is None else plan.retry_hint)
    return tuple(lines)


def setting_name(field: str, plan: Plan, words: Catalogue = _IN_ENGLISH) -> str:
    """A setting as the operator would find it."""
    origin = plan.origins[field]
    if origin.path is None:
        return origin.name
    return words("setting_in_file", setting=origin.name, file=inert(PurePath(origin.path).name))


def queued(words: Catalogue, waiting_for: str) -> str:
    return words(f"notice_queued_{waiting_for}")


def still_working(words: Catalogue, elapsed: float, activity: Activity, silent: bool) -> str:
    key = "notice_silent" if silent else "notice_working"
    return _timed(words, key, elapsed, _facts(words, activity))


def idle_warning(
    words: Catalogue, reason: Reason, activity: Activity, coming: Verdict | None, now: float
) -> str:
    """`reason` is what the agent is warned of, and `coming` what it would be stopped for."""
    facts = _facts(words, activity)
    if reason is Reason.PROGRESS:
        text = _timed(words, "notice_no_progress", activity.seconds_since_progress, facts)
    else:
        text = _timed(words, "notice_idle", activity.seconds_since_activity, facts)
    if coming is None or coming.at == inf:
        return text
    key = "stop_at_total" if coming.reason is Reason.TOTAL else "stop_unless_active"
    key = "stop_unless_progress" if coming.reason is reason is Reason.PROGRESS else key
    return f"{text} {words(key, duration=words.duration(coming.at - now))}".strip()


def repeating(words: Catalogue, count: int, tools: tuple[str, ...]) -> str:
    named = words.listed(map(words.quoted, tools[:_MOST_TOOLS]))
    return words("was_repeating" if tools else "was_repeating_reply", tool=named, count=count)


def summary(
    words: Catalogue,
    state: State,
    reason: Reason | None,
    age: float,
    activity: Activity,
    liveness: Liveness,
) -> str:
    """One line on a run that has started, or has ended."""
    if state in (State.STARTING, State.RUNNING):
        idle = words("fact_idle", duration=words.duration(activity.seconds_since_activity))
        facts = [*_facts(words, activity), idle]
    else:
        facts = [words(f"reason_{reason}")] if reason else []
        if liveness is not Liveness.EXITED:
            facts.append(words(f"fact_{liveness}"))
    return _timed(words, f"summary_{state}", age, facts)


def paused_summary(words: Catalogue, age: float, activity: Activity, reading: Reading) -> str:
    """One line on a run whose clocks a wait or a child run has stopped."""
    subject = words.subject(reading.waits[0].description if reading.waits else "a child run")
    facts = [*_iteration(words, activity), words("fact_waiting", subject=subject)]
    return _timed(words, "summary_running", age, facts)


def queued_summary(words: Catalogue, age: float, waiting_for: str) -> str:
    return words(f"summary_queued_{waiting_for}", duration=words.duration(age))


def _diagnosis(words: Catalogue, verdict: Verdict, activity: Activity) -> list[str]:
    reason, subject = verdict.reason, verdict.subject
    if reason in _WITH_WHEREABOUTS:
        return [_opening(words, reason, verdict.limit), _whereabouts(words, verdict, activity)]
    limit = words.duration(verdict.limit)
    if reason in (Reason.QUEUE, Reason.OVERLOADED):
        return [words(f"ended_{reason}_{subject}", limit=limit)]
    if subject == READER:
        return [words("ended_wait_reader", limit=limit)]
    if reason is Reason.WAIT:
        key = "ended_wait" if inert(subject) else "ended_wait_unnamed"
        details = words.details(_iteration(words, activity))
        return [words(key, limit=limit, subject=words.subject(subject), details=details)]
    opening = _opening(words, reason, verdict.limit)
    if verdict.field == "repeat_limit":
        return [opening, repeating(words, activity.repeats, verdict.clues.repeated_tools)]
    return [opening]


@lru_cache(maxsize=64)
def _opening(words: Catalogue, reason: Reason, limit: float) -> str:
    return words(f"ended_{reason}", limit=words.duration(limit))


def _whereabouts(words: Catalogue, verdict: Verdict, activity: Activity) -> str:
    since = [words("fact_last_activity", duration=words.seconds(activity.seconds_since_activity))]
    if verdict.reason is Reason.PROGRESS:
        stalled = words.seconds(activity.seconds_since_progress)
        since.insert(0, words("fact_last_progress", duration=stalled))
    details = words.details(since + _iteration(words, activity))
    if verdict.clues.waits_for_a_pool:
        return words("was_queued", details=details)
    if verdict.clues.hidden_tool and verdict.reason is not Reason.TOTAL:
        return words("was_hidden", tool=words.quoted(verdict.clues.hidden_tool), details=details)
    if activity.current_tool is not None:
        key = "was_using" if verdict.reason is Reason.TOTAL else "was_stuck"
        return words(key, tool=words.quoted(activity.current_tool), details=details)
    if activity.last_activity_desc and inert(activity.last_activity_desc):
        seen = words("was_reported", activity=words.activity(activity), details=details)
    else:
        seen = words("was_unknown", details=details)
    return f"{seen} {_likely_cause(words, verdict)}".strip()


def _likely_cause(words: Catalogue, verdict: Verdict) -> str:
    clues = verdict.clues
    # Among endless retries one may be under way. One that stays silent is a hang of its own.
    if clues.rate_limit and not (clues.retried and verdict.reason is Reason.IDLE):
        return words("cause_rate_limit", status=clues.rate_limit)
    if tools := clues.requested_tools[:_MOST_TOOLS]:
        return words("cause_tool", tool=words.listed(map(words.quoted, tools)))
    return "" if verdict.reason is Reason.TOTAL else words("cause_model")


def _how_to_raise(reason: Reason, limit: float, field: str, plan: Plan) -> str:
    words, key = plan.words, "raise_limit"
    if field == "repeat_limit":
        setting, exempt = (setting_name(name, plan, words) for name in (field, "repeat_exempt"))
        return words("raise_repeats", setting=setting, exempt_setting=exempt)
    if field == "quiet_tools":
        key = "raise_quiet_tools"
    elif reason is Reason.WAIT:
        key = "raise_wait"
    elif limit > (getattr(plan.limits, field) or inf):
        key = "raise_quiet_for"
    elif field == "progress_timeout" and field not in plan.limits.model_fields_set:
        key = "raise_derived"
    idle_setting = setting_name("idle_timeout", plan, words)
    return words(key, setting=setting_name(field, plan, words), idle_setting=idle_setting)


def _timed(words: Catalogue, key: str, seconds: float, facts: list[str]) -> str:
    return words(key, duration=words.duration(seconds), details=words.details(facts))


def _facts(words: Catalogue, activity: Activity) -> list[str]:
    facts = _iteration(words, activity)
    if activity.current_tool is not None:
        facts.append(words("fact_tool", tool=words.quoted(activity.current_tool)))
    elif inert(activity.last_activity_desc):
        facts.append(words("fact_reported", activity=words.activity(activity)))
    return facts


def _iteration(words: Catalogue, activity: Activity) -> list[str]:
    count, most = activity.api_call_count, activity.max_iterations
    if not count and not most:
        return []
    return [words("fact_iteration", count=f"{count}/{most}" if most else count)]
