"""The threads that a run hands work to: pools, which do its jobs, and plain threads.

That covers `asyncio.to_thread`, `run_in_executor`, and the sync code that Starlette and Pydantic AI
call through anyio. Nothing here touches `Thread.run`, which subclasses and other tools replace.
"""

import asyncio
import socket
import sys
import threading
from contextvars import Context, copy_context
from functools import partial
from types import ModuleType
from typing import Any

from stallwatch._patching import Patches, contain_faults, in_run, outside_any_run
from stallwatch._tracking.tracker import Tracker

# A thread whose class or target is from one of these modules serves a pool, and so every run.
_POOLS = {
    "anyio._backends._asyncio",
    "concurrent.futures.process",
    "concurrent.futures.thread",
    "multiprocessing.pool",
    "multiprocessing.queues",
}


def install(module: ModuleType, patches: Patches) -> None:
    wrap = partial(patches.wrap, only_in_run=True)
    if module is threading:
        wrap(module.Thread, "start", _start)
        if "start" in vars(module.Timer):  # OpenTelemetry puts one there, which goes around ours.
            wrap(module.Timer, "start", _start)
    elif hasattr(module, "ThreadPoolExecutor"):
        wrap(module.ThreadPoolExecutor, "submit", _submit)
        wrap(asyncio.BaseEventLoop, "run_in_executor", _run_in_executor)
    else:
        wrap(module.AsyncIOBackend, "run_sync_in_worker_thread", _run_sync)


def _run_sync(wrapped: Any, backend: Any, args: Any, kwargs: Any) -> Any:
    if (tracker := in_run()) is None or not args:
        return wrapped(*args, **kwargs)
    return wrapped(tracker.bind(partial(_call, args[0])), *args[1:], **kwargs)


def _submit(wrapped: Any, pool: Any, args: Any, kwargs: Any) -> Any:
    if (tracker := in_run()) is None or not args or _pickles_its_jobs(pool):
        return wrapped(*args, **kwargs)
    # The pool may start a thread now, which must inherit nothing.
    return outside_any_run(wrapped)(tracker.bind(partial(_call, args[0])), *args[1:], **kwargs)


def _call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A pool calls what it is given, even a coroutine function, and awaits nothing."""
    return function(*args, **kwargs)


def _pickles_its_jobs(pool: object) -> bool:
    module = sys.modules.get("concurrent.futures.interpreter")  # From Python 3.14.
    return isinstance(pool, getattr(module, "InterpreterPoolExecutor", ()))


def _run_in_executor(wrapped: Any, loop: Any, args: Any, kwargs: Any) -> Any:
    """The loop's look-up of a name is no job. It changes nothing, and runs may be sharing it."""
    look_ups = (socket.getaddrinfo, socket.getnameinfo, getattr(loop, "_getaddrinfo_debug", None))
    is_look_up = len(args) > 1 and args[1] in look_ups
    return (outside_any_run(wrapped) if is_look_up else wrapped)(*args, **kwargs)


def _start(wrapped: Any, thread: Any, args: Any, kwargs: Any) -> Any:
    if (tracker := in_run()) is None:
        return wrapped(*args, **kwargs)
    try:
        with contain_faults("threads"):
            context = _context_for(thread, tracker)
            if sys.version_info < (3, 14):
                thread._bootstrap = partial(context.run, thread._bootstrap)
            elif thread._context is None:  # A context that it was given is its owner's choice.
                thread._context = context
        return wrapped(*args, **kwargs)
    finally:
        vars(thread).pop("_bootstrap", None)  # It refers to the thread, which has read it by now.


def _context_for(thread: threading.Thread, tracker: Tracker) -> Context:
    """The context that the thread would have had, but for its place in the run."""
    context = copy_context() if getattr(sys.flags, "thread_inherit_context", 0) else Context()
    origins = (type(thread), getattr(thread, "_target", None))
    is_pools = any(getattr(each, "__module__", None) in _POOLS for each in origins)
    copy = outside_any_run(copy_context) if is_pools else tracker.bind(copy_context, shared=True)
    return context.run(copy)
