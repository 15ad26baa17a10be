"""How the rest of stallwatch learns what happens to a run, without the run knowing of it."""

from collections.abc import Container, Mapping
from contextvars import Context
from typing import Any, NamedTuple, Protocol

from stallwatch._core.activity import Activity
from stallwatch._core.lifecycle import Liveness, State
from stallwatch._core.limits import Plan
from stallwatch._core.outcome import Outcome
from stallwatch._core.steps import Cut
from stallwatch._run.state import Ending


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


class Observer(Protocol):
    @property
    def kinds(self) -> Container[str]:
        """What it wants to hear of. Besides the kinds of `Event` there are `stopping`, when a final
        state has been claimed, and `went_wrong`, for any outcome but a clean completion.
        """

    def observe(self, kind: str, run: Snapshot, message: str) -> None:
        """Called on the loop in the middle of a change, so it must neither block nor raise."""
