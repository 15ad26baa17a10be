"""One run's record, kept up to date from snapshots of the run."""

import json
import os
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from math import inf
from typing import Any

from stallwatch._core.deadlines import Verdict, deadline_of, next_deadline
from stallwatch._core.lifecycle import Reason, State
from stallwatch._core.limits import chosen_json
from stallwatch._core.messages import STORE
from stallwatch._core.text import as_text, excerpt
from stallwatch._run.observers import Snapshot
from stallwatch._sessions.turn import Turn
from stallwatch._sessions.waiter import Waiter
from stallwatch._sharing.batch_writer import PATIENCE
from stallwatch._sharing.record import (
    HEARTBEAT,
    TIMEOUT,
    Details,
    reapable_at,
    with_files_unchanged,
)
from stallwatch._sharing.recorder import Recorder
from stallwatch._sharing.tickets import Tickets
from stallwatch._store import ACTIVE, Row
from stallwatch._system import machine
from stallwatch._system.clock import Timer

_LONGEST_PERIOD = 5.0
_LONGEST_PROMPT = 32_768
_STATES = {State.COMPLETED: "completed", State.FAILED: "failed", State.TIMED_OUT: TIMEOUT}
_REAPED_FOR = (Reason.PROGRESS, Reason.STARTUP, Reason.TOTAL, Reason.WAIT)


