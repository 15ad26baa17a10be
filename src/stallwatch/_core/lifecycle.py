"""The life of a run, as one table.

A run is queued, may be starting, is running, and then has a final state with a reason. The rules:

- A final state has no row, so the first one claimed stands and later events change nothing.
- Whatever ends a run names only a reason. The table says whether that reason can apply now, and
  which state it leads to: a startup verdict, say, cannot end a run that has become ready.
- Whether the worker is still alive is a separate fact, `Liveness`, which may change afterwards.
"""

from enum import StrEnum, auto


class State(StrEnum):
    """Where a run is in its life. The last five are final."""

    QUEUED = auto()
    STARTING = auto()
    RUNNING = auto()
    COMPLETED = auto()
    FAILED = auto()
    TIMED_OUT = auto()
    CANCELLED = auto()
    REJECTED = auto()


class Reason(StrEnum):
    """Why a run did not complete."""

    ERROR = auto()
    EXITED = auto()
    IDLE = auto()
    PROGRESS = auto()
    STARTUP = auto()
    TOTAL = auto()
    QUEUE = auto()
    WAIT = auto()
    REQUESTED = auto()
    SUPERSEDED = auto()
    PARENT = auto()
    SHUTDOWN = auto()
    EVICTED = auto()
    BUSY = auto()
    OVERLOADED = auto()
    CLOSED = auto()
    STALLED = auto()
    REPETITION = auto()


class Liveness(StrEnum):
    """What is known about the task, thread or processes of a run."""

    EXITED = auto()
    LIVE = auto()
    UNVERIFIABLE = auto()


class Step(StrEnum):
    """The events that need no reason."""

    LAUNCH = auto()
    READY = auto()
    COMPLETE = auto()


_Row = dict[Step | Reason, State]

_CANCELS: _Row = dict.fromkeys(
    (Reason.REQUESTED, Reason.SUPERSEDED, Reason.PARENT, Reason.SHUTDOWN), State.CANCELLED
)
_EXECUTING: _Row = {
    **_CANCELS,
    Step.COMPLETE: State.COMPLETED,
    Reason.ERROR: State.FAILED,
    Reason.EXITED: State.FAILED,
    Reason.IDLE: State.TIMED_OUT,
    Reason.PROGRESS: State.TIMED_OUT,
    Reason.TOTAL: State.TIMED_OUT,
    Reason.WAIT: State.TIMED_OUT,
    Reason.STALLED: State.TIMED_OUT,
    Reason.EVICTED: State.CANCELLED,
    Reason.REPETITION: State.TIMED_OUT,
}

TRANSITIONS: dict[State, _Row] = {
    State.QUEUED: {
        **_CANCELS,
        Step.LAUNCH: State.STARTING,
        Reason.QUEUE: State.TIMED_OUT,
        Reason.BUSY: State.REJECTED,
        Reason.OVERLOADED: State.REJECTED,
        Reason.EVICTED: State.REJECTED,
        Reason.CLOSED: State.REJECTED,
    },
    State.STARTING: {**_EXECUTING, Step.READY: State.RUNNING, Reason.STARTUP: State.TIMED_OUT},
    State.RUNNING: _EXECUTING,
}


def transition(state: State, event: Step | Reason) -> State | None:
    """The state that `event` leads to, or None if it does not apply in `state`."""
    row = TRANSITIONS.get(state)
    return None if row is None else row.get(event)
