"""Checks each event and outcome of the soak as it comes, and keeps nothing of a finished run."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import structlog

from stallwatch import Event, Lease, Outcome, Run, Supervisor

from .agents import BUFFERED, Witness, lines_of
from .jobs import CANCELLED, Job

SLACK = 8.0
"""How long a verdict may take beyond its limit, and the limit's worth of credit for pauses."""
_RECORDED_AS = {"timed_out": "timeout"}
_BAD_NEWS = ("callback_failed", "hook_failed", "loop_stuck", "store_failed")


@dataclass(slots=True)
class _Watched:
    handle: Run[Any]
    job: Job
    lease: Lease | None
    witness: Witness
    has_finished: bool = False
    cuts: int = 0
    blocked_before: float = 0.0


class Referee:
    def __init__(self) -> None:
        self.faults: Counter[str] = Counter()
        self.endings: Counter[str] = Counter()
        self.mix: Counter[str] = Counter()
        self.log_lines: Counter[str] = Counter()
        self.latest_verdict = 0.0
        self._runs: dict[str | None, _Watched] = {}
        self._executing: dict[str, _Watched] = {}
        self._leases: dict[str, Lease] = {}
        self._last_states: dict[tuple[str, str], set[str]] = {}
        self._blocked = 0.0

    def check(self, holds: bool, fault: str, job: Job | None = None) -> None:
        if not holds:
            fault += f" ({job})" if job else ""
            if fault not in self.faults:
                print(f"{time.strftime('%X')} Fault: {fault}", flush=True)
            self.faults[fault] += 1

    def expect(self, run: Run[Any], job: Job, lease: Lease | None, witness: Witness) -> None:
        self._runs[run.id] = _Watched(run, job, lease, witness)

    def _is_free(self, session: str) -> bool:
        """A session is freed before its run's `finished` event, so the run itself is asked."""
        if (run := self._executing.get(session)) is None:
            return True
        is_over = run.handle.state not in ("starting", "running")
        has_exited = run.handle.liveness == "exited" and not run.witness.is_at_work
        return is_over and (has_exited or run.job.behaviour == "deaf")

    @contextmanager
    def holding(self, lease: Lease) -> Iterator[None]:
        self.check(lease.session not in self._leases, "two leases on one session")
        self.check(self._is_free(lease.session), "a lease on a session with a run going")
        self._leases[lease.session] = lease
        yield
        self.check(lease.held, "a lease was lost")
        self._leases.pop(lease.session, None)

    def on_event(self, event: Event) -> None:
        self.mix["hedges"] += event.kind == "hedged"
        if event.kind not in ("started", "stalled", "finished"):
            return
        if (run := self._runs.get(event.run_id)) is None or run.has_finished:
            self.check(False, f"a {event.kind} event after the run had finished")
            return
        job = run.job
        if event.kind == "started":
            self.check(self._is_free(job.session), "two runs in one session", job)
            self.check(self._leases.get(job.session) is run.lease, "a run in another's lease", job)
            self._executing[job.session] = run
            run.blocked_before = self._blocked
        elif event.kind == "stalled":
            run.cuts += 1
        elif event.outcome is not None:
            run.has_finished = True
            is_untrue = event.outcome.liveness == "exited" and run.witness.is_at_work
            self.check(not is_untrue, "an agent that is still at work was called exited", job)
            if self._executing.get(job.session) is run:
                del self._executing[job.session]
                state = event.outcome.state.value
                self._last_states[job.store, job.session] = {_RECORDED_AS.get(state, state)}
            elif job.is_process:  # It has a record before it starts, and may be cancelled between.
                self._last_states.get((job.store, job.session), set()).add("cancelled")

    def on_log(self, logger: object, level: str, line: Any) -> Any:
        """A structlog processor."""
        event = line["event"].removeprefix("stallwatch.")
        self.log_lines[event] += 1
        if event in _BAD_NEWS:
            self.check(False, f"{event} was logged: {line.get('exception') or line.get('problem')}")
        raise structlog.DropEvent

    def judge(self, outcome: Outcome[Any], streamed: str | None, is_cancelled: bool) -> None:
        run = self._runs.pop(outcome.run_id)
        job, got = run.job, (outcome.state, outcome.reason)
        ending = CANCELLED if is_cancelled else job.ending
        self.endings[f"{outcome.state}/{outcome.reason or '-'}/{outcome.liveness}"] += 1
        self.mix.update([job.worker, job.store, *(["streamed"] if job.reader else [])])
        self.mix["calls by shared workers"] += job.behaviour.startswith("worker's")
        self.mix.update({"cut steps": run.cuts, "blocked loops": job.behaviour == "block the loop"})

        self.check(run.has_finished, "an outcome with no finished event", job)
        self.check(got == ending[:2], f"ended as {outcome.state}/{outcome.reason}", job)
        if job.behaviour != "deaf" or job.is_process:
            self.check(outcome.liveness == "exited", f"was left {outcome.liveness}", job)
        elif not is_cancelled:
            self.check(outcome.liveness == "live", "a deaf run was not reported live", job)
        if not is_cancelled:
            self.check(run.cuts == job.behaviour.startswith("cut"), f"{run.cuts} cuts", job)
        if ending.limit:
            self._judge_time(run, outcome.elapsed, ending.limit)
        self._judge_text(run, outcome, streamed, is_cancelled)

    def _judge_time(self, run: _Watched, elapsed: float, limit: float) -> None:
        lateness = elapsed - limit - (self._blocked - run.blocked_before)
        self.check(elapsed >= limit, "an early verdict", run.job)
        self.check(lateness <= limit + SLACK, "a late verdict", run.job)
        self.latest_verdict = max(self.latest_verdict, lateness)
        if run.job.behaviour == "block the loop":
            self._blocked += elapsed

    def _judge_text(
        self, run: _Watched, outcome: Outcome[Any], streamed: str | None, is_cancelled: bool
    ) -> None:
        job, given = run.job, run.witness.given
        lines = lines_of(job.behaviour)
        whole = "".join(lines)
        if outcome.ok:
            value = outcome.value.text if job.worker == "command" else outcome.value
            self.check(value.strip() == whole.strip(), "a wrong value", job)
        if streamed is not None:
            owed = 0 if is_cancelled else len(lines)
            if job.reader == "none":
                # On a slow loop, the reader's verdict can come before the buffer is full.
                owed = min(owed, given)
                self.check(given <= BUFFERED, "an agent was not held back", job)
            is_right = whole.startswith(streamed) and streamed.startswith("".join(lines[:owed]))
            self.check(is_right, "items were lost or out of order", job)

    async def judge_records(self, store: str, supervisor: Supervisor) -> None:
        """At rest, each session's record must say how its last run ended."""
        for (where, session), states in self._last_states.items():
            if where == store:
                record = await supervisor.record(session)
                recorded = record.state if record else "missing"
                self.check(recorded in states, f"a record in {store} is {recorded}, not {states}")
