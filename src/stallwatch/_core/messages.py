"""What the person in the chat reads: which templates are chosen, and what fills them.

No word is written here. Text from an agent enters only through the catalogue's `quoted`,
`tool`, `activity` and `subject`. Exception text, stacks and stderr never do.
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
_MOST_TOOLS_FOR_MODEL = 20
# The settings that advice may name, besides the one whose limit ran out.
_NAMED = {
    "setting": None,
    "idle_setting": "idle_timeout",
    "exempt_setting": "repeat_exempt",
    "models_setting": "quiet_models",
}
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
    field = None if verdict is None else verdict.field
    key = None if verdict is None or field is None else _advice_for(verdict, field, plan)
    return "\n".join(filter(None, (*lines, *_advice(state, key, field, liveness, plan))))


def model_note(words: Catalogue, tools: tuple[str, ...], liveness: Liveness) -> str:
    """For the model's next turn, after one that did not complete."""
    named = words.listed(map(words.tool, tools[:_MOST_TOOLS_FOR_MODEL]))
    under_way = named and words("note_tools", tools=named)
    is_live = "" if liveness is Liveness.EXITED else words("note_live")
    return " ".join(filter(None, (words("note_stopped"), under_way, is_live)))


@lru_cache(maxsize=64)  # In an outage, thousands of messages end alike.
def _advice(
    state: State, key: str | None, field: str | None, liveness: Liveness, plan: Plan
) -> tuple[str, ...]:
    lines, words = [], plan.words
    if liveness is not Liveness.EXITED:
        lines.append(words(f"left_{liveness}"))
    if key is not None and field is not None and plan.config_hint:
        field = "first_token_timeout" if key == "raise_first_token" else field
        names = {name: setting_name(each or field, plan, words) for name, each in _NAMED.items()}
        lines.append(words(key, **names))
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
    named = words.listed(map(words.tool, tools[:_MOST_TOOLS]))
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
        idle = words("fact_idle", duration=words.duration(round(activity.seconds_since_activity)))
        facts = [*_facts(words, activity), idle]
    else:
        facts = [words(f"reason_{reason}")] if reason else []
        if liveness is not Liveness.EXITED:
            facts.append(words(f"fact_{liveness}"))
    return _timed(words, f"summary_{state}", round(age, 1), facts)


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
        return words("was_hidden", tool=words.tool(verdict.clues.hidden_tool), details=details)
    if activity.current_tool is not None:
        key = "was_using" if verdict.reason is Reason.TOTAL else "was_stuck"
        return words(key, tool=words.tool(activity.current_tool), details=details)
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
    causes = []
    if tools := clues.requested_tools[:_MOST_TOOLS]:
        causes.append(words("cause_tool", tool=words.listed(map(words.tool, tools))))
    is_said = clues.awaited == "function" and tools
    if clues.awaited and verdict.reason is not Reason.TOTAL and not is_said:
        causes.append(words(f"cause_{clues.awaited}", name=words.quoted(clues.awaited_name)))
    return " ".join(causes)


def _advice_for(verdict: Verdict, field: str, plan: Plan) -> str | None:
    """The key of the advice that fits."""
    limits, clues = plan.limits, verdict.clues
    if clues.waits_for_a_pool:  # No longer limit would mend that.
        return None
    if field == "repeat_limit":
        return "raise_repeats" if clues.repeated_tools else "raise_repeated_replies"
    if field in ("quiet_tools", "quiet_models"):
        return f"raise_{field}"
    if verdict.reason is Reason.WAIT:
        return "raise_wait"
    if verdict.limit > (getattr(limits, field) or inf):
        return "raise_quiet_for"
    if clues.is_before_first_token and limits.first_token_timeout is None:
        return "raise_first_token"
    is_derived = field == "progress_timeout" and field not in limits.model_fields_set
    is_twice_idle = verdict.limit == 2 * (limits.idle_timeout or inf)
    return "raise_derived" if is_derived and is_twice_idle else "raise_limit"


def _timed(words: Catalogue, key: str, seconds: float, facts: list[str]) -> str:
    return words(key, duration=words.duration(seconds), details=words.details(facts))


def _facts(words: Catalogue, activity: Activity) -> list[str]:
    facts = _iteration(words, activity)
    if activity.current_tool is not None:
        facts.append(words("fact_tool", tool=words.tool(activity.current_tool)))
    elif inert(activity.last_activity_desc):
        facts.append(words("fact_reported", activity=words.activity(activity)))
    return facts


def _iteration(words: Catalogue, activity: Activity) -> list[str]:
    count, most = activity.api_call_count, activity.max_iterations
    if not count and not most:
        return []
    return [words("fact_iteration", count=f"{count}/{most}" if most else count)]
