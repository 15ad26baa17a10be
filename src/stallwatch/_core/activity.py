"""What is known about an agent at one moment."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from math import inf
from typing import Literal, NamedTuple

from stallwatch._core.english import ENGLISH


@dataclass(frozen=True)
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
    repeats: int = 0
    """How many steps in a row have equalled a recent one. 0 unless `repeat_limit` is on."""
    longest_silence: float = field(default=0.0, compare=False)
    """The longest time so far between two signs of life, without the silences that were allowed."""


def activity_of(**fields: object) -> Activity:
    """Give every field. Each run needs one, and this is far cheaper than a frozen `__init__`."""
    activity = object.__new__(Activity)
    object.__setattr__(activity, "__dict__", fields)
    return activity


class Repeats(NamedTuple):
    """The steps in a row that have equalled a recent one."""

    length: int = 0
    tools: tuple[str, ...] = ()
    streak: int = 0
    """Which of the run's streaks this is, since each gets one warning."""


class Wait(NamedTuple):
    """An open `waiting` span."""

    since: float
    limit: float | None
    description: str


class Quiet(NamedTuple):
    """A silence that a running tool or model call is allowed."""

    since: float
    seconds: float
    field: str | None = None
    """The setting that lists it. None if it is the span's own `quiet_for`."""


class StepLimit(NamedTuple):
    seconds: float
    field: str | None = None
    """The setting that would raise it. None if it is the span's own."""


class ModelNotes(NamedTuple):
    """The words that the model may get during a run."""

    repeating: str = ""
    late: str = ""
    late_at: float = inf
    """How long into the run `late` is due."""
    tool_stopped: str = ENGLISH["note_tool_stopped"]
    turn_stopped: str = ENGLISH["note_stopped"]


class ScopeLimits(NamedTuple):
    """What a run's journal needs to know of its limits. These are plain values, with no model."""

    first_token: StepLimit | None = None
    call_idle: StepLimit | None = None
    tool_idle: StepLimit | None = None
    idle_timeout: float = inf
    hedge_after: float | None = None
    only_observes: bool = False
    notes: ModelNotes = ModelNotes()
    quiet_tools: Mapping[str, float] | None = None
    quiet_models: Mapping[str, float] | None = None
    hidden_quiet_for: float | None = None
    """The silence that hidden work is allowed, unless `quiet_tools` names it."""
    max_iterations: int | None = None
    repeat_limit: int | None = None
    repeat_exempt: tuple[str, ...] = ()
    shortest_silence: float = inf
    """The least of the run's limits on silence."""
    first_look: float = inf
    """After progress, nothing but the limit of a step or a wait falls due sooner than this."""


class StepReading(NamedTuple):
    """What the deadline of an open model call or tool depends on."""

    since: float
    """When its silence began."""
    limit: StepLimit | None
    """The one for its present phase."""
    shortest: float
    """The least that its limit can become."""
    is_paused: bool = False
    ran_away: bool = False
    """Whether it is a model call whose reply has begun to repeat itself."""
    scope: object = None
    """Which of the run's scopes it is."""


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
    repeated_tools: tuple[str, ...] = ()
    waits_for_a_pool: bool = False
    """Whether a job that it is waiting for has not begun, for want of a free thread."""
    awaited: Literal["model", "program", "host", "function", ""] = ""
    awaited_name: str = ""
    """These two say what it was waiting for, or where it was."""
    is_before_first_token: bool = False
    """Whether that is a model call to which `first_token_timeout` would apply."""


class Withheld(NamedTuple):
    """The verdicts that `observe_only` has told of, and not acted on."""

    at: float = -inf
    """When the last one was."""
    once: frozenset[str] = frozenset()
    """The reasons that are told only once, and have been."""
    streak: int = 0
    """The last streak of repeats that had its verdict."""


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
    steps: tuple[StepReading, ...] = ()
    repeats: Repeats = Repeats()
    withheld: Withheld = Withheld()
    unread_since: float | None = None
    """Since when a stream's oldest item has waited for its reader: infinite while there is no
    such item, and None for a run that is no stream."""
    run_id: str = ""
    extended_until: float = -inf
    """No limit runs out before then."""

    @property
    def awaits_progress(self) -> bool:
        """Whether no further verdict is told, as there has been no progress since the last."""
        return self.progress_at < self.withheld.at

    @property
    def silent_since(self) -> float:
        return max(self.alive_at, self.retry_at)

    @property
    def quiet_for(self) -> float:
        return max((quiet.seconds for quiet in self.quiet), default=0.0)
