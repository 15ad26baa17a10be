"""All that a supervisor does with its store."""

import asyncio
import itertools
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager, suppress

from stallwatch._config import Settings
from stallwatch._core.limits import Limits
from stallwatch._sessions.lock import time_to_save
from stallwatch._sessions.turn import Turn
from stallwatch._sessions.waiter import IfBusy, Waiter
from stallwatch._sharing.batch_writer import PATIENCE, Outages
from stallwatch._sharing.lookout import Lookout
from stallwatch._sharing.owners import ticket_prefix
from stallwatch._sharing.reaper import reap
from stallwatch._sharing.record import SessionRecord, details_of, limits_of, session_records
from stallwatch._sharing.recorder import Recorder
from stallwatch._sharing.run_record import RunRecord
from stallwatch._sharing.tickets import POLL, PlaceInLine, Tickets
from stallwatch._store import ACTIVE, Row, Store, StoreError, Ticket
from stallwatch._system.log import log
from stallwatch._system.services import Services


class Sharing:
    def __init__(self, services: Services, settings: Settings, store: Store, owner: str) -> None:
        self.store, self._services, self._settings, self._owner = store, services, settings, owner
        self._clock, self._outages = services.real_clock, Outages()
        retention = settings.record_retention
        self._recorder = Recorder(self._clock, store.records, owner, retention, self._outages)
        self._tickets = Tickets(self._clock, settings, store.leases, owner, self._outages)
        self.lookout = Lookout(services, store, self._tickets, owner, self._outages)
        self.writers = (self._recorder.writer, self._tickets.writer, self.lookout.for_waiters)
        self.renewal, self.is_store_down = self._tickets.renewal, self._tickets.is_store_down
        self._prefix, self._numbers = ticket_prefix(owner), itertools.count(1)
        self._closing: asyncio.Task[None] | None = None
        self._last_resort = self._close_with_the_loop()
        with suppress(StopIteration):
            self._last_resort.asend(None).send(None)

    @property
    def is_working(self) -> bool:
        return not self._outages.failing

    def take_place(self, waiter: Waiter, session: str, if_busy: IfBusy) -> PlaceInLine:
        ticket = Ticket(f"{self._prefix}{next(self._numbers)}", session, if_busy, waiter.is_lock)
        return self._tickets.join(waiter, ticket)

    def record_for(self, turn: Turn) -> RunRecord:
        return RunRecord(self._recorder, self._tickets, turn)

    async def check(self) -> None:
        """Raises `StoreError` unless both halves of the store can be written. Call it first."""
        await self.store.records.write([])
        await self.store.leases.drop(self._owner)

    async def tickets_sent(self) -> None:
        await self._tickets.writer.flushed(self._deadline())

    def cancel_elsewhere(self, session: str) -> "asyncio.Task[list[str]]":
        """Ask other processes to end what they have of a session. Gives the tickets to wait for.

        In a task, since the caller may be a run that has just cancelled itself.
        """
        request = asyncio.create_task(self._cancel(session), name="stallwatch-store")
        self._tickets.cancels.add(request)
        request.add_done_callback(self._tickets.cancels.discard)
        return request

    async def _cancel(self, session: str) -> list[str]:
        try:
            async with self._visit() as store:
                tickets = await store.leases.cancel(session)
        except StoreError as error:
            log("error", "cancel_not_sent", session=session, problem=str(error))
            return []
        return [ticket for ticket in tickets if not ticket.startswith(f"{self._owner}:")]

    async def wait_gone(self, session: str, tickets: list[str]) -> bool:
        """False if they are still in line when their runs should have stopped, and been saved."""
        begun = self._clock.now()
        limits: Limits = self._settings
        with suppress(StoreError):
            async with self._visit() as store:
                await self.lookout.free(session)
                with suppress(StoreError):
                    row = await store.records.latest(session)
                    if row is not None and row.state == ACTIVE:
                        limits = limits_of(details_of(row))
                is_locked = any(held.is_lock for held in await store.leases.held(session))
                budget = limits.stop_budget + (time_to_save(limits) if is_locked else 0)
                while not set(tickets).isdisjoint(await store.leases.line(session)):
                    if self._clock.now() > begun + POLL + budget:
                        return False
                    await self._clock.sleep(POLL / 10)
                return True
        return False

    async def record(self, session: str) -> SessionRecord | None:
        async with self._visit() as store:
            await self._catch_up(session)
            row = await store.records.latest(session)
            if row is not None and await self.lookout.reap_if_dead(row):
                row = await store.records.latest(session)
            rows = [] if row is None else [row]
            return next(iter(session_records(rows, await store.leases.held(session))), None)

    async def reap(self) -> list[SessionRecord]:
        self.lookout.put_off_sweep()
        async with self._visit() as store:
            await self._catch_up(None)
            await self._recorder.prune()
            return await reap(await store.records.active(), store, self._services)

    async def reap_one(self, row: Row) -> None:
        async with self._visit() as store:
            await reap([row], store, self._services)

    async def close(self, patience: float) -> None:
        if self._closing is None:
            self._closing = asyncio.create_task(self._close(patience))
            await self._last_resort.aclose()
        await asyncio.wait([self._closing], timeout=patience * 1.5)

    async def _close_with_the_loop(self) -> AsyncGenerator[None, None]:
        """For a supervisor that is never shut down.

        A loop finishes a suspended generator when that is collected, and last thing in
        `asyncio.run`, after the tasks whose cancellation gives the store more to do.
        """
        try:
            yield
        finally:
            if self._closing is None:
                self._closing = asyncio.create_task(self._close(PATIENCE))
                await self._closing

    async def _close(self, patience: float) -> None:
        deadline = self._clock.now() + patience
        self.lookout.stop_sweeping()
        await self._recorder.writer.flushed(deadline)
        await self._tickets.writer.flushed(deadline)
        await asyncio.gather(self._recorder.close(), self._tickets.close(), self.lookout.close())
        if self._tickets.used and not (self._tickets.places or self._tickets.writer.failing):
            with suppress(StoreError, TimeoutError):
                async with asyncio.timeout(deadline - self._clock.now()):
                    await self.store.leases.drop(self._owner)
        await self._disconnect()

    async def _catch_up(self, session: str | None) -> None:
        """Let the store show this process's runs as they are now."""
        for run_id, record in self._recorder.active.items():
            if record.session == session:
                self._recorder.put(run_id, record)
        await self.tickets_sent()
        await self._recorder.writer.flushed(self._deadline())

    @asynccontextmanager
    async def _visit(self) -> AsyncIterator[Store]:
        """Records can be read after a shutdown too, and that must leave nothing open."""
        try:
            yield self.store
        finally:
            if self._closing is not None and self._closing.done():
                await self._disconnect()

    async def _disconnect(self) -> None:
        await asyncio.gather(self.store.records.close(), self.store.leases.close())

    def _deadline(self) -> float:
        return self._clock.now() + PATIENCE
