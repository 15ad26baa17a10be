"""Reading the summaries of followed agents before a look, in threads and with limited patience."""

from collections.abc import Callable, Sequence
from functools import partial
from math import inf

from stallwatch._core.limits import Plan
from stallwatch._tracking.followed import FollowedAgent
from stallwatch._workers.base import Host


def sample_period(plan: Plan) -> float:
    """How often summaries are read when nothing is due, to keep `Run.activity` current."""
    return min((plan.shortest_silence or inf) / 4, 5.0)


class SummaryRead:
    """Reads every summary, then calls `then` on the loop: early if some read takes too long."""

    def __init__(
        self, host: Host, followed: Sequence[FollowedAgent], then: Callable[[], None]
    ) -> None:
        services = host.services
        self._then: Callable[[], None] | None = then
        self._unread = {each for each in followed if not each.being_read}
        patience = min(sample_period(host.plan), 1.0) if self._unread else 0.0
        self._timer = services.clock.call_later(patience, self._finish)
        for each in list(self._unread):
            each.being_read, done = True, partial(self._was_read, each)
            try:
                services.in_thread(partial(each.read, services.clock.now, host.id), done)
            except RuntimeError:  # Out of threads. The next look tries again.
                services.post(done)

    def cancel(self) -> None:
        self._then = None
        self._timer.cancel()

    def _was_read(self, followed: FollowedAgent) -> None:
        followed.being_read = False
        self._unread.discard(followed)
        if not self._unread:
            self._finish()

    def _finish(self) -> None:
        then = self._then
        self.cancel()
        if then is not None:
            then()
