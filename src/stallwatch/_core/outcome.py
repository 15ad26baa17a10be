"""What a gateway is handed: outcomes, events, and the exceptions that carry them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar, cast

from stallwatch._core.activity import Activity
from stallwatch._core.hedges import Winner
from stallwatch._core.lifecycle import Liveness, Reason, State

T_co = TypeVar("T_co", covariant=True)


@dataclass(frozen=True, eq=False, init=False)
class Outcome(Generic[T_co]):
    """How a run ended."""

    state: State
    reason: Reason | None
    liveness: Liveness
    run_id: str
    session: str | None
    elapsed: float
    """Seconds from the start of execution to the end of the stop; 0 if it never started."""
    error: BaseException | None
    """The agent's exception, whatever its type."""
    message: str
    """A few plain sentences for the chat; empty when `ok`."""
    activity: Activity = field(repr=False)
    """The tracker's snapshot when the final state was claimed."""
    stack: str = field(repr=False)
    """Where the agent was when it was interrupted; else empty."""
    left_running: tuple[str, ...] = field(repr=False)
    """The tasks, threads, jobs and processes that the turn started, and its stop left alone."""
    model_note: str = field(repr=False)
    """For the model's next turn: that this one was stopped, and in which tools. Empty when `ok`."""
    _returned: T_co | None = field(repr=False)
    _too_long: str = field(repr=False)

    def __init__(self, **fields: Any) -> None:
        object.__setattr__(self, "__dict__", fields)  # Far cheaper than a frozen dataclass's own.

    @property
    def ok(self) -> bool:
        """Whether the run completed."""
        return self.state is State.COMPLETED

    @property
    def value(self) -> T_co:
        """What the agent returned. Raises `RunError` unless `ok` and all of it was kept."""
        if not self.ok or self._too_long:
            raise RunError(self) from self.error
        return cast(T_co, self._returned)

    @property
    def partial(self) -> T_co | None:
        """What the agent of a run that did not complete still returned, if anything."""
        return None if self.ok else self._returned


class RunError(Exception):
    """`Outcome.value` was read, but the run did not complete, or its text was too long."""

    def __init__(self, outcome: Outcome[Any]) -> None:
        super().__init__(outcome)
        self.outcome = outcome

    def __str__(self) -> str:
        outcome = self.outcome
        why = outcome._too_long if outcome.ok else f"it ended as {outcome.state} ({outcome.reason})"
        return f"run {outcome.run_id} has no value: {why}"


class SessionBusy(Exception):
    """`Supervisor.lock` did not get the session. Its text is fit for the chat."""

    def __init__(self, message: str = "", reason: Reason = Reason.BUSY) -> None:
        super().__init__(message)
        self.reason = reason
        """What a run in its place would have ended with."""


@dataclass(frozen=True, slots=True)
class Event:
    """Something that happened to a run, or to a lease."""

    kind: str
    """queued, started, still_working, idle_warning, repeat_warning, waiting, resumed, stalled,
    hedged, would_time_out, finished, exited_late or evicted."""
    run_id: str | None
    """None for an event that is about a lease."""
    session: str | None
    activity: Activity
    message: str = ""
    """Text for the chat, where there is something to say."""
    outcome: Outcome[Any] | None = None
    """Set for `finished` and `exited_late`."""
    metadata: Mapping[str, Any] = field(default_factory=dict, compare=False)
    """What the gateway passed as the run's `metadata`."""
    parent_id: str | None = field(default=None, compare=False)
    """The `run_id` of its parent, for a child run."""
    reason: Reason | None = field(default=None, compare=False)
    """Set for `stalled` and `would_time_out`, and wherever the `outcome` has one."""
    stack: str = field(default="", repr=False, compare=False)
    """Where the agent was, for the same events. It is for operators, and not for the chat."""
    winner: Winner | None = field(default=None, compare=False)
    """For `hedged`: which request answered, "first", "second" or "neither"."""
