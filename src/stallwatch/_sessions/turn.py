"""A run's turn: it waits at the gates, launches the run, and holds them until the outcome."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from stallwatch._core import messages
from stallwatch._core.deadlines import Deadline
from stallwatch._core.lifecycle import Liveness, Reason
from stallwatch._run.execution import Execution
from stallwatch._sessions.lock import SessionLock
from stallwatch._sessions.waiter import Gate, Waiter, WaitingRoom


class Record(Gate, Protocol):
    """A run's record in a store. It is the run's last gate, and has a say in its end."""

    def reviews(self, reason: Reason | None) -> bool:
        """As `Launcher.agent_finished`."""

    def write_end(self, then: Callable[[], None]) -> None: ...


@dataclass
class Roster:
    """The runs of one supervisor, by id."""

    unfinished: "dict[str, Turn]" = field(default_factory=dict)
    abandoned: "dict[str, Turn]" = field(default_factory=dict)
    """Those that have an outcome, for as long as something of them may be alive."""

    def runs(self) -> list[Execution]:
        """The unfinished ones. Safe from any thread."""
        return [turn.run for turn in list(self.unfinished.values())]

    def has_too_many_abandoned(self, most: int | None) -> bool:
        """Only what is seen to be alive counts: an `unverifiable` run may stay so for good."""
        if most is None or len(self.abandoned) < most:
            return False
        return sum(t.run.liveness is Liveness.LIVE for t in self.abandoned.values()) >= most


class Turn(Waiter):
    """It is the run's `Launcher`."""

    __slots__ = ("_roster", "handle", "lock", "metadata", "record", "run")

    def __init__(
        self, room: WaitingRoom, roster: Roster, run: Execution, metadata: Mapping[str, Any]
    ) -> None:
        super().__init__(room, run.plan)
        self.run, self.metadata, self._roster = run, metadata, roster
        self.lock: SessionLock | None = None
        self.record: Record | None = None
        self.handle: Any = None
        """The `Run` that the gateway was given, if it asked for one."""
        run.launcher = roster.unfinished[run.id] = self

    def end(self, reason: Reason, verdict: Deadline | None = None) -> bool:
        return self.run.end(reason, verdict)

    def queued(self) -> None:
        self.run.queued(messages.queued(self.plan.words, self.waiting_for))

    def admitted(self) -> None:
        lock = self.lock  # A run that cannot start has given it up by the time `launch` returns.
        if self.run.launch() and lock is not None:
            lock.has_run = True

    def agent_finished(self, reason: Reason | None) -> bool:
        return self.record is not None and self.record.reviews(reason)

    def stopped(self) -> None:
        if self.record is None:
            self.run.deliver()
        else:
            self.record.write_end(self.run.deliver)

    def delivered(self) -> None:
        run, lock, self.lock, self.record = self.run, self.lock, None, None
        if lock is not None and run.state.started is not None:
            lock.last_activity = run.activity.last_activity_desc or "ended a run"
        if self._roster.unfinished.pop(run.id, None):
            self._roster.abandoned[run.id] = self
        self.leave_gates()

    def gone(self) -> None:
        self._roster.unfinished.pop(self.run.id, None)
        self._roster.abandoned.pop(self.run.id, None)
        self.handle = None
