"""What is known about an agent at one moment."""

from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True, slots=True)
class Activity:
    """A snapshot of a run's tracker. Its text is the agent's own, and is not escaped."""

    seconds_since_activity: float = 0.0
    seconds_since_progress: float = 0.0
    last_activity_desc: str = ""
    current_tool: str | None = None
    """The oldest tool that is still open."""
    api_call_count: int = 0
    max_iterations: int | None = None
    trail: tuple[str, ...] = ()
    """The last few spans: the closed ones in the order they ended, then the open ones."""


class Wait(NamedTuple):
    """An open `waiting` span."""

    since: float
    limit: float | None
    description: str


class Reading(NamedTuple):
    """What deadlines depend on. Times are on the supervisor's clock."""

    started: float
    alive_at: float
    progress_at: float
    ready: bool = True
    quiet: tuple[tuple[float, float], ...] = ()
    """Each open tool that has announced a silence: when it was entered, and its `quiet_for`."""
    waits: tuple[Wait, ...] = ()
    waited: float = 0.0
    """The seconds spent in waits that are over."""
    has_children: bool = False

    @property
    def quiet_for(self) -> float:
        return max((seconds for _, seconds in self.quiet), default=0.0)
