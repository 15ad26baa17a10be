"""When a run is due for a verdict, a warning or a notice: pure functions of limits and activity.

Progress and keep-alives only ever move a deadline later, so the poll loop can sleep until the
earliest one without hearing of them. What can move one earlier (a step or a wait that begins, a
quiet tool or a child that ends, an early retry) is told to the poll loop.
"""

from collections.abc import Iterator
from math import inf
from typing import NamedTuple

from stallwatch._core.activity import Activity, Clues, Reading, StepReading, Withheld
from stallwatch._core.lifecycle import Reason
from stallwatch._core.limits import Limits, progress_warning
from stallwatch._core.pauses import Credit
from stallwatch._core.repetition import warning_length

READER = "the reader of the reply"
"""The subject of the wait verdict for a stream whose items nobody takes."""

_SHORTEST_BACKSTOP = 7200.0
_TOLD_ONCE = frozenset({Reason.STARTUP, Reason.TOTAL})


class Verdict(NamedTuple):
    """That a limit runs out `at` some time, for a run or for one scope in it."""

    at: float
    reason: Reason
    limit: float
    field: str | None
    """The setting that would raise the limit, if one would."""
    subject: str = ""
    """What a wait is for."""
    clues: Clues = Clues()
    run_id: str = ""
    scope: object = None
    """The step to cut. If there is none, the whole run is stopped."""
    activity: Activity | None = None
    """With `stack`, where the agent was. They are added when the verdict is enforced."""
    stack: str = ""

    @property
    def is_about_agent(self) -> bool:
        """Otherwise it is about a queue or a stream's reader, which `observe_only` leaves alone."""
        return self.reason not in (Reason.QUEUE, Reason.OVERLOADED) and self.subject != READER


class NoticesSent(NamedTuple):
    """What the person in the chat has already heard."""

    warned_at: float = -inf
    notices: int = 0
    streak: int = 0
    """The last streak of repeats that had its warning."""
    progress_warned_at: float = -inf
    """The last of the warnings that was of a lack of progress."""

    def has_warned(self, reading: Reading) -> bool:
        """Whether the present silence has had a warning."""
        return self.warned_at > reading.alive_at or self.progress_warned_at > reading.progress_at


class Assessment(NamedTuple):
    """The result of one look at a run."""

    verdicts: tuple[Verdict, ...] = ()
    """Those that are due: one for each step that has stalled, or else the run's."""
    warn: Reason | None = None
    """`IDLE` or `PROGRESS`, if a warning of that is due."""
    notice: bool = False
    sent: NoticesSent | None = NoticesSent()
    coming: Verdict | None = None
    """The verdict that the run will get if nothing more happens."""
    again_at: float = inf
    warn_of_repeats: bool = False


def assess(
    limits: Limits, reading: Reading, pauses: Credit, sent: NoticesSent | None, now: float
) -> Assessment:
    """Give the verdicts, or else what to tell the person and when to look again.

    `sent` is None if nobody listens for notices.
    """
    if now >= reading.extended_until and (cuts := tuple(_cuts(reading, pauses, now))):
        return Assessment(verdicts=cuts)
    running = _deadlines(limits, reading, pauses)
    first = _first(running, reading)
    if first is not None and first.at <= now:
        return Assessment(verdicts=(first,))
    again_at = min(inf if first is None else first.at, now + (limits.poll_interval or inf))
    for step in reading.steps:
        # A report wakes nothing, although it can begin a phase with a shorter limit.
        due = now if step.ran_away else _step_deadline(step, pauses)
        again_at = min(again_at, max(due, reading.extended_until), now + step.shortest)
    if reading.unread_since is not None:  # Nor does an item that is left for its reader.
        again_at = min(again_at, now + (limits.idle_timeout or inf))
    if reading.awaits_progress:  # It wakes nothing, and then each limit runs again.
        for at, _, limit, *_ in running:
            again_at = min(again_at, at if at > now else now + limit)
    if sent is None:
        return Assessment(sent=None, coming=first, again_at=again_at)

    warn, notice = None, False
    if not reading.waits and not reading.has_children:
        for reason, due, after in _warnings(limits, running, reading, pauses):
            if due <= now and _may_warn(reason, sent, reading):
                warn, sent = reason, sent._replace(warned_at=now)
                if reason is Reason.PROGRESS:  # It is alive, so the idle limit is not what comes.
                    sent = sent._replace(progress_warned_at=now)
                    first = _first([d for d in running if d.reason is not Reason.IDLE], reading)
            # If this silence has had its warning, the next could begin right now.
            again_at = min(again_at, due if due > now else now + after)

    if (interval := limits.notify_interval) and not reading.waits:
        origin = reading.started + reading.waited
        notice = origin + (sent.notices + 1) * interval <= now
        if notice:  # Those that were missed are skipped, not sent in a burst.
            sent = sent._replace(notices=max(sent.notices + 1, int((now - origin) / interval)))
        again_at = min(again_at, origin + (sent.notices + 1) * interval)

    length, _, streak = reading.repeats
    repeating = streak > sent.streak and length >= warning_length(limits.repeat_limit or 0) > 0
    sent = sent._replace(streak=streak) if repeating else sent
    return Assessment((), warn, notice, sent, first, again_at, repeating)


def next_deadline(limits: Limits, reading: Reading, pauses: Credit) -> Verdict | None:
    return _first(_deadlines(limits, reading, pauses), reading)


def withheld_after(verdict: Verdict, reading: Reading, now: float) -> Withheld:
    """What has been withheld, once `verdict` has been too."""
    _, once, streak = reading.withheld
    streak = reading.repeats.streak if verdict.field == "repeat_limit" else streak
    return Withheld(now, once | (_TOLD_ONCE & {verdict.reason}), streak)


