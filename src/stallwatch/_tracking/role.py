"""What the code that has a run's tracker is to that run."""

import enum
import sys
import threading
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

from stallwatch._tracking.tracker import CURRENT, Tracker, log_of


class Role(enum.Enum):
    """It decides which of the code's work counts for the run, and how that work is stopped."""

    # The agent's own task or thread. It may be stopped with `Interrupted`.
    AGENT = enum.auto()
    # A pool's job, which works for the run in a thread that will go on to serve others.
    JOB = enum.auto()
    # A plain thread that the run started. It may be a library's worker that serves other runs, so
    # it never gets `Interrupted`, and is outside any run once this one is interrupted or over.
    THREAD = enum.auto()


# Whoever sets the current tracker sets this too: a run that a job starts is an agent again.
# Only `current_role` can tell a job from the agent.
ROLE: ContextVar[Role] = ContextVar("stallwatch.role", default=Role.AGENT)


class _ThisThread(threading.local):
    # `to_thread` and many frameworks call a job in a copy of the agent's context, which hides
    # any context variable that was set around the job. They cannot hide this.
    job_of: Tracker | None = None


_this_thread = _ThisThread()


def current_role() -> Role:
    role = ROLE.get()
    return Role.JOB if role is Role.AGENT and _this_thread.job_of is CURRENT.get() else role


def as_job(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, for a pool's thread to call on behalf of the current run."""
    # What a plain thread submits may be another run's work, so it is no more than that thread.
    role = Role.THREAD if ROLE.get() is Role.THREAD else Role.JOB
    return partial(_call_job, CURRENT.get(), role, function)


def _call_job(
    tracker: Tracker, role: Role, function: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    sink = log_of(tracker).sink if role is Role.JOB else None
    end_job = None if sink is None else sink.begin_job(sys._getframe())
    outer, _this_thread.job_of = _this_thread.job_of, tracker
    tracker_token, role_token = CURRENT.set(tracker), ROLE.set(role)
    try:
        return function(*args, **kwargs)
    finally:
        CURRENT.reset(tracker_token)
        ROLE.reset(role_token)
        _this_thread.job_of = outer
        if end_job is not None:
            end_job()
            del end_job  # It refers to this frame, and the cycle would keep the job's arguments.
