"""Who may go now, who must wait and who is turned away; and how all of them end at a shutdown."""

import asyncio
from collections.abc import Callable, Iterator
from math import inf
from typing import Protocol

from stallwatch._config import Settings
from stallwatch._core import messages
from stallwatch._core.lifecycle import Reason
from stallwatch._core.limits import Plan
from stallwatch._run.execution import Execution, execution_of
from stallwatch._sessions.line import Line
from stallwatch._sessions.lock import Locks, SessionLock
from stallwatch._sessions.turn import Record, Roster, Turn
from stallwatch._sessions.waiter import Gate, IfBusy, SharedPlace, Waiter, WaitingRoom
from stallwatch._system.callbacks import Callback
from stallwatch._system.clock import Timer
from stallwatch._system.services import Services
from stallwatch._tracking.tracker import NO_TRACKER, Tracker, current, is_shared


class SharedGates(Protocol):
    """The gates that a store adds."""

    @property
    def renewal(self) -> Gate: ...
    def is_store_down(self) -> bool: ...
    def take_place(self, waiter: Waiter, session: str, if_busy: IfBusy) -> SharedPlace: ...
    def record_for(self, turn: Turn) -> Record: ...


class Sessions:
    def __init__(
        self,
        services: Services,
        settings: Settings,
        on_event: Callback | None,
        shared: SharedGates | None,
    ) -> None:
        is_down = shared.is_store_down if shared else lambda: False
        self.room = WaitingRoom(services, settings.max_queued or inf, self._check_empty, is_down)
        self.roster, self.locks = Roster(), Locks(on_event)
        self.lines: dict[str, Line] = {}
        self._forget_line: Callable[[str], object] = lambda session: self.lines.pop(session, None)
        most = settings.max_concurrent
        self.slots = Line(messages.SLOT, most, None) if most else None
        self.empty = asyncio.Event()
        """Set once it is closed and no run or lock is left."""
        self._services, self._settings, self._shared = services, settings, shared
        self._drain_ends = inf
        self._drain_timer: Timer | None = None

    @property
    def is_accepting(self) -> bool:
        """Whether a run for a session that is free would be taken. Safe from any thread."""
        room, slots = self.room, self.slots
        if room.closed or self.roster.has_too_many_abandoned(self._settings.max_abandoned):
            return False
        return not (slots and slots.is_full and room.occupancy >= room.capacity)

    def admit_run(
        self,
        run: Execution,
        lock: SessionLock | None,
        parent: Tracker | None,
        if_busy: IfBusy,
    ) -> Turn:
        turn = Turn(self.room, self.roster, run)
        above = None if parent is None else execution_of(parent)
        run.parent_id = None if above is None else above.id
        if lock is not None and (lock.revoked or not lock.held):
            run.end(Reason.EVICTED)
        elif self.room.closed:
            run.end(Reason.CLOSED)
        elif parent and parent is not NO_TRACKER and (above is None or above.state.ending):
            run.end(Reason.PARENT)
        elif self.roster.live and self.roster.has_too_many_abandoned(self._settings.max_abandoned):
            run.end(Reason.OVERLOADED)
        else:
            turn.lock, turn.record = lock, self._shared.record_for(turn) if self._shared else None
            if above is not None:
                above.add_child(run)
            slots = self.slots if above is None else None
            self._admit(turn, run.session, lock.runs if lock else None, if_busy, slots, turn.record)
        return turn

    def admit_lock(self, plan: Plan, session: str, if_busy: IfBusy) -> SessionLock:
        lock = SessionLock(self.room, self.locks, plan, session)
        if self.room.closed:
            lock.end(Reason.CLOSED)
        else:
            self._admit(lock, session, None, if_busy, None, None)
        return lock

    def _admit(
        self,
        waiter: Waiter,
        session: str | None,
        lock_line: Line | None,
        if_busy: IfBusy,
        slots: Line | None,
        record: Record | None,
    ) -> None:
        """Reject it, or send it to its gates."""
        if session is None and slots is None and record is None:
            waiter.admitted()
            return
        line = lock_line or (None if session is None else self.lines.get(session))
        busy = line if line is not None and line.is_full else None
        if busy and if_busy == "reject":
            waiter.refuse(Reason.BUSY, busy.name)
            return
        if full := busy or (slots if slots and slots.is_full else None):
            replaced = len(busy.waiting) if busy and if_busy == "replace" else 0
            if self.room.occupancy - replaced >= self.room.capacity:
                waiter.refuse(Reason.OVERLOADED, full.name)
                return
        if busy and if_busy == "replace":
            busy.clear(Reason.SUPERSEDED)
        renewal = None
        if session is not None:
            line = lock_line or self._line_of(session)
            renewal = self._shared.renewal if self._shared else None
            if self._shared and lock_line is None:
                waiter.place = self._shared.take_place(waiter, session, if_busy)
        waiter.approach(tuple(filter(None, (line, waiter.place, slots, renewal, record))))

    def _line_of(self, session: str) -> Line:
        if (line := self.lines.get(session)) is None:
            line = self.lines[session] = Line(messages.SESSION, 1, self._forget_line, session)
        return line

    def holds_caller(self, session: str) -> bool:
        """Whether this is called in an unfinished run of that session, or in a child of one."""
        if is_shared(current()):  # The run need not be waiting for it.
            return False
        run = execution_of(current())
        while run is not None and run.services is self._services and run.outcome is None:
            if run.session == session:
                return True
            run = run.link.parent if run.link else None
        return False

    def refuse_deadlock(self, session: str, lock: SessionLock | None) -> None:
        if (line := self.lines.get(session)) is None:
            return
        if self.holds_caller(session):
            raise RuntimeError(
                f"session {session!r} is held by the run that this is called in, so waiting for it "
                "would never end; leave `session` out, and pass parent=current() for a child run"
            )
        task = asyncio.current_task()
        if not lock and any(each.task is task and not each.revoked for each in _locks_of(line)):
            raise RuntimeError(
                f"session {session!r} is locked by this task or thread, so waiting for it would "
                "never end; inside lock(), pass session=lease"
            )

    def cancel(self, session: str) -> tuple[bool, list[Execution | asyncio.Event]]:
        """End a session's runs and locks. Gives whether any ended, and what to wait for.

        That includes a holder's save, which could otherwise undo what the caller does next.
        """
        if (line := self.lines.get(session)) is None:
            return False, []
        runs, task = list(_runs_in(line)), asyncio.current_task()
        saves = [lock.ended for lock in _locks_of(line) if lock.task is not task]
        return line.clear(Reason.REQUESTED), [*runs, *saves]

    def close(self, drain: float) -> None:
        """Refuse new work, drop what has not begun, and cancel the rest after `drain`."""
        room, clock = self.room, self._services.clock
        room.closed = True
        for waiter in reversed(list(room.waiters)):
            if waiter.is_lock or waiter not in room.in_transit:
                waiter.end(Reason.SHUTDOWN)
        # A lock that has had a run drains too, so that its handler can save the result.
        for lock in list(self.locks.granted):
            if not lock.has_run or lock.task is asyncio.current_task():
                lock.end_when_idle(Reason.SHUTDOWN)
        if (ends := clock.now() + drain) < self._drain_ends:
            self._drain_ends = ends
            self._set_drain_timer(clock.call_at(ends, self._cancel_all) if drain else None)
        if not drain:
            self._cancel_all()
        self._check_empty()

    def _cancel_all(self) -> None:
        # Children go before their parents, so that every run gives the shutdown as its reason.
        for waiter in (*reversed(self.roster.unfinished.values()), *self.locks.granted):
            waiter.end(Reason.SHUTDOWN)

    def _check_empty(self) -> None:
        if self.room.closed and not self.roster.unfinished and not self.locks.granted:
            self._set_drain_timer(None)
            self._services.close()
            self.empty.set()

    def _set_drain_timer(self, timer: Timer | None) -> None:
        if self._drain_timer is not None:
            self._drain_timer.cancel()
        self._drain_timer = timer


def _locks_of(line: Line) -> list[SessionLock]:
    return [holder for holder in line.holders if isinstance(holder, SessionLock)]


def _runs_in(line: Line) -> Iterator[Execution]:
    for waiter in line.holders + line.waiting:
        if isinstance(waiter, SessionLock):
            yield from _runs_in(waiter.runs)
        elif isinstance(waiter, Turn):
            yield waiter.run
