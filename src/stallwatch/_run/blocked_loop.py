"""Judging from the monitor's thread, while the event loop is blocked and no poll loop can run.

A blocked loop keeps agents from reporting, so they are credited with that time. Two kinds of run
are not: the one whose own code blocks the loop, and a program whose silence can be seen without
the loop. Those are judged here, and stopped as far as that can be done from a thread.
"""

import threading
from collections.abc import Callable, Iterable

from stallwatch._core.deadlines import next_deadline
from stallwatch._core.pauses import PausesOfOthers
from stallwatch._run.execution import Execution, execution_of
from stallwatch._run.probes import confirmed
from stallwatch._run.summaries import read_summary, summary_patience
from stallwatch._system.log import log
from stallwatch._system.loop_monitor import Block
from stallwatch._system.services import Services
from stallwatch._system.stacks import running_context
from stallwatch._tracking.tracker import CURRENT, NO_TRACKER


class BlockedLoopJudge:
    def __init__(self, services: Services, runs: Callable[[], Iterable[Execution]]) -> None:
        self._services, self._runs = services, runs
        self._reported_stuck = ""
        self._loop_thread = threading.get_ident()

    def __call__(self, block: Block) -> dict[str, object]:
        """Gives the log's fields for the run that is to blame, if one is."""
        context = running_context(self._services.loop)
        blamed = execution_of(context.get(CURRENT, NO_TRACKER))
        for run in self._runs():
            worker = run.worker
            if worker and run.state.ending is None and worker.is_heard_without_loop():
                self._judge(run, block, is_to_blame=False)
        if blamed is None or blamed.services is not self._services:
            return {}
        fields: dict[str, object] = {"run_id": blamed.id, "session": blamed.session}
        if (ending := blamed.state.ending) is None:
            self._judge(blamed, block, is_to_blame=True)
        elif stop := blamed.stop:
            stop.begin_without_loop()  # Another thread may have cancelled it.
            grace_is_over = block.now - ending.at > blamed.plan.limits.interrupt_grace
            if grace_is_over and self._reported_stuck != blamed.id:
                self._reported_stuck = blamed.id
                facts = {"seconds": round(block.now - block.began, 3), "stack": block.stack}
                blamed.context.copy().run(log, "error", "loop_stuck", **fields, **facts)
        return fields

    def _judge(self, run: Execution, block: Block, *, is_to_blame: bool) -> None:
        if not isinstance(pauses := run.pauses, PausesOfOthers):
            pauses = run.pauses = PausesOfOthers(pauses, [])
        own_since = pauses.exclude(block.last_seen, block.now)
        state, now = run.state, block.now
        if state.log.followed:  # It is judged as it was when its summaries have had time to come.
            now -= summary_patience(run.plan)
            for followed in state.log.followed:
                read_summary(run, state.log, followed, lambda: None)
        credit = pauses._replace(ongoing=(block.began, block.now))
        if is_to_blame and (steps := state.log.steps) is not None:
            steps.cutter.cut_stalled(credit, now, self._loop_thread)
        with state.lock:
            reading = state.read(excused=not is_to_blame)
            if is_to_blame and (reading.has_children or state.log.excused_until):
                # Children, and a stream's slow reader, excuse its silence only up to this block.
                latest = max(reading.alive_at, own_since), max(reading.progress_at, own_since)
                reading = reading._replace(
                    has_children=False, alive_at=latest[0], progress_at=latest[1]
                )
            reading = confirmed(run, state.log, reading, credit, None, now)
            due = next_deadline(run.plan.limits, reading, credit)
            stack = block.stack if is_to_blame else None
            if due is None or due.at > now or not run.time_out(due, stack):
                return
            stop = run.stop
        self._services.post(run.begin_stop)  # First, so that it precedes whatever the stop frees.
        if stop is not None:
            stop.begin_without_loop()
