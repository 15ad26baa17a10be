"""The clocks of the steps: the model calls and tools that can be cut one by one.

A step's clock runs from its last progress. It stands still while the step is waiting for
something that has a limit of its own, or while nobody reads its reply.
"""

from collections.abc import Sequence
from math import inf

from stallwatch._core.activity import ScopeLimits, StepLimit, StepReading
from stallwatch._tracking.scope import Kind, Scope, StepClock


def clock_for(scope: Scope, limits: ScopeLimits, now: float) -> StepClock | None:
    """None unless the scope is a step with a limit, or allows a silence to those around it."""
    if scope.kind not in (Kind.MODEL, Kind.TOOL) or not (scope.is_block or scope.on_cut):
        return None
    own = None if scope.idle_timeout is None else StepLimit(scope.idle_timeout)
    first, later, allows = limits.first_token, limits.call_idle, own
    if own or scope.kind is Kind.TOOL:
        first = later = own or limits.tool_idle
    elif (call := _call_around(scope)) and call.idle_timeout:
        # The call's own limit takes their place, but its cut does not reach a shared worker.
        first = later = None if scope.shared is call.shared else StepLimit(call.idle_timeout)
    if scope.quiet_for and scope.quiet_for > (scope.idle_timeout or 0.0):
        allows = StepLimit(scope.quiet_for, scope.quiet_field or "tool_idle_timeout")
    has_use = first or later or allows or _call_around(scope)
    return StepClock(first, later, allows, counts_from=now) if has_use else None


def resume_clocks(scope: Scope, outside_at: float, now: float) -> None:
    """Its reply is being read again. The time in which it was not is taken off its silence."""
    if scope.clock is None or (paused_at := scope.clock.unread_since) is None:
        return
    heard_at = max(scope.progress_at, outside_at)
    for each in (scope, _call_around(scope)):
        if each is not None and each.clock is not None:
            since = max(each.clock.counts_from, each.progress_at, heard_at)
            each.clock.counts_from = now - max(paused_at - since, 0.0)
    scope.clock.unread_since = None


def restart_parent(scope: Scope, now: float, *, failed: bool) -> None:
    """A scope has ended, so the call that was waiting for it counts afresh."""
    parent = scope.parent
    if parent is None or parent.kind is not Kind.MODEL or parent.clock is None:
        return
    if failed and _is_attempt(scope):  # The retry has a first token of its own.
        parent.clock.counts_from, parent.progress_at = now, -inf
    elif scope.kind is Kind.TOOL:
        parent.clock.counts_from = now


def read_steps(
    scopes: Sequence[Scope], *, outside_at: float, workers_at: float, retry_at: float
) -> tuple[StepReading, ...]:
    """The steps that can still be cut, innermost first. `scopes` are the open ones, oldest first.

    Progress `outside_at` any step counts for all, and that of a shared worker's model call, at
    `workers_at`, for all tools: nobody knows which of them it was for.
    """
    if not any(scope.ran_away or (scope.clock and scope.clock.shortest < inf) for scope in scopes):
        return ()
    readings = []
    waiting: set[Scope | None] = set()  # With all the scopes above them.
    running_tools: set[Scope | None] = set()
    allowed: dict[Scope | None, list[StepLimit]] = {}
    all_wait = any(_is_pause(scope) and _is_at_top(scope) for scope in scopes)
    for scope in reversed(scopes):
        clock, parent = scope.clock, scope.parent
        allows = [*allowed.get(scope, ()), *([clock.allows] if clock and clock.allows else ())]
        allowed.setdefault(parent, []).extend(sorted(allows, key=_length)[-1:])
        if _is_pause(scope) or scope in waiting or _holds_up_call(scope):
            waiting.add(parent)
        elif scope.kind is Kind.TOOL and parent and parent.kind is Kind.MODEL:
            running_tools.add(parent)
        if is_workers_call(scope):
            workers_at = max(workers_at, scope.progress_at)
        if scope.cut is not None:
            continue
        if scope.ran_away:
            readings.append(StepReading(scope.progress_at, None, inf, ran_away=True, scope=scope))
        elif clock is not None and clock.shortest < inf:
            others_at = max(outside_at, workers_at) if scope.kind is Kind.TOOL else outside_at
            since = max(clock.counts_from, scope.progress_at, scope.overheard_at, others_at)
            limit = _limit_now(scope, clock, others_at)
            is_paused = scope in waiting or scope in running_tools or since < clock.spared_at
            is_paused |= clock.unread_since is not None or (all_wait and not scope.is_model_request)
            if scope.kind is Kind.MODEL and scope.is_block:  # Its SDK waits inside it to retry.
                since = max(since, retry_at)
            limit = limit and max([limit, *allows], key=_length)
            readings.append(StepReading(since, limit, clock.shortest, is_paused, scope=scope))
    return tuple(readings)


def is_workers_call(scope: Scope) -> bool:
    return scope.kind is Kind.MODEL and scope.shared is not None and _is_at_top(scope)


def _limit_now(scope: Scope, clock: StepClock, others_at: float) -> StepLimit | None:
    if scope.progress_at > -inf:
        return clock.later
    if not scope.is_model_request and others_at > clock.counts_from:
        # A report from outside may or may not have been this call's first content.
        return max(filter(None, (clock.first, clock.later)), key=_length)
    return clock.first


def _length(limit: StepLimit) -> float:
    return limit.seconds


def _is_pause(scope: Scope) -> bool:
    return scope.kind in (Kind.WAIT, Kind.CHILD)


def _is_at_top(scope: Scope) -> bool:
    return scope.parent is not None and scope.parent.kind is Kind.RUN


def _call_around(scope: Scope) -> Scope | None:
    """The `api_call` block that a model request is made in."""
    parent = scope.parent
    return parent if scope.is_model_request and parent and parent.kind is Kind.MODEL else None


def _is_attempt(scope: Scope) -> bool:
    """Whether a request is cut in place of the call around it, so that its SDK can retry it."""
    return (call := _call_around(scope)) is not None and call.idle_timeout is None


def _holds_up_call(scope: Scope) -> bool:
    if (clock := scope.clock) is None or _call_around(scope) is None:
        return False
    return clock.unread_since is not None or (_is_attempt(scope) and clock.shortest < inf)
