"""All that the rest of the runtime sees of the store."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import TYPE_CHECKING

from stallwatch._runtime.admission import Entrant, IfBusy
from stallwatch._runtime.ledger.journal import PATIENCE, Entry, Journal
from stallwatch._runtime.ledger.pump import Faults
from stallwatch._runtime.ledger.reaper import reap
from stallwatch._runtime.ledger.record import SessionRecord, details_of, limits_of, session_records
from stallwatch._runtime.ledger.tickets import POLL, Claim, Tickets
from stallwatch._store import ACTIVE, Row, Store, StoreError, Ticket
from stallwatch._system.log import log

if TYPE_CHECKING:
    from stallwatch._runtime.engine import Engine
    from stallwatch._runtime.runner import Runner


class Ledger:
    def __init__(self, engine: "Engine", store: Store) -> None:
        self._engine, self._store, self._owner = engine, store, engine.name
        faults = Faults()
        self._journal = Journal(engine, store.records, self._owner, faults)
        self._tickets = Tickets(engine, store.leases, self._owner, faults)
        self.renewal = self._tickets.renewal
        self._closing: asyncio.Task[None] | None = None
        self._last_resort = self._close_with_the_loop()
        with suppress(StopIteration):
            self._last_resort.asend(None).send(None)

    def claim(self, entrant: Entrant, session: str, if_busy: IfBusy) -> Claim:
        ticket = Ticket(
            f"{self._owner}:{next(self._engine.numbers)}", session, if_busy, entrant.is_lock
        )
        return self._tickets.join(entrant, ticket)

    def entry(self, runner: "Runner") -> Entry:
        return Entry(self._journal, runner)

    def close_run(self, runner: "Runner", then: Callable[[], None]) -> None:
        """Record a run's end, then free its session, then call back.

        So whoever has an outcome finds it in the store, and a successor's record follows it.
        """
        deadline, done = self._deadline(), False

        def finish() -> None:
            nonlocal done
            done = True
            then()

        def free_session() -> None:
            if runner.claim is None:
                finish()
            else:
                runner.claim.leave(runner)
                self._tickets.pump.flush(deadline, finish)

        if runner.entry is not None and runner.entry.opened:
            runner.entry.close()
            self._journal.pump.flush(deadline, free_session)
        else:
            free_session()
        self._engine.clock.expect(lambda: done, PATIENCE)

    async def tickets_sent(self) -> None:
        await self._tickets.pump.flushed(self._deadline())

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
        """False if they are still in line after the stop budget of the session's run."""
        loop, budget = self._engine.loop, self._engine.settings.stop_budget
        begun = loop.time()
        with suppress(StoreError):
            async with self._visit() as store:
                with suppress(StoreError):
                    row = await store.records.latest(session)
                    if row is not None and row.state == ACTIVE:
                        budget = limits_of(details_of(row)).stop_budget
                while not set(tickets).isdisjoint(await store.leases.line(session)):
                    if loop.time() > begun + POLL + budget:
                        return False
                    await asyncio.sleep(POLL / 10)
                return True
        return False

    async def latest(self, session: str) -> Row | None:
        """The record of the session's last run."""
        async with self._visit() as store:
            await self._catch_up(session)
            return await store.records.latest(session)

    async def records(self, session: str | None = None) -> list[SessionRecord]:
        """That session's record if it has one, or else every session's."""
        async with self._visit() as store:
            await self._catch_up(session)
            if session is None:
                rows = await store.records.overview()
            else:
                rows = [row] if (row := await store.records.latest(session)) else []
            return session_records(rows, await store.leases.held(session))

    async def reap(self) -> list[SessionRecord]:
        async with self._visit() as store:
            await self._catch_up(None)
            if (retention := self._engine.settings.record_retention) is not None:
                await store.records.prune(retention)
            return await reap(await store.records.active(), store, self._engine.pool)

    async def reap_one(self, row: Row) -> None:
        async with self._visit() as store:
            await reap([row], store, self._engine.pool)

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
        deadline = self._engine.loop.time() + patience
        await self._journal.pump.flushed(deadline)
        await self._tickets.pump.flushed(deadline)
        await asyncio.gather(self._journal.close(), self._tickets.pump.close())
        if self._tickets.used and not (self._tickets.claims or self._tickets.pump.failing):
            with suppress(StoreError, TimeoutError):
                async with asyncio.timeout_at(deadline):
                    await self._store.leases.drop(self._owner)
        await self._disconnect()

    async def _catch_up(self, session: str | None) -> None:
        """Let the store show this process's runs as they are now."""
        for entry in self._journal.active.values():
            if entry.runner.session == session:
                self._journal.mark(entry)
        await self.tickets_sent()
        await self._journal.pump.flushed(self._deadline())

    @asynccontextmanager
    async def _visit(self) -> AsyncIterator[Store]:
        """Records can be read after a shutdown too, and that must leave nothing open."""
        try:
            yield self._store
        finally:
            if self._closing is not None and self._closing.done():
                await self._disconnect()

    async def _disconnect(self) -> None:
        await asyncio.gather(self._store.records.close(), self._store.leases.close())

    def _deadline(self) -> float:
        return self._engine.loop.time() + PATIENCE
