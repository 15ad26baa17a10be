"""What a run and its worker know of each other.

The run calls `start` once. As soon as it has a final state, whichever that is, it calls `stop`
once, and it builds the outcome when `stopped` is true. It may skip `stop` if that is true already.
Everything happens on the event loop unless it says otherwise, and nothing may block it.
"""

from abc import ABC, abstractmethod
from contextvars import Context
from typing import Any, NamedTuple, Protocol

from stallwatch._core.activity import Clues
from stallwatch._core.lifecycle import Liveness, Reason
from stallwatch._core.limits import Plan
from stallwatch._system.process_table import Identity
from stallwatch._system.services import Services
from stallwatch._tracking.journal import Journal


class Host(Protocol):
    """A run, as its worker and its other parts see it."""

    id: str
    plan: Plan
    services: Services
    journal: Journal
    context: Context
    """That of whoever started the run, with no current tracker: for the gateway's callbacks."""

    def finished(self, reason: Reason | None) -> None:
        """The agent has ended by itself: None if it completed, else `ERROR` or `EXITED`.

        Safe from any thread. A final state that the run has already stands.
        """

    def changed(self) -> None:
        """A part's `stopped` or `liveness` has changed. Call it for a late exit too."""


class ProgramFacts(NamedTuple):
    """What another process needs in order to stop an agent's program, or to run it again."""

    argv: tuple[str, ...]
    protocol: str
    cwd: str | None
    prompt: str | None
    agent_session_id: str | None
    agent: Identity | None
    keeper: Identity | None
    terminal: bool = False
    watch: tuple[str, ...] = ()


class Stoppable(ABC):
    """Something that has to end with a run."""

    __slots__ = ("liveness", "stopped")

    abandonable = False
    """Whether this cannot be forced, so that the run gives up on it after `interrupt_grace`."""

    def __init__(self) -> None:
        self.liveness = Liveness.LIVE
        self.stopped = False
        """The stop is over: the exit was seen, or waiting for it was given up."""

    @abstractmethod
    def stop(self) -> None:
        """Begin to stop. Unless `abandonable`, turn `stopped` true within the `stop_budget`."""

    def stop_without_loop(self) -> None:  # noqa: B027
        """Do what can be done from another thread while the loop is blocked. `stop` follows."""


class Worker(Stoppable):
    """One execution of an agent."""

    __slots__ = ("error", "value")

    handshake = False
    """Whether only `Tracker.ready` ends the run's `starting` state."""
    too_long = ""
    """Why `value` is not the whole answer, if it is not."""
    later_stack = ""
    """The rest of `stack`, if that has to come from another process. It is set by `stopped`."""

    def __init__(self) -> None:
        super().__init__()
        self.value: Any = None
        """The outcome's `value` if the run completed, else its `partial`."""
        self.error: BaseException | None = None

    @abstractmethod
    def start(self, host: Host, context: Context) -> None:
        """Begin to execute. `context` has the caller's variables and the run's tracker."""

    @abstractmethod
    def stack(self) -> str:
        """Where the agent is now. Called from any thread, before `stop`; quick, never raises."""

    def add_clues(self, clues: Clues) -> Clues:
        """With what the agent is waiting for, if only another process can see that."""
        return clues

    def runners(self) -> list[object]:
        """The agent's own task or thread, if it has one."""
        return []

    def is_heard_without_loop(self) -> bool:
        """Asked in a thread while the loop is blocked: whether the agent's silence is its own."""
        return False

    def program(self) -> ProgramFacts | None:
        """None unless the agent is a process of its own."""
        return None
