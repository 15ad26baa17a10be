"""Taking turns: a run or a lease passes its gates in order, and holds them until it leaves.

All of this belongs to the loop.
"""

from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Callable
from math import inf
from typing import TYPE_CHECKING, Literal, Protocol

from stallwatch._core.deadlines import Deadline
from stallwatch._core.lifecycle import Reason
from stallwatch._core.limits import Plan
from stallwatch._core.messages import SESSION
from stallwatch._system.clock import Timer

if TYPE_CHECKING:
    from stallwatch._runtime.engine import Engine
    from stallwatch._runtime.ledger.journal import Entry
    from stallwatch._runtime.ledger.tickets import Claim

IfBusy = Literal["queue", "reject", "replace"]


class Gate(Protocol):
    @property
    def name(self) -> str:
        """What waiting here is called in messages."""

    def enter(self, entrant: "Entrant") -> bool:
        """True if it may pass now. Otherwise `entrant.proceed()` is called when it may."""

    def leave(self, entrant: "Entrant") -> None:
        """Give up the place, held or awaited."""


class Line:
    """A gate with a number of places, first in, first out."""

    __slots__ = ("_holders", "_on_empty", "_places", "_serving", "_waiting", "name")

    def __init__(self, name: str, places: int, on_empty: Callable[[], object] | None) -> None:
        self.name = name
        self._places = places
        self._on_empty = on_empty
        self._holders: dict[Entrant, None] = {}
        self._waiting: OrderedDict[Entrant, None] | None = None
        self._serving = False

    @property
    def is_full(self) -> bool:
        return len(self._holders) >= self._places or bool(self._waiting)

    @property
    def holders(self) -> list["Entrant"]:
        return list(self._holders)

    @property
    def waiting(self) -> list["Entrant"]:
        return list(self._waiting or ())

    def enter(self, entrant: "Entrant") -> bool:
        if not self.is_full:
            self._holders[entrant] = None
            return True
        if self._waiting is None:
            self._waiting = OrderedDict()
        self._waiting[entrant] = None
        return False

    def leave(self, entrant: "Entrant") -> None:
        self._holders.pop(entrant, None)
        if self._waiting:
            self._waiting.pop(entrant, None)
        if self._serving:  # An entrant that ends as it is served must not recurse into the next.
            return
        self._serving = True
        try:
            while self._waiting and len(self._holders) < self._places:
                first, _ = self._waiting.popitem(last=False)
                self._holders[first] = None
                first.proceed()
        finally:
            self._serving = False
        if not self._holders and self._on_empty is not None:
            self._on_empty()

    def clear(self, reason: Reason) -> bool:
        """End everything here, the last first so that none starts. True if any was still going."""
        ended = [entrant.end(reason) for entrant in reversed(self.holders + self.waiting)]
        return any(ended)


class Entrant(ABC):
    """A run or a lease."""

    __slots__ = (
        "_announced",
        "_entered",
        "_gates",
        "_timer",
        "claim",
        "created",
        "engine",
        "entry",
        "plan",
        "session",
        "verdict",
    )

    is_lock = False

    def __init__(self, engine: "Engine", plan: Plan, session: str | None) -> None:
        self.engine = engine
        self.plan = plan
        self.session = session
        self.created = engine.clock.now()
        self.verdict: Deadline | None = None
        self.claim: Claim | None = None
        self.entry: Entry | None = None
        self._announced = False
        self._gates: tuple[Gate, ...] = ()
        self._entered = 0
        self._timer: Timer | None = None  # The queue limit, and after admission the next look.

    @abstractmethod
    def end(self, reason: Reason, verdict: Deadline | None = None) -> bool:
        """True only for the call that ended it."""

    @abstractmethod
    def _admitted(self) -> None: ...

    def _queued(self) -> None:  # noqa: B027
        """Called once, if it has to wait."""

    @property
    def takes_slot(self) -> bool:
        return False

    @property
    def waiting_for(self) -> str:
        gates = self._gates
        return gates[self._entered - 1].name if gates else SESSION

    def admit(self, gates: tuple[Gate, ...]) -> None:
        self._gates = gates
        if not gates:
            self._admitted()
        elif not self._pass_gates():
            self.engine.queued[self] = None
            self._set_timer(self._queue_deadline, self._expire)

    def wait_elsewhere(self) -> None:
        """The store says that another process is ahead in the session's line."""
        if self in self.engine.queued:
            self._announce()

    def proceed(self) -> None:
        """The gate that it waited at has let it through."""
        if self not in self.engine.queued:  # It has ended, and will leave once that is on record.
            return
        if self.engine.clock.now() >= self._queue_deadline:
            self._expire()
        else:
            self._pass_gates()

    @property
    def _queue_deadline(self) -> float:
        return self.created + (self.plan.limits.queue_timeout or inf)

    def _expire(self) -> None:
        at, limit = self._queue_deadline, self.plan.limits.queue_timeout
        assert limit is not None
        self.end(Reason.QUEUE, Deadline(at, Reason.QUEUE, limit, "queue_timeout", self.waiting_for))

    def _pass_gates(self) -> bool:
        while self._entered < len(self._gates):
            gate = self._gates[self._entered]
            self._entered += 1
            if not gate.enter(self):
                if isinstance(gate, Line):
                    self._announce()
                elif not self._announced:
                    self.engine.in_transit.add(self)
                return False
        self._leave_queue()
        self._admitted()
        return True

    def _announce(self) -> None:
        engine = self.engine
        if self in engine.in_transit:  # Only now is it known to need a place in the queue.
            engine.in_transit.remove(self)
            if engine.closed or engine.queue_length > (engine.settings.max_queued or inf):
                self.end(Reason.SHUTDOWN if engine.closed else Reason.OVERLOADED)
                return
        if not self._announced:
            self._announced = True
            self._queued()

    def _leave_queue(self) -> None:
        self.engine.queued.pop(self, None)
        self.engine.in_transit.discard(self)
        self._clear_timer()

    def _leave_gates(self) -> None:
        gates, self._gates = self._gates[: self._entered], ()
        if self.claim is not None:  # Taken at once, so even if its gate was never reached.
            self.claim.leave(self)
            self.claim = None
        for gate in reversed(gates):
            gate.leave(self)

    def _set_timer(self, when: float, callback: Callable[[], object]) -> None:
        self._clear_timer()
        if when != inf:
            self._timer = self.engine.clock.call_at(when, callback)

    def _clear_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
