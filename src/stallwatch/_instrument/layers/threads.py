"""`threading.Thread`. Nothing here touches `run`, which subclasses and other tools replace."""

import os
import sys
import threading
from contextvars import Context, copy_context
from functools import partial
from types import ModuleType
from typing import Any

from stallwatch._instrument.patches import Patches
from stallwatch._system.hook_faults import contain_faults
from stallwatch._tracking.role import ROLE, Role
from stallwatch._tracking.steps import INNERMOST
from stallwatch._tracking.tracker import CURRENT, NO_TRACKER, InheritedTracker, current, log_of

# A thread whose class or target is from one of these modules serves a pool, and so every run.
_POOLS = {
    "anyio._backends._asyncio",
    "concurrent.futures.process",
    "concurrent.futures.thread",
    "multiprocessing.pool",
    "multiprocessing.queues",
}


def install(module: ModuleType, patches: Patches) -> None:
    patches.wrap(module.Thread, "start", _start)
    if "start" in vars(module.Timer):  # OpenTelemetry puts one there, which would go around ours.
        patches.wrap(module.Timer, "start", _start)
    if hasattr(os, "register_at_fork"):
        # A forked child, such as a process pool's worker, has only a dead copy of the run. Its
        # hooks must not wait for that run's lock, which another thread may have held at the fork.
        os.register_at_fork(after_in_child=lambda: patches.active and CURRENT.set(NO_TRACKER))


def _start(wrapped: Any, thread: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if current() is NO_TRACKER:
        return wrapped(*args, **kwargs)
    try:
        with contain_faults("threads"):
            _start_in(_context_for(thread), thread)
        return wrapped(*args, **kwargs)
    finally:
        vars(thread).pop("_bootstrap", None)  # It refers to the thread, which has read it by now.


def _context_for(thread: threading.Thread) -> Context:
    """The context that the thread would have had, apart from its tracker and its step."""
    context = copy_context() if getattr(sys.flags, "thread_inherit_context", 0) else Context()
    origins = (type(thread), getattr(thread, "_target", None))
    if any(getattr(each, "__module__", None) in _POOLS for each in origins):
        context.run(CURRENT.set, NO_TRACKER)
    else:
        context.run(CURRENT.set, InheritedTracker(log_of(current())))
        context.run(ROLE.set, Role.THREAD)
        context.run(INNERMOST.set, INNERMOST.get())
    return context


def _start_in(context: Context, thread: Any) -> None:
    if sys.version_info < (3, 14):
        thread._bootstrap = partial(context.run, thread._bootstrap)
    elif thread._context is None:  # A context that the thread was given is its owner's choice.
        thread._context = context
