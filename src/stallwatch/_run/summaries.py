"""Reading the summaries of followed agents before a look, in threads and with limited patience."""

from collections.abc import Callable
from functools import partial
from math import inf

from stallwatch._core.limits import Plan
from stallwatch._tracking.activity_log import ActivityLog
from stallwatch._tracking.followed import FollowedAgent
from stallwatch._workers.base import Host


def sample_period(plan: Plan) -> float:
    """How often summaries are read when nothing is due, to keep `Run.activity` current."""
    return min((plan.shortest_silence or inf) / 4, 5.0)


def summary_patience(plan: Plan) -> float:
    return min(sample_period(plan), 1.0)


def read_summary(
    host: Host, log: ActivityLog, followed: FollowedAgent, then: Callable[[], None]
) -> bool:
    """Begin a read, and call `then` on the loop after it. False if one is under way already."""
    services = host.services
    if followed.being_read:
        return False
    followed.being_read = True
    try:
        services.in_thread(partial(followed.read, log, host.id), then)
    except RuntimeError as error:
        followed.excuse(services.clock.now(), host.id, error)
        services.post(then)
    return True


class SummaryRead:
    """Reads every summary, then calls `then` on the loop: early if some read takes too long."""

    def __init__(self, host: Host, log: ActivityLog, then: Callable[[], None]) -> None:
        self._then: Callable[[], None] | None = then
        self._unread = sum(read_summary(host, log, each, self._was_read) for each in log.followed)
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
