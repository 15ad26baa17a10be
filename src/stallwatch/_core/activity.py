"""What is known about an agent at one moment."""

from dataclasses import dataclass
from math import inf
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


class Quiet(NamedTuple):
    """A silence that a running tool is allowed."""

    since: float
    seconds: float
    is_listed: bool = False
    """Whether `seconds` is for `quiet_tools` to set, and not the span's own `quiet_for`."""


class Clues(NamedTuple):
    """What can explain a timeout, beyond the `Activity`."""

    requested_tools: tuple[str, ...] = ()
    """Those that the model's last reply asked for, if there is no span to go by."""
    rate_limit: int | None = None
    """The HTTP status of the model's last reply, if that was a rate limit."""
    retried: bool = False
    """Whether a request has been sent since that reply."""
    reported_nothing: bool = False
    hidden_tool: str = ""
    """The name of work under way that its program shows nothing of."""


class Reading(NamedTuple):
    """What deadlines depend on. Times are on the supervisor's clock."""

    started: float
    alive_at: float
    progress_at: float
    ready: bool = True
    quiet: tuple[Quiet, ...] = ()
    waits: tuple[Wait, ...] = ()
    waited: float = 0.0
    """The seconds spent in waits that are over."""
    has_children: bool = False
    retry_at: float = -inf
    """The end of a wait that a rate limit asked for. Until then the agent is not idle."""
    clues: Clues = Clues()

    @property
    def silent_since(self) -> float:
        return max(self.alive_at, self.retry_at)

    @property
    def quiet_for(self) -> float:
        return max((quiet.seconds for quiet in self.quiet), default=0.0)
