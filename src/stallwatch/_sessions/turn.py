"""A run's turn: it waits at the gates, launches the run, and holds them until the outcome."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

from stallwatch._core import messages
from stallwatch._core.deadlines import Verdict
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
    live: "dict[str, Turn]" = field(default_factory=dict)
    """Those of them that were seen to be alive. An `unverifiable` one may stay so for good."""
    running: int = 0
    """How many of the unfinished have started."""

    def runs(self) -> list[Execution]:
        """The unfinished ones. Safe from any thread."""
        return [turn.run for turn in list(self.unfinished.values())]

    def has_too_many_abandoned(self, most: int | None) -> bool:
        """Only what is seen to be alive counts. Safe from any thread."""
        return most is not None and len(self.live) >= most


class Turn(Waiter):
    """It is the run's `Launcher`."""

    __slots__ = ("_roster", "handle", "lock", "record", "run")

    def __init__(self, room: WaitingRoom, roster: Roster, run: Execution) -> None:
        super().__init__(room, run.plan)
        self.run, self._roster = run, roster
        self.lock: SessionLock | None = None
        self.record: Record | None = None
        self.handle: Any = None
        """The `Run` that the gateway was given, if it asked for one."""
        run.launcher = roster.unfinished[run.id] = self

    @property
    def extended_until(self) -> float:
        return self.run.journal.extended_until

    def end(self, reason: Reason, verdict: Verdict | None = None) -> bool:
        return self.run.end(reason, verdict)

    def queued(self) -> None:
        self.run.queued(messages.queued(self.plan.words, self.waiting_for))

    def admitted(self) -> None:
        lock = self.lock  # A run that cannot start has given it up by the time `launch` returns.
        self._roster.running += 1
        if not self.run.launch():
            self._roster.running -= 1
        elif lock is not None:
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
        self._roster.running -= run.state.started is not None
        if self._roster.unfinished.pop(run.id, None):
            self._roster.abandoned[run.id] = self
            self.lingers(run.liveness)
        self.leave_gates()

    def lingers(self, liveness: Liveness) -> None:
        if liveness is Liveness.LIVE:
            self._roster.live[self.run.id] = self
        else:
            self._roster.live.pop(self.run.id, None)

    def gone(self) -> None:
        self._roster.unfinished.pop(self.run.id, None)
        self._roster.abandoned.pop(self.run.id, None)
        self._roster.live.pop(self.run.id, None)
        self.handle = None