class RunRecord:
    """It is the run's last gate, so that a `Command` starts only once it is on record."""

    name, is_queue = STORE, False
    kinds = frozenset({"exited_late"})

    def __init__(self, recorder: Recorder, tickets: Tickets, turn: Turn) -> None:
        self.id, self.session = turn.run.id, turn.run.session
        self._recorder, self._tickets, self._turn = recorder, tickets, turn
        self._services = turn.run.services
        assert turn.run.worker is not None
        self._program = turn.run.worker.program
        self._period = min((turn.plan.shortest_silence or inf) / 4, _LONGEST_PERIOD)
        self._fixed: dict[str, Any] = {}
        self._revision = 0
        self._written = -inf
        self._reapable_at = inf
        self._shown: object = None
        self._timer: Timer | None = None

    def enter(self, waiter: Waiter) -> bool:
        self._fixed = self._recorder.identity | self._describe()
        self._turn.run.add_observer(self)
        self._recorder.active[self.id] = self
        self._tick()
        if self._program() is None:
            return True
        self._recorder.writer.flush(self._deadline_for_store(), waiter.proceed)
        return False

    def leave(self, waiter: Waiter) -> None:
        self._recorder.active.pop(self.id, None)

    def reviews(self, reason: Reason | None) -> bool:
        """A program may have ended because a reaper stopped it while this process was frozen.

        The reaper's verdict is then the run's. A final state cannot change, so the store is asked
        before one is claimed, unless the program completed and no reaper can have acted.
        """
        program, recorder = self._program(), self._recorder
        if program is None or program.agent is None:
            return False
        if reason is None and machine.now().uptime < self._reapable_at:
            return False
        recorder.put(self.id, self)
        recorder.writer.flush(
            self._deadline_for_store(),
            partial(self._turn.run.end, reason, after_review=True),
        )
        return True

    def overrule(self, reason: str | None) -> None:
        """A reaper has timed this run out. That stands unless the run has a final state here."""
        run, now = self._turn.run, self._services.clock.now()
        for each in (*(known for known in _REAPED_FOR if known == reason), Reason.IDLE):
            run.end(each, deadline_of(each, run.plan.limits, now), after_review=True)

    def write_end(self, then: Callable[[], None]) -> None:
        """Record the run's end, then free its session, then call back.

        So whoever has an outcome finds it in the store, and a successor's record follows it.
        """
        turn, deadline = self._turn, self._deadline_for_store()

        def free_session() -> None:
            if turn.place is None:
                then()
            else:
                turn.place.leave(turn)
                self._tickets.writer.flush(deadline, then)

        if self._timer is None:  # It ended in the queue, and has no record.
            free_session()
            return
        self._timer.cancel()
        self._recorder.active.pop(self.id, None)
        self._recorder.put(self.id, self.row())
        self._recorder.writer.flush(deadline, free_session)

    def observe(self, kind: str, run: Snapshot, message: str) -> None:
        self._recorder.put(self.id, self._row(run))

    def row(self) -> Row:
        return self._row(self._turn.run.snapshot())

    def _row(self, run: Snapshot) -> Row:
        _, uptime, wall = machine.now()
        now, deadline = self._services.clock.now(), self._deadline(run)
        self._written, self._revision, self._shown = uptime, self._revision + 1, self._signs()
        if run.ending is not None:  # Its activity is of that moment.
            wall -= now - run.ending.at
        remaining = inf if deadline is None else deadline.at - now
        details: Details = {
            **self._fixed,  # type: ignore[typeddict-item]
            "last_activity": wall - run.activity.seconds_since_activity,
            "last_activity_desc": excerpt(run.activity.last_activity_desc, 1000),
            "longest_silence": run.activity.longest_silence,
            "longest_without_progress": run.longest_without_progress,
            "written": uptime,
            "due": None if remaining == inf else uptime + remaining,
            "due_reason": deadline and deadline.reason.value,
        }
        if deadline and self._fixed.get("watch") and run.ending is None:
            self._allow_for_files(details, run, deadline, uptime - now)
        if uptime < self._reapable_at:  # Once it has passed, a reaper may have acted.
            self._reapable_at = reapable_at(with_files_unchanged(details))
        if (program := self._program()) is not None:
            details["agent_session_id"] = program.agent_session_id
            details["agent"] = program.agent and list(program.agent)
            details["keeper"] = program.keeper and list(program.keeper)
        state, reason, liveness = ACTIVE, None, "live"
        if run.ending is not None and run.stopped is not None:
            state = _STATES.get(run.state, "cancelled")
            reason, liveness = run.ending.reason and run.ending.reason.value, run.liveness.value
        owner = self._recorder.owner
        return Row(run.id, run.session, owner, state, reason, liveness, self._revision, details)

    def _deadline(self, run: Snapshot) -> Verdict | None:
        """Its owner can freeze while it starts or stops a run too, when no limit is running."""
        limits, verdict = run.plan.limits, run.ending and run.ending.verdict
        if limits.observe_only:  # With no time on record, no reaper of any release acts.
            return None
        if run.started is not None and run.ending is None:
            return next_deadline(limits, self._turn.run.state.read(), self._turn.run.credit)
        if run.state in (State.COMPLETED, State.FAILED):  # Its result must not be overruled.
            return None
        if verdict is not None or limits.idle_timeout is None:
            return verdict
        return deadline_of(Reason.IDLE, limits, self._services.clock.now() + limits.idle_timeout)

    def _allow_for_files(self, details: Details, run: Snapshot, due: Verdict, lag: float) -> None:
        """Files may have changed since they were last read, so only the total limit is certain."""
        if due.reason in (Reason.TOTAL, Reason.WAIT):
            return
        details["due_unless_changed"] = (due.at + lag, due.reason.value, due.limit)
        busy = self._turn.run.state.read()._replace(alive_at=inf, progress_at=inf, ready=True)
        total = next_deadline(run.plan.limits, busy, self._turn.run.credit)
        details["due"] = details["due_reason"] = None
        if total is not None and total.at < inf:
            details["due"], details["due_reason"] = total.at + lag, total.reason.value

    def _deadline_for_store(self) -> float:
        return self._services.real_clock.now() + PATIENCE

    def _describe(self) -> dict[str, Any]:
        facts = {
            "limits": chosen_json(self._turn.plan.limits),
            "metadata": _as_json(self._turn.run.metadata),
            "started_at": time.time(),
            "period": self._period,
        }
        if (program := self._program()) is None:
            return facts
        cwd, too_long = None, len(program.prompt or "") > _LONGEST_PROMPT
        with suppress(OSError):
            cwd = os.path.abspath(program.cwd or ".")
        return facts | {
            "argv": list(program.argv),
            "protocol": program.protocol,
            "cwd": cwd,
            "prompt": None if too_long else program.prompt,
            "prompt_too_long": too_long,
            "terminal": program.terminal,
            "watch": list(program.watch),
        }

    def _signs(self) -> object:
        """What makes a write worth it before the next heartbeat."""
        state = self._turn.run.state
        return (program, state.value) if (program := self._program()) else state.read()[:3]

    def _tick(self) -> None:
        period, longest, clock = self._period, HEARTBEAT, self._services.real_clock
        if (program := self._program()) is not None:
            # A reaper takes a command's owner for frozen if its record is not written. It needs
            # the pid soon, too, and a resume needs the session's id.
            period, longest = min(period, 0.25 if program.agent else 0.02), period * 0.75
        if machine.now().uptime - self._written >= longest or self._signs() != self._shown:
            self._recorder.put(self.id, self)
        # On a grid, so that the writes of many runs fall into one batch.
        self._timer = clock.call_later(max(period - clock.now() % period, 0.001), self._tick)


def _as_json(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """A copy in which what is not JSON has become text, so that a store asks nothing new."""
    copy = {}
    for key, value in metadata.items():
        try:
            copy[as_text(key)] = json.loads(json.dumps(value, default=as_text, allow_nan=False))
        except Exception:  # A subclass of dict or list can raise anything.
            copy[as_text(key)] = as_text(value)
    return copy
