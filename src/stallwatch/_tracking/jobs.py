"""A function that a run hands to a pool's thread, and what goes with it."""

import sys
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

from stallwatch._tracking.role import ROLE, Role
from stallwatch._tracking.steps import INNERMOST, Step
from stallwatch._tracking.tracker import CURRENT, Tracker, log_of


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
    return partial(_call_job, CURRENT.get(), role, INNERMOST.get(), function)


def _call_job(
    tracker: Tracker,
    role: Role,
    step: Step | None,
    function: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    sink = log_of(tracker).sink if role is Role.JOB else None
    end_job = None if sink is None else sink.begin_job(sys._getframe())
    outer, _this_thread.job_of = _this_thread.job_of, tracker
    tracker_token, role_token = CURRENT.set(tracker), ROLE.set(role)
    step_token = INNERMOST.set(step)
    try:
        return function(*args, **kwargs)
    finally:
        CURRENT.reset(tracker_token)
        ROLE.reset(role_token)
        INNERMOST.reset(step_token)
        _this_thread.job_of = outer
        if end_job is not None:
            end_job()
            del end_job  # It refers to this frame, and the cycle would keep the job's arguments.