def deadline_of(reason: Reason, limits: Limits, at: float, subject: str = "") -> Verdict:
    """The deadline at `at` of the limit that `reason` is named after."""
    field = None if reason is Reason.WAIT else f"{reason}_timeout"
    return Verdict(at, reason, getattr(limits, field or "idle_timeout") or 0.0, field, subject)


def silence_ends(since: float, limit: float, pauses: Credit) -> float:
    return since + limit + pauses.credit(since, limit)


def _cuts(reading: Reading, pauses: Credit, now: float) -> Iterator[Verdict]:
    for step in reading.steps:
        if step.ran_away:
            yield Verdict(
                now, Reason.REPETITION, 0.0, None, run_id=reading.run_id, scope=step.scope
            )
        elif step.limit is not None and (at := _step_deadline(step, pauses)) <= now:
            yield Verdict(at, Reason.STALLED, *step.limit, run_id=reading.run_id, scope=step.scope)


def _step_deadline(step: StepReading, pauses: Credit) -> float:
    if step.limit is None or step.is_paused:
        return inf
    return silence_ends(step.since, step.limit.seconds, pauses)


def _after_steps(at: float, steps: tuple[StepReading, ...], pauses: Credit) -> float:
    """A run's verdict that falls due `at` waits for the step limits that were running by then."""
    ends = (_step_deadline(step, pauses) for step in steps if step.since <= at)
    return max([at, *(end for end in ends if end < inf)])


def _first(running: list[Verdict], reading: Reading) -> Verdict | None:
    """Of two that fall together, the one that is listed first explains more."""
    untold = (each for each in running if not _was_withheld(each, reading))
    first = min(untold, key=lambda each: each.at, default=None)
    if first is None:
        return None
    at = max(first.at, reading.extended_until)
    return first._replace(at=at, clues=reading.clues, run_id=reading.run_id)


def _was_withheld(deadline: Verdict, reading: Reading) -> bool:
    at, once, streak = reading.withheld
    if at == -inf or not deadline.is_about_agent:
        return False
    if reading.awaits_progress or deadline.reason in once:
        return True
    if deadline.reason is Reason.REPETITION:
        return reading.repeats.streak <= streak
    return deadline.reason is Reason.WAIT and deadline.at <= at


def _deadlines(limits: Limits, reading: Reading, pauses: Credit) -> list[Verdict]:
    """Every limit that is running."""
    running: list[Verdict] = []
    add = running.append
    if limits.repeat_limit and reading.repeats.length >= limits.repeat_limit:
        add(Verdict(reading.started, Reason.REPETITION, limits.repeat_limit, "repeat_limit"))

    if not reading.ready and (limit := limits.startup_timeout):
        at = silence_ends(reading.started, limit, pauses)
        add(Verdict(at, Reason.STARTUP, limit, "startup_timeout"))

    if reading.unread_since is not None and reading.unread_since < inf and limits.idle_timeout:
        at = silence_ends(reading.unread_since, limits.idle_timeout, pauses)
        add(deadline_of(Reason.WAIT, limits, at, READER))

    for since, limit, subject in reading.waits:
        if limit is not None:
            add(Verdict(since + limit, Reason.WAIT, limit, None, subject))
        elif limits.idle_timeout:
            limit = max(10 * limits.idle_timeout, _SHORTEST_BACKSTOP)
            add(Verdict(since + limit, Reason.WAIT, limit, "idle_timeout", subject))
    if reading.waits:
        return running

    if not reading.has_children:
        for reason, field, limit, since in (
            (Reason.IDLE, "idle_timeout", limits.idle_timeout, reading.silent_since),
            (Reason.PROGRESS, "progress_timeout", limits.progress_timeout, reading.progress_at),
        ):
            if limit:
                for quiet in reading.quiet:
                    if quiet.seconds > limit:
                        limit = quiet.seconds
                        field = quiet.field or f"{reason}_timeout"
                # Entering a tool is no progress, but its announced silence counts from then.
                at = silence_ends(since, limit, pauses)
                for quiet in reading.quiet:
                    at = max(at, silence_ends(quiet.since, quiet.seconds, pauses))
                add(Verdict(_after_steps(at, reading.steps, pauses), reason, limit, field))

    if limit := limits.total_timeout:
        at = reading.started + reading.waited + limit
        add(Verdict(at, Reason.TOTAL, limit, "total_timeout"))
    return running


def _warnings(
    limits: Limits, running: list[Verdict], reading: Reading, pauses: Credit
) -> Iterator[tuple[Reason, float, float]]:
    """Each with when it is due, and after how long a silence it comes at the earliest.

    A tool that may be quiet for longer than the limit delays a warning in proportion.
    """
    if after := limits.idle_warning:
        scale = max(reading.quiet_for / (limits.idle_timeout or inf), 1) if reading.quiet else 1
        yield Reason.IDLE, silence_ends(reading.silent_since, after * scale, pauses), after
    for at, reason, limit, *_ in running:
        if reason is Reason.PROGRESS and at < inf and (after := progress_warning(limits)):
            yield reason, at - limit + after * (limit / (limits.progress_timeout or limit)), after


def _may_warn(reason: Reason, sent: NoticesSent, reading: Reading) -> bool:
    """One silence gets one warning, but an agent may be both idle and without progress in turn."""
    if reason is Reason.PROGRESS:
        return not sent.has_warned(reading)
    return sent.warned_at <= reading.alive_at
