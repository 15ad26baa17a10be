"""Making the child's reports again, on the run's own activity log. Each kind has a method."""

from math import inf
from typing import Any

from stallwatch._tracking.activity_log import ActivityLog
from stallwatch._tracking.followed import FollowedAgent, Seen
from stallwatch._tracking.replies import REMOTE_CALLER
from stallwatch._tracking.spans import Kind, Span


class Replay:
    def __init__(self, log: ActivityLog) -> None:
        self._log = log
        self._spans: dict[int, Span] = {}
        self._followed: dict[int, tuple[_StandIn, FollowedAgent]] = {}

    @property
    def reason(self) -> str:
        """What the run has told its followed agents, on interrupting them."""
        told = (stand_in.reason for stand_in, _ in list(self._followed.values()))
        return next(filter(None, told), "Stop requested")

    def progress(self, age: float, description: str) -> None:
        log = self._log
        log.note_progress(description, max(log.now() - age, log.progress[0]))

    def alive(self, age: float, description: str) -> None:
        log = self._log
        log.note_life(description, max(log.now() - age, log.alive[0]))

    def enter(
        self, key: int, kind: str, name: str, seconds: float | None, age: float | None
    ) -> None:
        span = self._spans[key] = Span(self._log, Kind(kind), name, seconds)
        span.raises_interrupted = False
        span.began = None if age is None else self._log.now() - age
        self._log.enter(span, None)

    def exit(self, key: int, failed: bool) -> None:
        self._spans.pop(key).close(failed=failed)

    def call(self, caller: int, method: str, args: tuple[object, ...]) -> None:
        token = REMOTE_CALLER.set(caller)
        try:
            getattr(self._log, method)(*args)
        finally:
            REMOTE_CALLER.reset(token)

    def followed(self, key: int, is_progress: bool, active: float, *rest: Any) -> None:
        """`active` is the moment of its last activity, counted from now."""
        log = self._log
        if key not in self._followed:
            stand_in = _StandIn(log)
            self._followed[key] = stand_in, FollowedAgent(stand_in, "progress")
            if log.sink is not None:
                log.sink.follow(self._followed[key][1])
        stand_in, followed = self._followed[key]
        followed.is_progress = is_progress
        active_at = max(stand_in.seen.active_at, log.now() + active)
        stand_in.seen = Seen(active_at, *rest)
        log.note_summary(followed, stand_in.seen)


class _StandIn:
    """For the run to follow, in place of an agent that is followed in the child."""

    def __init__(self, log: ActivityLog) -> None:
        self._now = log.now
        self.seen = Seen()
        self.reason = ""

    def get_activity_summary(self) -> dict[str, object]:
        seen = self.seen
        return {
            "seconds_since_activity": None
            if seen.active_at == -inf
            else self._now() - seen.active_at,
            "last_activity_desc": seen.description,
            "current_tool": seen.tool,
            "api_call_count": seen.api_call_count,
            "max_iterations": seen.max_iterations,
        }

    def interrupt(self, reason: str) -> None:
        self.reason = reason
