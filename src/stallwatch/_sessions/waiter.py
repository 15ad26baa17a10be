"""Taking turns: a run or a lock passes its gates in order, and holds them until it leaves."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from math import inf
from typing import Literal, Protocol

from stallwatch._core.deadlines import Verdict, deadline_of
from stallwatch._core.lifecycle import Reason
from stallwatch._core.limits import Plan
from stallwatch._core.messages import SESSION, STORE
from stallwatch._system.clock import Timer
from stallwatch._system.services import Services

IfBusy = Literal["queue", "reject", "replace"]


class Gate(Protocol):
    is_queue: bool
    """Whether to wait here is to wait behind others, and not just for an answer from the store."""

    @property
    def name(self) -> str:
        """What waiting here is called in messages, as things stand."""

    def enter(self, waiter: "Waiter") -> bool:
        """True if it may pass now. Otherwise `waiter.proceed()` is called when it may."""

    def leave(self, waiter: "Waiter") -> None:
        """Give up the place, whether it is held, awaited or not yet reached."""


class SharedPlace(Gate, Protocol):
    """A place in the line that all processes share for a session."""

    token: int | None

    @property
    def is_valid(self) -> bool:
        """Whether no other process can have the session yet."""


@dataclass
class WaitingRoom:
    """The waiters of one supervisor that have not passed all their gates."""

    services: Services
    capacity: float
    on_departure: Callable[[], None]
    """Called whenever a waiter has given up its gates."""
    is_store_down: Callable[[], bool]
    closed: bool = False
    waiters: "dict[Waiter, None]" = field(default_factory=dict)
    in_transit: "set[Waiter]" = field(default_factory=set)
    """Those that wait for nothing but an answer from the store, and so take no room."""

    @property
    def occupancy(self) -> int:
        return len(self.waiters) - len(self.in_transit)


class Waiter(ABC):
    """A run's turn, or a lock."""

    __slots__ = ("_entered", "_gates", "_limit", "_queued", "created", "place", "plan", "room")

    is_lock = False

    def __init__(self, room: WaitingRoom, plan: Plan) -> None:
        self.room, self.plan = room, plan
        self.created = room.services.clock.now()
        self.place: SharedPlace | None = None
        self._gates: tuple[Gate, ...] = ()
        self._entered = 0
        self._queued = False
        self._limit: Timer | None = None

    @abstractmethod
    def end(self, reason: Reason, verdict: Verdict | None = None) -> bool:
        """True only for the call that ended it."""

    def revoke(self, reason: Reason) -> bool:
        """End it for a cancel or a replacement, which can wait a moment. True only once."""
        return self.end(reason)

    @abstractmethod
    def admitted(self) -> None:
        """It has passed its last gate."""

    def queued(self) -> None:  # noqa: B027
        """Called once, if it has to wait behind others."""

    @property
    def waiting_for(self) -> str:
        gates = self._gates
        return gates[self._entered - 1].name if gates else SESSION

    def refuse(self, reason: Reason, waiting_for: str) -> None:
        """Reject it for `reason`, unless all that it would have had to wait for is the store."""
        if waiting_for != STORE:
            self.end(reason)
            return
        now = self.room.services.clock.now()
        waited = round(now - self.created, 3)
        self.end(Reason.OVERLOADED, Verdict(now, Reason.OVERLOADED, waited, None, STORE))

    def approach(self, gates: tuple[Gate, ...]) -> None:
        self._gates = gates
        if not self._pass_gates():
            self.room.waiters[self] = None
            if (due := self._queue_deadline) != inf:
                self._limit = self.room.services.clock.call_at(due, self._expire)

    def wait_elsewhere(self) -> None:
        """The store says that another process is ahead in the session's line."""
        if self in self.room.waiters:
            self._join_queue()

    def proceed(self) -> None:
        """The gate that it waited at has let it through."""
        if self not in self.room.waiters:  # It has ended, and will leave once that is on record.
            return
        if self.room.services.clock.now() >= self._queue_deadline:
            self._expire()
        else:
            self._pass_gates()

    def stop_waiting(self) -> None:
        """It has ended. It quits its queue now, though with a store it leaves its gates later.

        Otherwise each of a burst of replacements would have to pass over all the earlier ones.
        """
        gate = self._gates[self._entered - 1] if self in self.room.waiters else None
        self._leave_room()
        if gate is not None and gate.is_queue:
            self._gates, self._entered = tuple(g for g in self._gates if g is not gate), 0
            gate.leave(self)

    def _leave_room(self) -> None:
        self.room.waiters.pop(self, None)
        self.room.in_transit.discard(self)
        if self._limit is not None:
            self._limit.cancel()
            self._limit = None

    def leave_gates(self) -> None:
        gates, self._gates, self.place = self._gates, (), None
        for gate in gates[::-1]:
            gate.leave(self)
        self.room.on_departure()

    @property
    def _queue_deadline(self) -> float:
        return max(self.created + (self.plan.limits.queue_timeout or inf), self.extended_until)

    @property
    def extended_until(self) -> float:
        return -inf

    def _expire(self) -> None:
        limits, due, clock = self.plan.limits, self._queue_deadline, self.room.services.clock
        if clock.now() >= self.extended_until:
            self.end(Reason.QUEUE, deadline_of(Reason.QUEUE, limits, due, self.waiting_for))
        elif due < inf:
            self._limit = clock.call_at(due, self._expire)

    def _pass_gates(self) -> bool:
        while self._entered < len(self._gates):
            gate = self._gates[self._entered]
            self._entered += 1
            if not gate.enter(self):
                if gate.is_queue:
                    self._join_queue()
                elif not self._queued:
                    self.room.in_transit.add(self)
                return False
        self._leave_room()
        self.admitted()
        return True

    def _join_queue(self) -> None:
        room = self.room
        if self in room.in_transit:  # Only now is it known to need room.
            room.in_transit.remove(self)
            if room.closed:
                self.end(Reason.SHUTDOWN)
                return
            if room.occupancy > room.capacity:
                self.refuse(Reason.OVERLOADED, self.waiting_for)
                return
        if not self._queued:
            self._queued = True
            self.queued()
