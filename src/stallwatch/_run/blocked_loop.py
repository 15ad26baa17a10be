"""Judging from the monitor's thread, while the event loop is blocked and no poll loop can run.

A blocked loop keeps agents from reporting, so they are credited with that time. Two kinds of run
are not: the one whose own code blocks the loop, and a program whose silence can be seen without
the loop. Those are judged here, and stopped as far as that can be done from a thread.
"""

import threading
from collections.abc import Callable, Iterable

from stallwatch._core.deadlines import assess
from stallwatch._core.pauses import PausesOfOthers
from stallwatch._run.execution import Execution, execution_of
from stallwatch._run.sources import confirmed, read_summary, summary_patience
from stallwatch._run.verdicts import enforce
from stallwatch._system.log import log
from stallwatch._system.loop_monitor import Block
from stallwatch._system.services import Services
from stallwatch._system.waits import context_of
from stallwatch._tracking.scope import Scope
from stallwatch._tracking.tracker import CURRENT, NO_TRACKER


class BlockedLoopJudge:
    def __init__(self, services: Services, runs: Callable[[], Iterable[Execution]]) -> None:
        self._services, self._runs = services, runs
        self._reported_stuck = ""
        self._loop_thread = threading.get_ident()

    def __call__(self, block: Block) -> dict[str, object]:
        """Gives the log's fields for the run that is to blame, if one is."""
        blamed = execution_of(context_of(block.holder).get(CURRENT, NO_TRACKER))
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
        if not isinstance(pauses := run.credit, PausesOfOthers):
            pauses = run.credit = PausesOfOthers(pauses, [])
        own_since = pauses.exclude(block.held_since if is_to_blame else block.last_seen, block.now)
        credit, now = pauses._replace(ongoing=(block.began, block.now)), block.now
        if run.journal.followed:  # It is judged as it was when its summaries had time to come.
            now -= summary_patience(run.plan)
            for followed in run.journal.followed:
                read_summary(run, followed, lambda: None)
        with run.journal.lock:
            reading = run.state.read(excused=not is_to_blame)
            if is_to_blame and (reading.has_children or run.journal.has_courier):
                # Children, and a stream's slow reader, excuse its silence only up to this block.
                latest = max(reading.alive_at, own_since), max(reading.progress_at, own_since)
                reading = reading._replace(
                    has_children=False, alive_at=latest[0], progress_at=latest[1]
                )
            # A stream's reader, and the steps of other tasks, are waiting for the loop.
            steps = tuple(step for step in reading.steps if self._blocks_loop(step.scope))
            reading = reading._replace(unread_since=None, steps=steps)
            reading = confirmed(run, reading, credit, None, now)
            verdicts = assess(run.plan.limits, reading, credit, None, now).verdicts
            stack = block.stack if is_to_blame else ""
            sequel = enforce(run, [verdict._replace(stack=stack) for verdict in verdicts])
        for step in sequel:  # First, so that the stop on the loop precedes whatever is freed.
            step()
        if sequel and (stop := run.stop) is not None:
            stop.begin_without_loop()

    def _blocks_loop(self, scope: object) -> bool:
        place = scope.place if isinstance(scope, Scope) else None
        return place is not None and place.is_running_in(self._loop_thread)
