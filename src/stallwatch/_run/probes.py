"""Holding back a warning or a verdict on silence until the run's probes have searched, in threads.

Only a search that began once it was due can confirm it. Until that search is over, the agent has
the benefit of the doubt, and the total limit and notices go on. A search that hangs or is endless
is given up, and what it has found by then stands.
"""

import time
from contextlib import suppress
from functools import partial
from math import inf

from stallwatch._core.activity import Reading
from stallwatch._core.deadlines import NoticesSent, assess
from stallwatch._core.lifecycle import Reason
from stallwatch._core.pauses import Credit
from stallwatch._system.log import log
from stallwatch._tracking.activity_log import ActivityLog
from stallwatch._tracking.probe import Probe
from stallwatch._workers.base import Host

_LONGEST_STEP = 5.0
_SHORTEST_PATIENCE = 10.0
_ASK_EVERY = 1.0
_BRIEF = 0.1
"""A search that has taken this long ends as soon as it has found recent progress."""


def confirmed(
    host: Host,
    activity: ActivityLog,
    reading: Reading,
    pauses: Credit,
    sent: NoticesSent | None,
    now: float,
) -> Reading:
    """The reading to judge the run by. The caller holds the run's lock, in any thread."""
    if not activity.probes or (sink := activity.sink) is None:
        return reading
    if reading.awaits_progress:  # No verdict will fall due until a search has found some.
        for each in activity.probes:
            if each.searched_at <= now - (host.plan.first_look or inf) / 2:
                _is_worth_waiting_for(host, activity, each, now)
        return reading

    def due(at: float) -> tuple[Reason | None, Reason | None]:
        assessment = assess(host.plan.limits, reading, pauses, sent, at)
        return assessment.verdict and assessment.verdict.reason, assessment.warn

    if (due_now := due(now)) in ((None, None), (Reason.TOTAL, None), (Reason.WAIT, None)):
        return reading
    behind = [
        each for each in activity.probes if due(max(each.searched_at, reading.started)) != due_now
    ]
    if not [each for each in behind if _is_worth_waiting_for(host, activity, each, now)]:
        return reading
    sink.look_by(now + _ASK_EVERY)
    return reading._replace(alive_at=now, progress_at=now, ready=True)


def _is_worth_waiting_for(host: Host, activity: ActivityLog, probe: Probe, now: float) -> bool:
    """Begins a search if none is under way."""
    # Of a longer gap, most was a pause of the gateway, in which the search stood still too.
    waited, probe.asked_at = min(now - probe.asked_at, 2 * _ASK_EVERY), now
    if not probe.is_searching:
        probe.seconds_in_all = probe.seconds_in_step = 0.0
        probe.was_given_up = False
        with suppress(RuntimeError):  # Having no thread is our fault. The next look tries again.
            search = partial(_search, host, activity, probe, now)
            host.services.in_thread(search, partial(_look_again, activity))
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


def _search(host: Host, activity: ActivityLog, probe: Probe, began: float) -> None:
    recent = began - (host.plan.first_look or 0.0) / 2
    brief_until = time.monotonic() + _BRIEF
    try:
        for found in probe.search():
            probe.seconds_in_step = 0.0
            if found > probe.progress_at:
                with activity.new_sign(found, is_progress=True):
                    probe.progress_at = found
            if probe.was_given_up or activity.sink is None or activity.interrupt.error:
                break
            if found > recent and time.monotonic() > brief_until:
                break
    except Exception as error:
        log("warning", "search_unfinished", run_id=host.id, of=probe.description, error=error)
    finally:
        with activity.lock:
            probe.searched_at, probe.is_searching = began, False


def _look_again(activity: ActivityLog) -> None:
    if (sink := activity.sink) is not None:
        sink.look_by(activity.now())
