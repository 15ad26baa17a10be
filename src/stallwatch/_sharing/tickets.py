"""The session lock among processes.

Each run or lock with a session takes a ticket in the store's line as it is submitted, and passes
this gate only once the ticket is first there. Each exchange with the store renews all the tickets,
and the renewer stands in when an exchange is late.
"""

import asyncio
from collections.abc import Callable
from dataclasses import replace
from math import inf

from stallwatch._config import Settings
from stallwatch._core.lifecycle import Reason
from stallwatch._core.messages import SESSION, STORE
from stallwatch._sessions.waiter import Waiter
from stallwatch._sharing.batch_writer import BatchWriter, Outages
from stallwatch._sharing.renewer import Renewer
from stallwatch._sharing.term import Term
from stallwatch._store import Leases, News, StoreFull, Ticket
from stallwatch._system.clock import Clock
from stallwatch._system.patience import Patience
from stallwatch._system.process_table import Identity

POLL = 0.25
_EAGER_POLL = 0.01
_LONGEST_OUTAGE = 10.0
_SLOWEST_ANSWER = 1.0
_ENDINGS = {"busy": Reason.BUSY, "requested": Reason.REQUESTED, "superseded": Reason.SUPERSEDED}


class PlaceInLine:
    """A waiter's ticket, and the gate at which it waits for that to be granted."""

    is_queue = False

    def __init__(self, tickets: "Tickets", ticket: Ticket, waiter: Waiter) -> None:
        self.ticket = ticket
        self.waiter = waiter
        self.token: int | None = None
        self.asked = tickets.clock.now()
        self.passed = self.is_behind = False
        self.is_refused = False
        """The store has called the session busy, which may be only because its holder is dead."""
        self.has_asked_again = False
        self.owners_in_line: dict[str, Identity] | None = None
        """Those that the lookout watches for it, once it has found out who they are."""
        self._tickets = tickets

    @property
    def is_blocked(self) -> bool:
        return self.is_refused or (self.is_behind and self.token is None)

    @property
    def name(self) -> str:
        """The session is called busy only on the word of a store that still answers."""
        is_busy = self.is_behind and self.token is None and not self._tickets.is_store_down()
        return SESSION if is_busy else STORE

    @property
    def is_valid(self) -> bool:
        """Whether no other process can have the session yet."""
        return self._tickets.term.is_valid()

    def enter(self, waiter: Waiter) -> bool:
        self.passed = self._tickets.arrive(self)
        return self.passed

    def leave(self, waiter: Waiter) -> None:
        self._tickets.leave(self)


class Renewal:
    """The gate that holds a run back if its session was granted earlier, and may be lost since."""

    name, is_queue = STORE, False

    def __init__(self, is_fresh: Callable[[], bool]) -> None:
        self._is_fresh = is_fresh
        self._waiting: dict[Waiter, None] = {}

    def enter(self, waiter: Waiter) -> bool:
        if self._is_fresh():
            return True
        self._waiting[waiter] = None
        return False

    def leave(self, waiter: Waiter) -> None:
        self._waiting.pop(waiter, None)

    def let_through(self) -> None:
        for waiter in list(self._waiting):
            if self._is_fresh():
                self.leave(waiter)
                waiter.proceed()


