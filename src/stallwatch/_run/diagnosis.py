"""From a run that has stopped to its outcome."""

from asyncio import CancelledError
from typing import Any

from stallwatch._core import messages
from stallwatch._core.errors import Interrupted
from stallwatch._core.lifecycle import State
from stallwatch._core.outcome import Outcome
from stallwatch._run.observers import Snapshot
from stallwatch._workers.base import Worker


def outcome_of(run: Snapshot, worker: Worker, stack: str) -> Outcome[Any]:
    assert run.ending is not None
    assert run.stopped is not None
    reason, verdict, _, activity = run.ending
    message, error = "", worker.error
    if reason is not None:
        error = error if run.state is State.FAILED else _own_error(error)
        message = messages.ending(run.state, reason, verdict, activity, run.liveness, run.plan)
    return Outcome(
        state=run.state,
        reason=reason,
        liveness=run.liveness,
        run_id=run.id,
        session=run.session,
        elapsed=0.0 if run.started is None else run.stopped - run.started,
        error=error,
        message=message,
        activity=activity,
        stack=stack,
        _returned=worker.value,
    )


def _own_error(error: BaseException | None) -> BaseException | None:
    """What an interrupted agent raised, apart from the interrupt itself."""
    ours = (Interrupted, CancelledError)
    if isinstance(error, BaseExceptionGroup):
        return error.split(ours)[1]
    return None if isinstance(error, ours) else error
