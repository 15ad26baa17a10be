"""Keeping the records of this supervisor's runs up to date."""

import asyncio
import json
import os
import time
from collections.abc import Mapping
from contextlib import suppress
from math import inf
from typing import TYPE_CHECKING, Any

from stallwatch._core.deadlines import Deadline
from stallwatch._core.lifecycle import Reason, State
from stallwatch._core.limits import CONFIRM_TIME, chosen
from stallwatch._core.messages import SLOT
from stallwatch._core.text import as_text
from stallwatch._runtime.admission import Entrant
from stallwatch._runtime.ledger.owner import here, this_process, uptime
from stallwatch._runtime.ledger.pump import Faults, Pump
from stallwatch._runtime.ledger.record import TIMEOUT, Details
from stallwatch._store import ACTIVE, Records, Row
from stallwatch._workers.process import ProcessWorker

if TYPE_CHECKING:
    from stallwatch._runtime.engine import Engine
    from stallwatch._runtime.runner import Runner

PATIENCE = CONFIRM_TIME * 3 / 4
"""The longest that a run's start or outcome waits for the store."""

HEARTBEAT = 60.0
"""The longest between two writes of an active record."""

_LONGEST_PERIOD = 5.0
_BATCH = 500
_MOST_UNWRITTEN = 10_000
_LONGEST_PROMPT = 32_768
_PRUNE_EVERY = 3600.0
_STATES = {State.COMPLETED: "completed", State.FAILED: "failed", State.TIMED_OUT: TIMEOUT}


class Entry:
    """One run's record. It is the run's last gate: a `Command` starts once it is on record."""

    name = SLOT

    def __init__(self, journal: "Journal", runner: "Runner") -> None:
        self.runner = runner
        self.opened = False
        self._journal = journal
        self._process = runner.worker if isinstance(runner.worker, ProcessWorker) else None
        self._period = min((runner.plan.shortest_silence or inf) / 4, _LONGEST_PERIOD)
        self._fixed: dict[str, Any] = {}
        self._revision = 0
        self._final: Row | None = None
        self._written = -inf
        self._shown: object = None
        self._timer: asyncio.TimerHandle | None = None

    def enter(self, entrant: Entrant) -> bool:
        self.opened, journal = True, self._journal
        self._fixed = journal.identity | self._describe()
        journal.active[self.runner.id] = self
        journal.mark(self)
        self._tick_later()
        if self._process is None:
            return True
        journal.pump.flush(self.runner.loop.time() + PATIENCE, self._recorded)
        self.runner.engine.clock.expect(lambda: self.runner.state is not State.QUEUED, PATIENCE)
        return False

    def leave(self, entrant: Entrant) -> None:
        self._journal.active.pop(self.runner.id, None)

    def close(self) -> None:
        """Write the record as final."""
        if self._timer is not None:
            self._timer.cancel()
        self._final = self.row()
        self._journal.put(self._final)

    def exited(self) -> None:
        if self._final is not None and self._final.liveness != "exited":
            self.close()

    def row(self) -> Row:
        runner, now, self._written = self.runner, time.time(), uptime()
        activity, deadline = runner.activity, self._deadline()
        self._revision, self._shown = self._revision + 1, self._signs()
        if runner.claimed_at is not None:  # The snapshot is of that moment.
            now -= runner.engine.clock.now() - runner.claimed_at
        remaining = inf if deadline is None else deadline.at - runner.engine.clock.now()
        details: Details = {
            **self._fixed,  # type: ignore[typeddict-item]
            "last_activity": now - activity.seconds_since_activity,
            "last_activity_desc": activity.last_activity_desc[:1000],
            "written": self._written,
            "due": None if remaining == inf else self._written + remaining,
            "due_reason": deadline and deadline.reason.value,
        }
        if (process := self._process) is not None:
            details["agent_session_id"] = process.agent_session_id
            details["agent"] = process.agent and list(process.agent)
            details["keeper"] = process.keeper and list(process.keeper)
        state, reason, liveness = ACTIVE, None, "live"
        if runner.ended_at is not None:
            state = _STATES.get(runner.state, "cancelled")
            reason, liveness = runner.reason and runner.reason.value, runner.liveness.value
        owner = self._journal.owner
        return Row(
            runner.id, runner.session, owner, state, reason, liveness, self._revision, details
        )

    def _deadline(self) -> Deadline | None:
        """Its owner can freeze while it starts or stops a run too, when no limit is running."""
        runner = self.runner
        if runner.started is not None and runner.is_going:
            return runner.deadline()
        if runner.state in (State.COMPLETED, State.FAILED):  # Its result must not be overruled.
            return None
        if runner.verdict is not None or (idle := runner.limits.idle_timeout) is None:
            return runner.verdict
        return Deadline(runner.engine.clock.now() + idle, Reason.IDLE, idle, "idle_timeout")

    def _recorded(self) -> None:
        if self.runner.state is State.QUEUED:
            self.runner.proceed()

    def _describe(self) -> dict[str, Any]:
        facts = {
            "limits": chosen(self.runner.limits),
            "metadata": _as_json(self.runner.metadata),
            "started_at": time.time(),
            "period": self._period,
        }
        if self._process is None:
            return facts
        command, cwd = self._process.command, None
        with suppress(OSError):
            cwd = os.path.abspath(command.cwd or ".")
        too_long = len(command.prompt or "") > _LONGEST_PROMPT
        return facts | {
            "argv": list(command.argv),
            "protocol": command.protocol,
            "cwd": cwd,
            "prompt": None if too_long else command.prompt,
            "prompt_too_long": too_long,
        }

    def _signs(self) -> object:
        """What makes a write worth it before the next heartbeat."""
        if (process := self._process) is not None:
            return process.agent, process.agent_session_id, self.runner.state
        return self.runner.tracker._latest()

    def _tick_later(self) -> None:
        period = self._period
        if self._process is not None:  # A reaper needs its pid, and a resume its session id.
            period = min(period, 0.25 if self._process.agent else 0.02)
        # On a grid, so that the writes of many runs fall into one batch.
        delay = max(period - time.monotonic() % period, 0.001)
        context = self.runner.engine.blank_context
        self._timer = self.runner.loop.call_later(delay, self._tick, context=context)

    def _tick(self) -> None:
        # A reaper takes a command's owner for frozen if its record is not written.
        longest = HEARTBEAT if self._process is None else self._period * 0.75
        if uptime() - self._written >= longest or self._signs() != self._shown:
            self._journal.mark(self)
        self._tick_later()


