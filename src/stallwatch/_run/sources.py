"""Asking a run's followed agents and probes, in threads and with limited patience.

Summaries are read before each look. Probes search only when a warning or a verdict on silence is
due, and only a search that began after that can confirm it. Until then the agent has the benefit of
the doubt, and the total limit and notices go on. A search that hangs or is endless is given up, and
what it has found by then stands.
"""

import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from math import inf

from stallwatch._core.activity import Reading
from stallwatch._core.deadlines import NoticesSent, assess
from stallwatch._core.lifecycle import Reason
from stallwatch._core.limits import Plan
from stallwatch._core.pauses import Credit
from stallwatch._system.log import log
from stallwatch._tracking.sources import FollowedAgent, Probe
from stallwatch._workers.base import Host

_LONGEST_STEP = 5.0
_SHORTEST_PATIENCE = 10.0
_ASK_EVERY = 1.0
_BRIEF = 0.1
"""A search that has taken this long ends as soon as it has found recent progress."""


def sample_period(plan: Plan) -> float:
    """How often summaries are read when nothing is due, to keep `Run.activity` current."""
    return min((plan.shortest_silence or inf) / 4, 5.0)


def summary_patience(plan: Plan) -> float:
    return min(sample_period(plan), 1.0)


def read_summary(host: Host, followed: FollowedAgent, then: Callable[[], None]) -> bool:
    """Begin a read, and call `then` on the loop after it. False if one is under way already."""
    services, note = host.services, partial(host.journal.summarised, followed)
    if followed.being_read:
        return False
    followed.being_read = True
    try:
        services.in_thread(partial(followed.read, host.journal.now, note, host.id), then)
    except RuntimeError as error:
        followed.excuse(services.clock.now(), host.id, error)
        services.post(then)
    return True


class SummaryRead:
    """Reads every summary, then calls `then` on the loop: early if some read takes too long."""

    def __init__(self, host: Host, then: Callable[[], None]) -> None:
        self._then: Callable[[], None] | None = then
        followed = host.journal.followed
        self._unread = sum(read_summary(host, each, self._was_read) for each in followed)
        patience = summary_patience(host.plan) if self._unread else 0.0
        self._timer = host.services.clock.call_later(patience, self._finish)

    def cancel(self) -> None:
        self._then = None
        self._timer.cancel()

    def _was_read(self) -> None:
        self._unread -= 1
        if not self._unread:
            self._finish()

    def _finish(self) -> None:
        then = self._then
        self.cancel()
        if then is not None:
            then()


def confirmed(
    host: Host, reading: Reading, pauses: Credit, sent: NoticesSent | None, now: float
) -> Reading:
    """The reading to judge the run by. The caller holds the run's lock, in any thread."""
    probes, owner = host.journal.probes, host.journal.owner
    if not probes or owner is None:
        return reading
    if reading.awaits_progress:  # No verdict will fall due until a search has found some.
        for each in probes:
            if each.searched_at <= now - (host.plan.first_look or inf) / 2 and each.has_work():
                _is_worth_waiting_for(host, each, now)
        return reading

    def due(at: float) -> tuple[Reason | None, Reason | None]:
        assessment = assess(host.plan.limits, reading, pauses, sent, at)
        return next((verdict.reason for verdict in assessment.verdicts), None), assessment.warn

    if (due_now := due(now)) in ((None, None), (Reason.TOTAL, None), (Reason.WAIT, None)):
        return reading
    probes = tuple(each for each in probes if each.has_work())
    behind = [each for each in probes if due(max(each.searched_at, reading.started)) != due_now]
    if not [each for each in behind if _is_worth_waiting_for(host, each, now)]:
        return reading
    owner.look_by(now + _ASK_EVERY)
    return reading._replace(alive_at=now, progress_at=now, ready=True, steps=())


def _is_worth_waiting_for(host: Host, probe: Probe, now: float) -> bool:
    """Begins a search if none is under way."""
    # Of a longer gap, most was a pause of the gateway, in which the search stood still too.
    waited, probe.asked_at = min(now - probe.asked_at, 2 * _ASK_EVERY), now
    if not probe.is_searching:
        probe.seconds_in_all = probe.seconds_in_step = 0.0
        probe.was_given_up = False
        with suppress(RuntimeError):  # Having no thread is our fault. The next look tries again.
            search = partial(_search, host, probe, now)
            host.services.in_thread(search, host.journal.look_now)
            probe.is_searching = True
    elif not probe.was_given_up:
        probe.seconds_in_all += waited
        probe.seconds_in_step += waited
        patience = max(4 * (host.plan.shortest_silence or 0.0), _SHORTEST_PATIENCE)
        if probe.seconds_in_all >= patience or probe.seconds_in_step >= _LONGEST_STEP:
            probe.was_given_up = True
            seconds = round(probe.seconds_in_all, 3)
            log(
                "warning",
                "search_unfinished",
                run_id=host.id,
                of=probe.description,
                seconds=seconds,
            )
    return not probe.was_given_up


def _search(host: Host, probe: Probe, began: float) -> None:
    recent = began - (host.plan.first_look or 0.0) / 2
    journal, brief_until = host.journal, time.monotonic() + _BRIEF
    try:
        for found in probe.search():
            probe.seconds_in_step = 0.0
            if found > probe.progress_at:
                journal.probed(probe, found)
            if probe.was_given_up or journal.owner is None or journal.is_interrupted:
                break
            if found > recent and time.monotonic() > brief_until:
                break
    except Exception as error:
        log("warning", "search_unfinished", run_id=host.id, of=probe.description, error=error)
    finally:
        with journal.lock:
            probe.searched_at, probe.is_searching = began, False
