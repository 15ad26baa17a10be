"""Making the child's reports again, on the run's own journal. Each kind has a method."""

from math import inf
from typing import Any

from stallwatch._tracking.journal import Journal
from stallwatch._tracking.scope import Kind, Scope
from stallwatch._tracking.sources import FollowedAgent, Seen


class Replay:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self.ready, self.answered, self.requested = (
            journal.ready,
            journal.answered,
            journal.requested,
        )
        self._scopes: dict[int, Scope] = {}
        self._followed: dict[int, tuple[_StandIn, FollowedAgent]] = {}

    @property
    def reason(self) -> str:
        """What the run has told its followed agents, on interrupting them."""
        told = (stand_in.reason for stand_in, _ in list(self._followed.values()))
        return next(filter(None, told), "Stop requested")

    def report(self, age: float, description: str, is_progress: bool) -> None:
        self._journal.report(description, None, is_progress, at=self._journal.now() - age)

    def open(
        self,
        key: int,
        kind: str,
        name: str,
        quiet_for: float | None,
        carries: int,
        caller: int,
        is_hidden: bool,
    ) -> None:
        carried = self._scopes.get(carries)
        scope = Scope(
            Kind(kind),
            name,
            quiet_for=quiet_for,
            carries=carried,
            caller=caller,
            is_hidden=is_hidden,
        )
        self._scopes[key] = scope
        self._journal.open(scope, None)

    def close(self, key: int, failed: bool) -> None:
        self._journal.close(self._scopes.pop(key), failed=failed)

    def followed(self, key: int, is_progress: bool, active: float, *rest: Any) -> None:
        """`active` is the moment of its last activity, counted from now."""
        journal = self._journal
        if key not in self._followed:
            stand_in = _StandIn(journal)
            self._followed[key] = stand_in, FollowedAgent(stand_in, "progress")
            if journal.owner is not None:
                journal.owner.follow(self._followed[key][1])
        stand_in, followed = self._followed[key]
        followed.is_progress = is_progress
        active_at = max(stand_in.seen.active_at, journal.now() + active)
        stand_in.seen = Seen(active_at, *rest)
        journal.summarised(followed, stand_in.seen)


class _StandIn:
    """For the run to follow, in place of an agent that is followed in the child."""

    def __init__(self, journal: Journal) -> None:
        self._now = journal.now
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
