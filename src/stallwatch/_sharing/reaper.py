"""Ending the runs whose owner cannot: one that is dead, or frozen over a silent `Command`.

A record is ended first, and only if its owner has not written it since it was read. So of several
reapers one acts, an owner that shows a sign of life wins, and one that thaws later finds the
verdict.
"""

import asyncio
import os
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from math import inf

from stallwatch._core.lifecycle import Liveness
from stallwatch._sharing.batch_writer import PATIENCE
from stallwatch._sharing.owners import Trouble, identity, is_local, trouble_with
from stallwatch._sharing.record import (
    HEARTBEAT,
    LOST,
    TIMEOUT,
    Details,
    SessionRecord,
    details_of,
    limits_of,
    reapable_at,
    session_record,
    with_files_unchanged,
)
from stallwatch._store import Row, Store
from stallwatch._system import machine
from stallwatch._system.file_changes import FileChanges
from stallwatch._system.log import log
from stallwatch._system.services import Services
from stallwatch._workers.process.tree import stop_tree, tree_of

_FAR_SILENCE = 3600.0
_LONGEST_SCAN = 10.0


async def reap(rows: list[Row], store: Store, services: Services) -> list[SessionRecord]:
    reaper = _Reaper(store, services)
    results = await asyncio.gather(*map(reaper.consider, rows), return_exceptions=True)
    ended = [row for row in results if isinstance(row, Row)]
    # Dropping an owner frees all its sessions, so it waits until all its commands have stopped.
    for owner in {row.owner for row in ended if row.state == LOST and is_local(row)}:
        await store.leases.drop(owner)
    for result in results:
        if isinstance(result, BaseException):
            raise result
    return [session_record(row) for row in ended]


class _Reaper:
    def __init__(self, store: Store, services: Services) -> None:
        self._store = store
        self._services = services
        self._turn = asyncio.Semaphore(4)  # Thousands of rows must not be thousands of connections.

    async def consider(self, row: Row) -> Row | None:
        if not is_local(row):
            return await self._consider_far(row)
        details, trouble = details_of(row), trouble_with(row)
        if trouble is Trouble.DEAD:
            return await self._end(row, LOST, None, "its owner is dead", local=True)
        if "argv" not in details:
            return None
        if (uptime := machine.now().uptime) <= reapable_at(details):
            details = with_files_unchanged(details)
            if uptime <= reapable_at(details) or not await self._files_are_unchanged(details):
                return None
        if trouble is not Trouble.FROZEN:
            # Not visibly stopped, so it may have just thawed, or the store may have been busy.
            # Its time to write counts from a moment when the store can be written.
            async with self._turn:
                await self._store.records.write([])
            await self._services.real_clock.sleep(details["period"] + PATIENCE)
        why = "its owner is frozen"
        return await self._end(row, TIMEOUT, details["due_reason"], why, local=True)

    async def _files_are_unchanged(self, details: Details) -> bool:
        """Whether a whole scan shows that no watched file has changed within the limit."""
        paths = [os.path.join(details["cwd"] or "", path) for path in details["watch"]]
        since = time.time() - details["due_unless_changed"][2]
        scan = FileChanges(paths, self._store.files, time.monotonic, since).scan()
        end = time.monotonic() + _LONGEST_SCAN
        with suppress(TimeoutError):
            async with asyncio.timeout(_LONGEST_SCAN):
                return await self._in_thread(
                    lambda: all(found == -inf and time.monotonic() < end for found in scan)
                )
        return False

    async def _consider_far(self, row: Row) -> Row | None:
        """Its pids mean nothing here, so only a long silence can show that its owner is gone."""
        details = details_of(row)
        place, here = machine.Place(*details["place"]), machine.here()
        if place.host == here.host and place.boot != here.boot:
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
        if stopped != ended:
            async with self._turn:
                await self._store.records.write([stopped])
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
        done, results = asyncio.Event(), []

        def attempt() -> None:
            with suppress(OSError):
                results.append(work())

        self._services.in_thread(attempt, done.set)
        await done.wait()
        return any(results)


def _stop(details: Details) -> bool:
    """The usual sequence, less the abort, for which only the owner has the pipe."""
    agent, keeper = details.get("agent"), details.get("keeper")
    assert agent is not None
    tree = tree_of(identity(agent), identity(keeper) if keeper else None)
    return stop_tree(tree, limits_of(details)) and tree.confirmed()