class Tickets:
    def __init__(
        self, clock: Clock, settings: Settings, leases: Leases, owner: str, outages: Outages
    ) -> None:
        self.term = Term(clock, settings, self._lapse)
        self.renewer = Renewer(self.term, leases, owner, self._renewed)
        self.places: dict[str, PlaceInLine] = {}
        """In the order of their places."""
        self.cancels: set[asyncio.Task[list[str]]] = set()
        self.renewal = Renewal(self.term.is_fresh)
        self.writer = BatchWriter(clock, self._exchange, outages)
        self.used = False
        self.on_blocked: Callable[[], None] = lambda: None
        """Called after each exchange that leaves some waiter blocked by another process."""
        self.clock, self._leases, self._owner = clock, leases, owner
        self._longest_outage = min(self.term.ttl, _LONGEST_OUTAGE)
        self._joining: dict[str, Ticket] = {}
        self._leaving: dict[str, None] = {}
        self._at_gate: dict[PlaceInLine, None] = {}
        self._stirred = 0.0
        self._failed = False
        self._unanswered: Patience | None = None
        """Counts from the first exchange that the store has yet to answer."""

    def is_store_down(self) -> bool:
        return self._failed or self._has_waited(_SLOWEST_ANSWER)

    async def close(self) -> None:
        await asyncio.gather(self.writer.close(), self.renewer.close())
        self._stop_counting()

    def join(self, waiter: Waiter, ticket: Ticket) -> PlaceInLine:
        place = self.places[ticket.id] = PlaceInLine(self, ticket, waiter)
        self._joining[ticket.id] = ticket
        self.used = True
        self.writer.kick()
        return place

    def arrive(self, place: PlaceInLine) -> bool:
        if place.token is not None and self.term.is_fresh():
            return True
        self._at_gate[place], self._stirred = None, self.clock.now()
        return False

    def blocked(self) -> list[PlaceInLine]:
        return [place for place in self._at_gate if place.is_blocked]

    def ask_again_if_refused(self, place: PlaceInLine) -> None:
        """The store answers an id only once, so this takes a new one. That answer is final."""
        old = place.ticket
        if place.is_refused and old.id in self.places:
            place.is_refused, place.has_asked_again = False, True
            place.ticket = new = replace(old, id=f"{old.id}+")
            self.places[new.id] = self.places.pop(old.id)
            self._joining.pop(old.id, None)
            self._leaving[old.id], self._joining[new.id] = None, new
            self.writer.kick()

    def leave(self, place: PlaceInLine) -> None:
        key = place.ticket.id
        if self.places.pop(key, None) is None:
            return
        self._joining.pop(key, None)
        self._at_gate.pop(place, None)
        self._leaving[key] = None
        self.writer.kick()
        if not self.places:
            self.term.stop_watching()
            self.renewer.stop()

    async def _exchange(self) -> float | None:
        if not (self.places or self._leaving):
            return None
        leave, join = list(self._leaving), list(self._joining.values())
        # Or a cancel could hit a ticket taken after it, or come too late for the next in line.
        if self.cancels:
            await asyncio.wait(self.cancels)
        term, sent = self.term, self.clock.now()
        self._unanswered = self._unanswered or Patience(self._longest_outage)
        try:
            reply = await self._leases.exchange(self._owner, term.ttl, term.last, leave, join)
        except Exception as error:
            failed_before, self._failed = self._failed, True
            if isinstance(error, StoreFull):  # Without the newcomers, the next exchange may fit.
                for ticket in reversed(join):
                    if (place := self.places.get(ticket.id)) is not None:
                        place.waiter.refuse(Reason.OVERLOADED, STORE)
            if failed_before:  # A first failure may only mean that this process was frozen.
                self._turn_away()
            raise
        self._stop_counting()
        for ticket_id in leave:
            del self._leaving[ticket_id]
        for ticket in join:
            self._joining.pop(ticket.id, None)
        last, term.last, term.exchanged = term.last, reply, sent
        if last is not None and last.generation != reply.generation:
            self._start_over({ticket.id for ticket in join})
        for news in reply.news:
            self._hear(news)
        self._renewed()
        if not self.places:
            return None
        if self.blocked():
            self.on_blocked()
        # A session that has just changed hands is likely to again, so look sooner.
        eager = max((sent - self._stirred) / 10, _EAGER_POLL) if self._at_gate else inf
        return min(eager, POLL, term.ttl / 10)

    def _renewed(self) -> None:
        if self.places:
            self.term.watch()
            self.renewer.start()
            self._let_through()

    def _hear(self, news: News) -> None:
        if (place := self.places.get(news.ticket)) is None:
            return
        if news.kind == "granted":
            place.token = news.token
        elif news.kind == "waiting":
            place.is_behind = True
            place.waiter.wait_elsewhere()
        elif news.kind == "busy" and not place.has_asked_again:
            place.is_refused = True
        else:
            place.waiter.revoke(_ENDINGS[news.kind])

    def _let_through(self) -> None:
        for place in list(self._at_gate):
            if place.token is not None and place in self._at_gate and self.term.is_fresh():
                del self._at_gate[place]
                place.passed = True
                place.waiter.proceed()
        self.renewal.let_through()

    def _start_over(self, kept: set[str]) -> None:
        """The store has dropped this owner's tickets. Those that were not in use queue again."""
        lost = [c for key, c in self.places.items() if key not in kept and key not in self._joining]
        again = {}
        for place in lost:
            place.token, place.is_behind, place.owners_in_line = None, False, None
            if not (place.passed or place.is_refused):
                ticket = place.ticket
                again[ticket.id] = Ticket(ticket.id, ticket.session, "queue", ticket.is_lock)
        # A newer ticket must not be ahead in the store of one that is ahead of it here.
        sessions = {ticket.session for ticket in again.values()}
        for key, place in self.places.items():
            # One that has asked again is first here, however new its ticket is.
            if key in kept and place.ticket.session in sessions and not place.has_asked_again:
                again |= self._retake(place)
        self.places = {place.ticket.id: place for place in self.places.values()}
        self._joining = again | self._joining
        self._evict(lost)
        self.writer.kick()

    def _retake(self, place: PlaceInLine) -> dict[str, Ticket]:
        old = place.ticket
        place.ticket = Ticket(f"{old.id}+", old.session, "queue", old.is_lock)
        self._leaving[old.id] = None
        return {place.ticket.id: place.ticket}

    def _turn_away(self) -> None:
        """With no queue limit, an outage would keep a run waiting without bound."""
        if not self._has_waited(self._longest_outage):
            return
        since = self.clock.now() - self._longest_outage
        for place in reversed(list(self.places.values())):
            unlimited = place.waiter.plan.limits.queue_timeout is None
            if unlimited and not place.passed and place.asked <= since:
                place.waiter.refuse(Reason.OVERLOADED, STORE)

    def _has_waited(self, seconds: float) -> bool:
        return self._unanswered is not None and self._unanswered.counted >= seconds

    def _stop_counting(self) -> None:
        if self._unanswered is not None:
            self._unanswered.cancel()
        self._unanswered, self._failed = None, False

    def _lapse(self) -> None:
        self._evict(list(self.places.values()))

    def _evict(self, places: list[PlaceInLine]) -> None:
        for place in places:
            if place.passed:
                place.waiter.end(Reason.EVICTED)
