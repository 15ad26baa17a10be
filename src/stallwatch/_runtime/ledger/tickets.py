"""The session lock among processes.

Each run or lease with a session takes a ticket in the store's line as it is submitted, and passes
this gate only once the ticket is first there. Each exchange with the store renews all the tickets.
A renewal counts from when it was sent, which is no later than the store counts it from, so this
process gives its sessions up before the store would hand them on.
"""

import asyncio
import time
from collections.abc import Callable
from math import inf
from typing import TYPE_CHECKING

from stallwatch._core.lifecycle import Reason
from stallwatch._core.messages import SESSION
from stallwatch._runtime.admission import Entrant
from stallwatch._runtime.ledger.pump import Faults, Pump
from stallwatch._store import Leases, News, Reply, Ticket

if TYPE_CHECKING:
    from stallwatch._runtime.engine import Engine

POLL = 0.25
_EAGER_POLL = 0.01
_LONGEST_OUTAGE = 10.0
_ENDINGS = {"busy": Reason.BUSY, "requested": Reason.REQUESTED, "superseded": Reason.SUPERSEDED}


class Claim:
    """An entrant's ticket, and the gate at which it waits for that to be granted."""

    name = SESSION

    def __init__(self, tickets: "Tickets", ticket: Ticket, entrant: Entrant) -> None:
        self.ticket = ticket
        self.entrant = entrant
        self.token: int | None = None
        self.asked = time.monotonic()
        self.answered = self.passed = False
        self._tickets = tickets

    @property
    def is_valid(self) -> bool:
        """Whether no other process can have the session yet."""
        return time.monotonic() < self._tickets.renewed + self._tickets.ttl

    def enter(self, entrant: Entrant) -> bool:
        self.passed = self._tickets.arrive(self)
        return self.passed

    def leave(self, entrant: Entrant) -> None:
        self._tickets.leave(self)


class Renewal:
    """The gate that holds a run back if its session was granted earlier, and may be lost since."""

    name = SESSION

    def __init__(self, is_fresh: Callable[[], bool]) -> None:
        self._is_fresh = is_fresh
        self._waiting: dict[Entrant, None] = {}

    def enter(self, entrant: Entrant) -> bool:
        if self._is_fresh():
            return True
        self._waiting[entrant] = None
        return False

    def leave(self, entrant: Entrant) -> None:
        self._waiting.pop(entrant, None)

    def let_through(self) -> None:
        for entrant in list(self._waiting):
            if self._is_fresh():
                self.leave(entrant)
                entrant.proceed()