class Journal:
    def __init__(self, engine: "Engine", records: Records, owner: str, faults: Faults) -> None:
        self.owner = owner
        self.identity: dict[str, Any] = {"place": list(here()), "process": list(this_process())}
        self.active: dict[str, Entry] = {}
        self.pump = Pump(self._write, faults)
        self._records = records
        self._retention = engine.settings.record_retention
        self._pruned = -inf
        self._pruning = Pump(self._prune, faults)
        # A running run's row is made when it is written. A final one must not hold on to its run.
        self._unwritten: dict[str, Entry | Row] = {}

    def mark(self, entry: Entry) -> None:
        if entry.runner.ended_at is None:
            self._unwritten[entry.runner.id] = entry
            self.pump.kick()

    def put(self, row: Row) -> None:
        self._unwritten[row.run_id] = row
        self.pump.kick()

    async def close(self) -> None:
        await asyncio.gather(self.pump.close(), self._pruning.close())

    async def _write(self) -> None:
        keys = list(self._unwritten)
        for first in range(0, len(keys), _BATCH):
            batch = {key: self._unwritten.pop(key) for key in keys[first : first + _BATCH]}
            try:
                rows = [each.row() if isinstance(each, Entry) else each for each in batch.values()]
                decided = await self._records.write(rows)
            except BaseException:
                # Back to the front, as a session's last run is the one that was stored last.
                kept = list((batch | self._unwritten).items())[-_MOST_UNWRITTEN:]
                self._unwritten = dict(kept)
                raise
            for row in decided:
                if row.state == TIMEOUT and (entry := self.active.get(row.run_id)):
                    entry.runner.overrule(Reason(row.reason or Reason.IDLE))
        if keys and time.monotonic() - self._pruned > _PRUNE_EVERY:
            self._pruned = time.monotonic()
            self._pruning.kick()

    async def _prune(self) -> None:
        if self._retention is not None:
            await self._records.prune(self._retention)


def _as_json(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """A copy in which what is not JSON has become text, so that a store asks nothing new."""
    copy = {}
    for key, value in metadata.items():
        try:
            copy[as_text(key)] = json.loads(json.dumps(value, default=as_text, allow_nan=False))
        except Exception:  # A subclass of dict or list can raise anything.
            copy[as_text(key)] = as_text(value)
    return copy
