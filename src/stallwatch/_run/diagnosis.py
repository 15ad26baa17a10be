"""From a run that has stopped to its outcome."""

from asyncio import CancelledError
from typing import Any, Protocol

from stallwatch._core import messages
from stallwatch._core.errors import Interrupted
from stallwatch._core.lifecycle import Liveness, State
from stallwatch._core.limits import Plan
from stallwatch._core.outcome import Outcome
from stallwatch._run.state import RunState
from stallwatch._workers.base import Worker


class Stopped(Protocol):
    id: str
    session: str | None
    plan: Plan
    state: RunState
    worker: Worker | None


def outcome_of(run: Stopped, liveness: Liveness, stack: str) -> Outcome[Any]:
    state, worker = run.state, run.worker
    assert state.ending and state.stopped is not None and worker  # noqa: PT018
    (reason, verdict, _, activity, _), final = state.ending, state.value
    message, error = "", worker.error
    if reason is not None:
        error = error if final is State.FAILED else _own_error(error)
        message = messages.ending(final, reason, verdict, activity, liveness, run.plan)
    return Outcome(
        state=final,
        reason=reason,
        liveness=liveness,
        run_id=run.id,
        session=run.session,
        elapsed=0.0 if state.started is None else state.stopped - state.started,
        error=error,
        message=message,
        activity=activity,
        stack=stack + worker.later_stack,
        _returned=worker.value,
    )


def _own_error(error: BaseException | None) -> BaseException | None:
    """What an interrupted agent raised, apart from the interrupt itself."""
    ours = (Interrupted, CancelledError)
    if isinstance(error, BaseExceptionGroup):
        return error.split(ours)[1]
    return None if isinstance(error, ours) else error