class Tickets:
    def __init__(self, engine: "Engine", leases: Leases, owner: str, faults: Faults) -> None:
        self.ttl = engine.settings.lease_timeout
        self.renewed = -inf
        self.claims: dict[str, Claim] = {}
        """In the order of their places."""
        self.cancels: set[asyncio.Task[list[str]]] = set()
        self.renewal = Renewal(self._is_fresh)
        self.pump = Pump(self._exchange, faults)
        self.used = False
        self._engine, self._leases, self._owner = engine, leases, owner
        # What is left of the time to live is for the runs to stop in.
        self._good_for = self.ttl - min(engine.settings.stop_budget, self.ttl / 2)
        self._last: Reply | None = None
        self._joining: dict[str, Ticket] = {}
        self._leaving: dict[str, None] = {}
        self._at_gate: dict[Claim, None] = {}
        self._stirred = 0.0
        self._watchdog: asyncio.TimerHandle | None = None

    def join(self, entrant: Entrant, ticket: Ticket) -> Claim:
        claim = self.claims[ticket.id] = Claim(self, ticket, entrant)
        self._joining[ticket.id] = ticket
        self.used = True
        self._send(until=lambda: claim.answered)
        return claim

    def arrive(self, claim: Claim) -> bool:
        if claim.token is not None and self._is_fresh():
            return True
        self._at_gate[claim], self._stirred = None, time.monotonic()
        return False

    def leave(self, claim: Claim) -> None:
        key = claim.ticket.id
        if self.claims.pop(key, None) is None:
            return
        self._joining.pop(key, None)
        self._at_gate.pop(claim, None)
        self._leaving[key] = None
        self._send(until=lambda: key not in self._leaving)
        if not self.claims:
            self._watch(None)

    def _send(self, until: Callable[[], bool]) -> None:
        self.pump.kick()
        self._engine.clock.expect(lambda: until() or self.pump.failing, patience=2.0)

    async def _exchange(self) -> float | None:
        if not (self.claims or self._leaving):
            return None
        leave, join = list(self._leaving), list(self._joining.values())
        # Or a cancel could hit a ticket taken after it, or come too late for the next in line.
        if self.cancels:
            await asyncio.wait(self.cancels)
        sent = time.monotonic()
        try:
            reply = await self._leases.exchange(self._owner, self.ttl, self._last, leave, join)
        except Exception:
            if self.pump.failing:  # A first failure may only mean that this process was frozen.
                self._turn_away()
            raise
        for ticket_id in leave:
            del self._leaving[ticket_id]
        for ticket in join:
            self._joining.pop(ticket.id, None)
        last, self._last, self.renewed = self._last, reply, sent
        if last is not None and last.generation != reply.generation:
            self._start_over({ticket.id for ticket in join})
        for news in reply.news:
            self._hear(news)
        self._let_through()
        if not self.claims:
            return None
        self._watch(self._worry, sent + self._good_for / 2)
        # A session that has just changed hands is likely to again, so look sooner.
        eager = max((sent - self._stirred) / 10, _EAGER_POLL) if self._at_gate else inf
        return min(eager, POLL, self.ttl / 10)

    def _hear(self, news: News) -> None:
        if (claim := self.claims.get(news.ticket)) is None:
            return
        claim.answered = True
        if news.kind == "granted":
            claim.token = news.token
        elif news.kind == "waiting":
            claim.entrant.wait_elsewhere()
        else:
            claim.entrant.end(_ENDINGS[news.kind])

    def _let_through(self) -> None:
        for claim in list(self._at_gate):
            if claim.token is not None and claim in self._at_gate and self._is_fresh():
                del self._at_gate[claim]
                claim.passed = True
                claim.entrant.proceed()
        self.renewal.let_through()

    def _start_over(self, kept: set[str]) -> None:
        """The store has dropped this owner's tickets. Those that were not in use queue again."""
        lost = [c for key, c in self.claims.items() if key not in kept and key not in self._joining]
        again = {}
        for claim in lost:
            claim.token = None
            if not claim.passed:
                ticket = claim.ticket
                again[ticket.id] = Ticket(ticket.id, ticket.session, "queue", ticket.is_lock)
        # A newer ticket must not be ahead in the store of one that is ahead of it here.
        sessions = {ticket.session for ticket in again.values()}
        for key, claim in self.claims.items():
            if key in kept and claim.ticket.session in sessions:
                again |= self._retake(claim)
        self.claims = {claim.ticket.id: claim for claim in self.claims.values()}
        self._joining = again | self._joining
        self._evict(lost)
        self.pump.kick()

    def _retake(self, claim: Claim) -> dict[str, Ticket]:
        old = claim.ticket
        claim.ticket = Ticket(f"{old.id}+", old.session, "queue", old.is_lock)
        self._leaving[old.id] = None
        return {claim.ticket.id: claim.ticket}

    def _turn_away(self) -> None:
        """With no queue limit, an outage would keep a run waiting without bound."""
        since = time.monotonic() - min(self.ttl, _LONGEST_OUTAGE)
        for claim in reversed(list(self.claims.values())):
            unlimited = claim.entrant.plan.limits.queue_timeout is None
            if unlimited and not claim.passed and max(claim.asked, self.renewed) <= since:
                claim.entrant.end(Reason.OVERLOADED)

    def _is_fresh(self) -> bool:
        return time.monotonic() < self.renewed + self._good_for

    def _watch(self, callback: Callable[[], None] | None, when: float = 0.0) -> None:
        if self._watchdog is not None:
            self._watchdog.cancel()
        delay = when - time.monotonic()
        self._watchdog = callback and self._engine.loop.call_later(delay, callback)

    def _worry(self) -> None:
        # After a suspension this comes late. The store keeps the tickets of an owner that nobody
        # waited for, so it is given a moment to say so.
        chance = time.monotonic() + min(self._good_for / 2, 1.0)
        self._watch(self._lapse, max(self.renewed + self._good_for, chance))

    def _lapse(self) -> None:
        self._evict(list(self.claims.values()))

    def _evict(self, claims: list[Claim]) -> None:
        for claim in claims:
            if claim.passed:
                claim.entrant.end(Reason.EVICTED)
