"""Writing the records of one supervisor's runs, in batches."""

import asyncio
from math import inf
from typing import Any, Protocol

from stallwatch._sharing.batch_writer import BatchWriter, Outages
from stallwatch._sharing.owners import this_process
from stallwatch._sharing.record import TIMEOUT
from stallwatch._store import Records, Row
from stallwatch._system import machine
from stallwatch._system.clock import Clock

_BATCH = 500
_MOST_UNWRITTEN = 10_000
_PRUNE_EVERY = 3600.0


class ActiveRecord(Protocol):
    session: str | None

    def row(self) -> Row: ...
    def overrule(self, reason: str | None) -> None: ...


class Recorder:
    def __init__(
        self, clock: Clock, records: Records, owner: str, retention: float | None, outages: Outages
    ) -> None:
        self.owner = owner
        process = this_process()
        self.identity: dict[str, Any] = {"place": list(machine.here()), "process": list(process)}
        self.active: dict[str, ActiveRecord] = {}
        self.writer = BatchWriter(clock, self._write, outages)
        self._clock, self._records, self._retention = clock, records, retention
        self._pruned = -inf
        self._pruner = BatchWriter(clock, self.prune, outages)
        self._unwritten: dict[str, ActiveRecord | Row] = {}

    def put(self, run_id: str, record: ActiveRecord | Row) -> None:
        """An active run's row is made when it is written. A final row holds on to no run."""
        self._unwritten[run_id] = record
        self.writer.kick()

    async def prune(self) -> None:
        if self._retention is not None:
            await self._records.prune(self._retention)

    async def close(self) -> None:
        await asyncio.gather(self.writer.close(), self._pruner.close())

    async def _write(self) -> None:
        keys = list(self._unwritten)
        for first in range(0, len(keys), _BATCH):
            batch = {key: self._unwritten.pop(key) for key in keys[first : first + _BATCH]}
            try:
                rows = [each if isinstance(each, Row) else each.row() for each in batch.values()]
                decided = await self._records.write(rows)
            except BaseException:
                # Back to the front, as a session's last run is the one that was stored last.
                kept = list((batch | self._unwritten).items())[-_MOST_UNWRITTEN:]
                self._unwritten = dict(kept)
                raise
            for row in decided:
                if row.state == TIMEOUT and (record := self.active.get(row.run_id)):
                    record.overrule(row.reason)
        if keys and self._clock.now() - self._pruned > _PRUNE_EVERY:
            self._pruned = self._clock.now()
            self._pruner.kick()
