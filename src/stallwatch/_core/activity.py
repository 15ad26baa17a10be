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
    quiet_for: float = 0.0
    """The longest silence that an open tool has announced."""
    waits: tuple[Wait, ...] = ()
    waited: float = 0.0
    """The seconds spent in waits that are over."""
    has_children: bool = False
