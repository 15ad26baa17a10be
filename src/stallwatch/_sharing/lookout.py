"""Noticing dead owners without being asked: those in a waiter's way at once, the rest by sweeps.

It is only ever a short cut. Whatever it misses or fails at is still put right by the expiry of a
lease or by `reap`, so it keeps quiet about a store that fails, and in doubt it leaves an owner be.
A frozen owner may yet thaw, and is left to a reaper that someone has asked for.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial

from stallwatch._sharing.batch_writer import BatchWriter, Outages
from stallwatch._sharing.owners import (
    all_have_ended,
    is_local,
    is_surely_dead,
    process_of,
    read_ticket,
)
from stallwatch._sharing.reaper import reap
from stallwatch._sharing.record import HEARTBEAT
from stallwatch._sharing.tickets import Tickets
from stallwatch._store import ACTIVE, Row, Store
from stallwatch._store.codec import UNREADABLE
from stallwatch._system.clock import Timer
from stallwatch._system.process_table import Identity
from stallwatch._system.services import Services

_FIRST_SWEEP = 1.0
"""Late enough that a gateway which calls `reap` as it starts is the one to get the records."""
_SWEEP_EVERY = 60.0

_quietly = partial(suppress, OSError, *UNREADABLE)


class Lookout:
    def __init__(
        self, services: Services, store: Store, tickets: Tickets, owner: str, outages: Outages
    ) -> None:
        self._services, self._store, self._tickets, self._owner = services, store, tickets, owner
        clock = services.real_clock
        self.for_waiters = BatchWriter(clock, self._look_for_waiters, outages)
        self._sweeper = BatchWriter(clock, self._sweep, outages)
        self._next_sweep: Timer | None = clock.call_later(_FIRST_SWEEP, self._sweeper.kick)
        tickets.on_blocked = self.for_waiters.kick

    def put_off_sweep(self) -> None:
        if self._next_sweep is not None:
            self._next_sweep.cancel()
            clock = self._services.real_clock
            self._next_sweep = clock.call_later(_SWEEP_EVERY, self._sweeper.kick)

    def stop_sweeping(self) -> None:
        if self._next_sweep is not None:
            self._next_sweep.cancel()
        self._next_sweep = None

    async def close(self) -> None:
        self.stop_sweeping()
        await asyncio.gather(self._sweeper.close(), self.for_waiters.close())

    async def free(self, session: str) -> None:
        """Take the dead out of a session's line."""
        with _quietly():
            await self._drop_dead(session, await self._owners_in_line(session), is_surely_dead)

    async def reap_if_dead(self, row: Row) -> bool:
        """Whether the record may have changed."""
        with _quietly():
            if is_local(row) and self._is_abandoned(row, is_surely_dead):
                await reap([row], self._store, self._services)
                return True
        return False

    async def _sweep(self) -> None:
        self.put_off_sweep()
        with _quietly():
            await self._reap_abandoned()

    async def _look_for_waiters(self) -> None:
        """Nobody can join a line ahead of a waiter, so the store is asked only once for each."""
        is_dead = cache(is_surely_dead)
        for place in self._tickets.blocked():
            session = place.ticket.session
            with _quietly():
                if place.is_blocked and place.owners_in_line is None:
                    place.owners_in_line = await self._owners_in_line(session)
                if place.is_blocked and place.owners_in_line:
                    await self._drop_dead(session, place.owners_in_line, is_dead)
            self._tickets.ask_again_if_refused(place)

    async def _owners_in_line(self, session: str) -> dict[str, Identity]:
        """The others that have a ticket for the session, if their processes can be seen here."""
        line = dict(map(read_ticket, await self._store.leases.line(session)))
        line.pop(self._owner, None)
        owners = {owner: process for owner, process in line.items() if process is not None}
        # The tickets of an earlier release name no process, but its records do.
        if len(owners) < len(line):
            row = await self._store.records.latest(session)
            if row is not None and row.owner in line and is_local(row):
                owners[row.owner] = process_of(row)
        return owners

    async def _drop_dead(
        self, session: str, owners: dict[str, Identity], is_dead: Callable[[Identity], bool]
    ) -> None:
        dead = [owner for owner, process in owners.items() if is_dead(process)]
        if not dead:
            return
        # Dropping an owner frees all its sessions, so all that it left running is stopped first.
        await self._reap_abandoned()
        row = await self._store.records.latest(session)
        for owner in dead:
            # Another reaper may have ended the record, and still be stopping the command.
            if row is None or row.owner != owner or all_have_ended(row):
                await self._store.leases.drop(owner)
                del owners[owner]
                self._tickets.writer.kick()

    async def _reap_abandoned(self) -> None:
        is_dead, rows = cache(is_surely_dead), []
        async for page in self._store.records.pages("active"):
            rows += [row for row in page if self._is_abandoned(row, is_dead)]
        await reap(rows, self._store, self._services)

    def _is_abandoned(self, row: Row, is_dead: Callable[[Identity], bool]) -> bool:
        """Of an owner elsewhere only its silence can be seen, and the reaper judges that."""
        if row.state != ACTIVE or row.owner == self._owner:
            return False
        return is_dead(process_of(row)) if is_local(row) else row.age > 2 * HEARTBEAT
