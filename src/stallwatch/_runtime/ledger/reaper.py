"""Ending the runs whose owner cannot: one that is dead, or frozen over a silent `Command`.

A record is ended first, and only if its owner has not written it since it was read. So of several
reapers one acts, an owner that shows a sign of life wins, and one that thaws later finds the
verdict.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from stallwatch._core.lifecycle import Liveness
from stallwatch._runtime.ledger.journal import HEARTBEAT, PATIENCE
from stallwatch._runtime.ledger.owner import Place, here, identity, uptime
from stallwatch._runtime.ledger.record import (
    LOST,
    TIMEOUT,
    Details,
    SessionRecord,
    details_of,
    limits_of,
    run_record,
)
from stallwatch._store import Row, Store
from stallwatch._system import process_table
from stallwatch._system.log import log
from stallwatch._system.pool import ThreadPool
from stallwatch._workers.process.tree import stop_tree, tree_of

_FAR_SILENCE = 3600.0


async def reap(rows: list[Row], store: Store, pool: ThreadPool) -> list[SessionRecord]:
    reaper = _Reaper(store, pool)
    results = await asyncio.gather(*map(reaper.consider, rows), return_exceptions=True)
    for result in results:
        if isinstance(result, BaseException):
            raise result
    return [run_record(row) for row in results if isinstance(row, Row)]


class _Reaper:
    def __init__(self, store: Store, pool: ThreadPool) -> None:
        self._store = store
        self._pool = pool
        self._here = here()
        self._turn = asyncio.Semaphore(4)  # Thousands of rows must not be thousands of connections.

    async def consider(self, row: Row) -> Row | None:
        details = details_of(row)
        place, owner = Place(*details["place"]), identity(details["process"])
        if place != self._here:
            return await self._consider_far(row, place)
        if process_table.has_ended(owner):
            return await self._end(row, LOST, None, "its owner is dead", local=True)
        if "argv" not in details or not _is_overdue(details):
            return None
        entry = process_table.find(owner)
        if entry is None or not entry.frozen:
            # Not visibly stopped, so it may have just thawed, or the store may have been busy.
            # Its time to write counts from a moment when the store can be written.
            async with self._turn:
                await self._store.records.write([])
            await asyncio.sleep(details["period"] + PATIENCE)
        why = "its owner is frozen"
        return await self._end(row, TIMEOUT, details["due_reason"], why, local=True)

    async def _consider_far(self, row: Row, place: Place) -> Row | None:
        """Its pids mean nothing here, so only a long silence can show that its owner is gone."""
        details = details_of(row)
        if place.host == self._here.host and place.boot != self._here.boot:
            patience, why = 2 * HEARTBEAT, "its machine has restarted"
        else:
            allowed = max((details["due"] or 0.0) - details["written"], 0.0)
            patience, why = allowed + _FAR_SILENCE, "its owner elsewhere has long been silent"
        return await self._end(row, LOST, None, why, local=False) if row.age > patience else None

    async def _end(
        self, row: Row, state: str, reason: str | None, why: str, *, local: bool
    ) -> Row | None:
        known = local and "argv" not in details_of(row)
        liveness = Liveness.EXITED if known else Liveness.UNVERIFIABLE
        ended = replace(row, state=state, reason=reason, liveness=liveness.value)
        # No later scan looks at a record that has ended, so from the moment that this one may
        # have, the stop has to follow even if the caller is cancelled.
        async with self._turn:
            stopping = await asyncio.shield(self._claim(ended, why, local=local))
        if stopping is None:
            return None
        stopped = await asyncio.shield(stopping)
        async with self._turn:
            if stopped != ended:
                await self._store.records.write([stopped])
            if local and state == LOST:
                await self._store.leases.drop(row.owner)
        return stopped

    async def _claim(self, row: Row, why: str, *, local: bool) -> asyncio.Task[Row] | None:
        """End the record, and begin the stop. None if its owner or another reaper came first."""
        if not await self._store.records.finish(row, row.state, row.reason, row.liveness):
            return None
        return asyncio.create_task(self._stop_and_log(row, why, local=local))

    async def _stop_and_log(self, row: Row, why: str, *, local: bool) -> Row:
        details = details_of(row)
        if local and details.get("agent") and await self._in_thread(lambda: _stop(details)):
            row = replace(row, liveness=Liveness.EXITED.value)
        log(
            "warning",
            "reaped",
            run_id=row.run_id,
            session=row.session,
            state=row.state,
            reason=row.reason,
            why=why,
            liveness=row.liveness,
            owner_pid=details["process"][0],
            host=details["place"][0],
        )
        return row

    async def _in_thread(self, work: Callable[[], bool]) -> bool:
        loop, done, results = asyncio.get_running_loop(), asyncio.Event(), []

        def attempt() -> None:
            with suppress(OSError):
                results.append(work())

        def report() -> None:
            with suppress(RuntimeError):
                loop.call_soon_threadsafe(done.set)

        self._pool.submit(attempt, report)
        await done.wait()
        return any(results)


def _is_overdue(details: Details) -> bool:
    """Activity in the last period before its owner froze was never written, hence the margin."""
    due, period = details["due"], details["period"]
    return due is not None and uptime() > max(due + period, details["written"] + 3 * period)


def _stop(details: Details) -> bool:
    """The usual sequence, less the abort, for which only the owner has the pipe."""
    agent, keeper = details.get("agent"), details.get("keeper")
    assert agent is not None
    tree = tree_of(identity(agent), identity(keeper) if keeper else None)
    return stop_tree(tree, limits_of(details)) and tree.confirmed()
