"""When a run is due for a verdict, a warning or a notice: pure functions of limits and activity.

Progress and keep-alives only ever move a deadline later, so the poll loop can sleep until the
earliest one without hearing of them. What can move one earlier (a wait that opens or closes, a
quiet tool or a child that ends, an early retry) is told to the poll loop.
"""

from collections.abc import Iterator
from math import inf
from typing import NamedTuple

from stallwatch._core.activity import Clues, Reading
from stallwatch._core.lifecycle import Reason
from stallwatch._core.limits import Limits
from stallwatch._core.pauses import Credit
from stallwatch._core.repetition import warning_length
from stallwatch._core.steps import after_steps, next_look

_SHORTEST_BACKSTOP = 7200.0


class Deadline(NamedTuple):
    at: float
    reason: Reason
    limit: float
    field: str | None
    """The setting that would raise the limit, if one would."""
    subject: str = ""
    """What a wait is for."""
    clues: Clues = Clues()


class NoticesSent(NamedTuple):
    """What the person in the chat has already heard."""

    warned_at: float = -inf
    notices: int = 0
    streak: int = 0
    """The last streak of repeats that had its warning."""


class Assessment(NamedTuple):
    """The result of one look at a run."""

    verdict: Deadline | None = None
    warn: bool = False
    notice: bool = False
    sent: NoticesSent = NoticesSent()
    coming: Deadline | None = None
    """The verdict that the run will get if nothing more happens."""
    again_at: float = inf
    warn_of_repeats: bool = False


def assess(
    limits: Limits, reading: Reading, pauses: Credit, sent: NoticesSent, now: float
) -> Assessment:
    """Give a verdict, or else what to tell the person and when to look again."""
    first = next_deadline(limits, reading, pauses)
    if first is not None and first.at <= now:
        return Assessment(verdict=first)
    again_at = min(inf if first is None else first.at, now + (limits.poll_interval or inf))
    for step in reading.steps:
        again_at = min(again_at, next_look(step, pauses, now))
    warn = notice = False

    if limits.idle_warning and not reading.waits and not reading.has_children:
        if sent.warned_at <= reading.alive_at:
            due = _warning_due(limits.idle_warning, limits.idle_timeout, reading, pauses)
            warn = due <= now
            sent = sent._replace(warned_at=now) if warn else sent
        if sent.warned_at > reading.alive_at:
            # This silence has had its warning, but the next could begin right now.
            due = now + limits.idle_warning
        again_at = min(again_at, due)

    if (interval := limits.notify_interval) and not reading.waits:
        origin = reading.started + reading.waited
        notice = origin + (sent.notices + 1) * interval <= now
        if notice:  # Those that were missed are skipped, not sent in a burst.
            sent = sent._replace(notices=max(sent.notices + 1, int((now - origin) / interval)))
        again_at = min(again_at, origin + (sent.notices + 1) * interval)

    length, _, streak = reading.repeats
    repeating = streak > sent.streak and length >= warning_length(limits.repeat_limit or 0) > 0
    sent = sent._replace(streak=streak) if repeating else sent
    return Assessment(None, warn, notice, sent, first, again_at, repeating)


def next_deadline(limits: Limits, reading: Reading, pauses: Credit) -> Deadline | None:
    first = min(_deadlines(limits, reading, pauses), key=lambda each: each.at, default=None)
    clues = reading.clues._replace(repeated_tools=reading.repeats.tools)
    return first and first._replace(clues=clues)


def deadline_of(reason: Reason, limits: Limits, at: float, subject: str = "") -> Deadline:
    """The deadline at `at` of the limit that `reason` is named after."""
    field = None if reason is Reason.WAIT else f"{reason}_timeout"
    return Deadline(at, reason, getattr(limits, field or "idle_timeout") or 0.0, field, subject)


def silence_ends(since: float, limit: float, pauses: Credit) -> float:
    return since + limit + pauses.credit(since, limit)


def _deadlines(limits: Limits, reading: Reading, pauses: Credit) -> Iterator[Deadline]:
    """Every limit that is running. Of two that fall together, the first explains more."""
    if limits.repeat_limit and reading.repeats.length >= limits.repeat_limit:
        yield Deadline(reading.started, Reason.REPETITION, limits.repeat_limit, "repeat_limit")

    if not reading.ready and (limit := limits.startup_timeout):
        at = silence_ends(reading.started, limit, pauses)
        yield Deadline(at, Reason.STARTUP, limit, "startup_timeout")

    for since, limit, subject in reading.waits:
        if limit is not None:
            yield Deadline(since + limit, Reason.WAIT, limit, None, subject)
        elif limits.idle_timeout:
            limit = max(10 * limits.idle_timeout, _SHORTEST_BACKSTOP)
            yield Deadline(since + limit, Reason.WAIT, limit, "idle_timeout", subject)
    if reading.waits:
        return

    if not reading.has_children:
        for reason, field, limit, since in (
            (Reason.IDLE, "idle_timeout", limits.idle_timeout, reading.silent_since),
            (Reason.PROGRESS, "progress_timeout", limits.progress_timeout, reading.progress_at),
        ):
            if limit:
                for quiet in reading.quiet:
                    if quiet.seconds > limit:
                        limit = quiet.seconds
                        field = "quiet_tools" if quiet.is_listed else f"{reason}_timeout"
                # Entering a tool is no progress, but its announced silence counts from then.
                at = silence_ends(since, limit, pauses)
                for quiet in reading.quiet:
                    at = max(at, silence_ends(quiet.since, quiet.seconds, pauses))
                at = after_steps(at, reading.steps, pauses) if reading.steps else at
                yield Deadline(at, reason, limit, field)

    if limit := limits.total_timeout:
        at = reading.started + reading.waited + limit
        yield Deadline(at, Reason.TOTAL, limit, "total_timeout")


def _warning_due(after: float, idle: float | None, reading: Reading, pauses: Credit) -> float:
    if idle and reading.quiet_for > idle:
        after *= reading.quiet_for / idle
    return silence_ends(reading.silent_since, after, pauses)
