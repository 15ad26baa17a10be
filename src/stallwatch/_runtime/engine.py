"""What the runs and leases of one supervisor share, once it has an event loop."""

import asyncio
import itertools
import os
from collections.abc import Callable
from contextvars import Context
from functools import lru_cache, partial
from math import inf
from typing import TYPE_CHECKING, Any

from stallwatch._config import Settings, origins
from stallwatch._core import messages
from stallwatch._core.lifecycle import Liveness, Reason
from stallwatch._core.limits import CONFIRM_TIME, Limits, Plan, chosen
from stallwatch._runtime.admission import Entrant, IfBusy, Line
from stallwatch._runtime.events import Callback, Events
from stallwatch._store import Store
from stallwatch._system.clock import Clock, RealClock, Timer
from stallwatch._system.loop_monitor import NoPulse, Pulse
from stallwatch._system.pool import ThreadPool

if TYPE_CHECKING:
    from stallwatch._runtime.leases import Holder
    from stallwatch._runtime.ledger.ledger import Ledger
    from stallwatch._runtime.runner import Runner


class Engine:
    def __init__(
        self,
        settings: Settings,
        on_event: Callback | None,
        clock: Clock | None,
        store: Store | None,
    ) -> None:
        self.settings = settings
        self.loop = asyncio.get_running_loop()
        self.clock = clock or RealClock(self.loop)
        self.pulse = NoPulse(clock) if clock else Pulse(self.clock, self.loop)
        self.pool = ThreadPool()
        self.events = Events(self.loop, on_event)
        self.messages = messages.Messages(settings.retry_hint, settings.config_hint)
        self.blank_context = Context()

        # Dicts serve as ordered sets. A run is in `runs` until its outcome, and then in
        # `abandoned` for as long as something of it may be alive.
        self.runs: dict[Runner, None] = {}
        self.abandoned: dict[Runner, None] = {}
        self.holders: dict[Holder, None] = {}
        self.queued: dict[Entrant, None] = {}
        self.in_transit: set[Entrant] = set()
        """Those of `queued` that wait for nothing but an answer from the store."""
        self.sessions: dict[str, Line] = {}
        most = settings.max_concurrent
        self.slots = Line(messages.SLOT, most, None) if most else None

        self.closed = False
        self.quiet = asyncio.Event()
        """Set once it is closed and no run or lease is left."""
        self._drain_ends = inf
        self._drain_timer: Timer | None = None

        self.name = os.urandom(6).hex()
        self.numbers = itertools.count(1)
        self._plan = lru_cache(maxsize=256)(partial(_make_plan, settings))
        self.default_plan = self._plan((), False)
        self.ledger: Ledger | None = None
        if store is not None:
            from stallwatch._runtime.ledger import ledger

            self.ledger = ledger.Ledger(self, store)

    def plan(self, limits: Limits | None, handshake: bool) -> Plan:
        return self._plan(() if limits is None else tuple(chosen(limits).items()), handshake)

    def on_loop(self) -> bool:
        return asyncio._get_running_loop() is self.loop

    def post(self, callback: Callable[..., object], *args: object) -> bool:
        """Call back on the loop, from any thread. False if the loop is closed."""
        try:
            soon = self.loop.call_soon if self.on_loop() else self.loop.call_soon_threadsafe
            soon(callback, *args, context=self.blank_context)
        except RuntimeError:
            return False
        return True

    @property
    def queue_length(self) -> int:
        return len(self.queued) - len(self.in_transit)

    def too_many_abandoned(self) -> bool:
        """Only what is seen to be alive counts: an `unverifiable` run may stay so for good."""
        most = self.settings.max_abandoned or inf
        if len(self.abandoned) < most:
            return False
        return sum(runner.liveness is Liveness.LIVE for runner in self.abandoned) >= most

    def admit(self, entrant: Entrant, line: Line | None, if_busy: IfBusy) -> None:
        """Reject it, or send it to its gates. `line` is a lease's; else the session's is used."""
        name, slots = entrant.session, self.slots if entrant.takes_slot else None
        if name is None and slots is None and self.ledger is None:
            entrant.admit(())
            return
        turn = line or (None if name is None else self.sessions.get(name))
        busy = turn if turn is not None and turn.is_full else None
        if busy and if_busy == "reject":
            entrant.end(Reason.BUSY)
            return
        if (most := self.settings.max_queued) and (busy or (slots and slots.is_full)):
            replaced = len(busy.waiting) if busy and if_busy == "replace" else 0
            if self.queue_length - replaced >= most:
                entrant.end(Reason.OVERLOADED)
                return
        if busy and if_busy == "replace":
            busy.clear(Reason.SUPERSEDED)
        turn = None if name is None else line or self._session(name)
        renewal = None
        if self.ledger is not None and name is not None:
            renewal = self.ledger.renewal
            if line is None:
                entrant.claim = self.ledger.claim(entrant, name, if_busy)
        gates = (turn, entrant.claim, slots, renewal, entrant.entry)
        entrant.admit(tuple(filter(None, gates)))

    def _session(self, name: str) -> Line:
        if (line := self.sessions.get(name)) is None:
            forget = partial(self.sessions.pop, name, None)
            line = self.sessions[name] = Line(messages.SESSION, 1, forget)
        return line

    def close(self, drain: float) -> None:
        """Refuse new work, drop what has not begun, and cancel the rest after `drain`."""
        self.closed = True
        for entrant in reversed(list(self.queued)):
            if entrant.is_lock or entrant not in self.in_transit:
                entrant.end(Reason.SHUTDOWN)
        # A lease that has had a run drains too, so that its handler can save the result.
        for holder in list(self.holders):
            if not holder.has_run or holder.task is asyncio.current_task():
                holder.end_when_idle(Reason.SHUTDOWN)
        ends = self.clock.now() + drain
        if ends < self._drain_ends:
            self._drain_ends = ends
            self._set_drain_timer(self.clock.call_at(ends, self._cancel_all) if drain else None)
        if not drain:
            self._cancel_all()
        self.check_quiet()

    def check_quiet(self) -> None:
        if self.closed and not self.runs and not self.holders:
            self._set_drain_timer(None)
            self.pool.close()
            self.pulse.close()
            self.quiet.set()

    def _cancel_all(self) -> None:
        # Children go before their parents, so that every run gives the shutdown as its reason.
        for entrant in (*reversed(self.runs), *self.holders):
            entrant.end(Reason.SHUTDOWN)
        if self.runs and not isinstance(self.clock, RealClock):
            # A test that fails inside `async with` will never advance its clock past the grace.
            self._set_drain_timer(self.loop.call_later(CONFIRM_TIME, self._give_up))

    def _give_up(self) -> None:
        for runner in list(self.runs):
            runner.give_up()

    def _set_drain_timer(self, timer: Timer | None) -> None:
        if self._drain_timer is not None:
            self._drain_timer.cancel()
        self._drain_timer = timer


def _make_plan(settings: Settings, overrides: tuple[tuple[str, Any], ...], handshake: bool) -> Plan:
    return Plan(settings, origins(settings), dict(overrides), handshake=handshake)
