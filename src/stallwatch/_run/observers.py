"""How the rest of stallwatch learns what happens to a run, without the run knowing of it."""

from collections.abc import Mapping
from contextvars import Context
from functools import cache
from typing import Any, NamedTuple, Protocol

from stallwatch._core.activity import Activity
from stallwatch._core.lifecycle import Liveness, State
from stallwatch._core.limits import Plan
from stallwatch._core.outcome import Outcome
from stallwatch._core.steps import Cut
from stallwatch._run.state import Ending, RunState
from stallwatch._workers.base import Host


class Snapshot(NamedTuple):
    """A run at one moment."""

    id: str
    session: str | None
    plan: Plan
    context: Context
    metadata: Mapping[str, Any]
    parent_id: str | None
    state: State
    liveness: Liveness
    activity: Activity
    started: float | None
    ending: Ending | None
    stopped: float | None
    """When its stop was over. Like `started`, it is on the supervisor's clock."""
    outcome: Outcome[Any] | None
    cut: Cut | None = None
    """Set for `stalled` and `would_time_out`."""

    @property
    def longest_without_progress(self) -> float | None:
        return self.ending and self.ending.longest_without_progress


class Announcing(Host, Protocol):
    """A run, to those of its parts that have something to tell."""

    state: RunState

    def announce(self, kind: str, message: str = "") -> None: ...
    def announce_soon(self, kind: str, message: str = "", cut: Cut | None = None) -> None: ...


class Observer(Protocol):
    @property
    def kinds(self) -> frozenset[str]:
        """What it wants to hear of. Besides the kinds of `Event` there are `stopping`, when a final
        state has been claimed, and `went_wrong`, for any outcome but a clean completion.
        """

    def observe(self, kind: str, run: Snapshot, message: str) -> None:
        """Called on the loop in the middle of a change, so it must neither block nor raise."""


class Observers:
    """Several as one. It never changes, so runs share it."""

    __slots__ = ("_each", "kinds")

    def __init__(self, *each: Observer) -> None:
        self._each = each
        self.kinds = _union(*(observer.kinds for observer in each))

    def plus(self, observer: Observer) -> "Observers":
        return Observers(*self._each, observer)

    def observe(self, kind: str, run: Snapshot, message: str) -> None:
        for observer in self._each:
            if kind in observer.kinds:
                observer.observe(kind, run, message)


@cache
def _union(*kinds: frozenset[str]) -> frozenset[str]:
    return frozenset().union(*kinds)


NOBODY = Observers()
