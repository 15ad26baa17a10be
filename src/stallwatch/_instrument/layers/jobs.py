"""`ThreadPoolExecutor`, and so `asyncio.to_thread` and `run_in_executor`."""

import asyncio
import socket
import sys
from types import ModuleType
from typing import Any

from stallwatch._instrument.patches import Patches
from stallwatch._tracking.jobs import as_job
from stallwatch._tracking.tracker import CURRENT, NO_TRACKER, caller_context, current

_Args = tuple[Any, ...]
_Kwargs = dict[str, Any]


def install(module: ModuleType, patches: Patches) -> None:
    patches.wrap(module.ThreadPoolExecutor, "submit", _submit)
    patches.wrap(asyncio.BaseEventLoop, "run_in_executor", _run_in_executor)


def _submit(wrapped: Any, pool: Any, args: _Args, kwargs: _Kwargs) -> Any:
    if current() is NO_TRACKER or not args or _pickles_its_jobs(pool):
        return wrapped(*args, **kwargs)
    job = as_job(args[0])
    token = CURRENT.set(NO_TRACKER)  # The pool may start a thread now, which must inherit nothing.
    try:
        return wrapped(job, *args[1:], **kwargs)
    finally:
        CURRENT.reset(token)


def _pickles_its_jobs(pool: object) -> bool:
    module = sys.modules.get("concurrent.futures.interpreter")  # From Python 3.14.
    return isinstance(pool, getattr(module, "InterpreterPoolExecutor", ()))


def _run_in_executor(wrapped: Any, loop: Any, args: _Args, kwargs: _Kwargs) -> Any:
    """The loop's look-up of a name is no job. It changes nothing, and runs may be sharing it."""
    if current() is not NO_TRACKER and len(args) > 1:
        in_debug_mode = getattr(loop, "_getaddrinfo_debug", None)
        if args[1] in (socket.getaddrinfo, socket.getnameinfo, in_debug_mode):
            return caller_context().run(wrapped, *args, **kwargs)
    return wrapped(*args, **kwargs)
