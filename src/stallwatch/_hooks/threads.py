"""The threads that a run hands work to: pools, which do its jobs, and plain threads.

That covers `asyncio.to_thread`, `run_in_executor`, and the sync code that Starlette and Pydantic AI
call through anyio. Nothing here touches `Thread.run`, which subclasses and other tools replace.
"""

import asyncio
import concurrent.futures
import socket
import sys
import threading
import time
from collections.abc import Callable
from contextvars import Context, ContextVar, copy_context
from functools import cache, partial
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary, ref

from stallwatch._core.errors import Interrupted, Stalled
from stallwatch._patching import (
    Patches,
    as_no_runs_job,
    contain_faults,
    in_run,
    outside_any_run,
    post,
    serves_a_pool,
)
from stallwatch._tracking.tracker import Tracker, current

_MOST_EXTRA_THREADS = 256
_ANYIO_TOKENS = 40
_CANCELS_ARRIVE_IN = 0.2
"""A place that we free in a pool stays taken for so long. Otherwise it would go to a queued job
whose cancellation is still on its way, and which but for us would never have begun.
"""

_Job = concurrent.futures.Future[Any]

# The size that a default pool had, once that has had to grow.
_sizes: WeakKeyDictionary[Any, int] = WeakKeyDictionary()
_wants_loops_pool: ContextVar[bool] = ContextVar("stallwatch.loops_pool", default=False)


def install(module: ModuleType, patches: Patches) -> None:
    wrap = partial(patches.wrap, only_in_run=True)
    if module is threading:
        wrap(module.Thread, "start", _start)
        if "start" in vars(module.Timer):  # OpenTelemetry puts one there, which goes around ours.
            wrap(module.Timer, "start", _start)
    elif module.__name__ == "concurrent.futures.process":
        wrap(module.ProcessPoolExecutor, "submit", _submit_to_processes)
    elif module.__name__ == "uvloop":
        wrap(module.Loop, "run_in_executor", _run_in_executor)
    elif module.__name__ == "concurrent.futures.thread":
        wrap(module.ThreadPoolExecutor, "submit", _submit)
        wrap(asyncio.BaseEventLoop, "run_in_executor", _run_in_executor)
    else:
        wrap(module.AsyncIOBackend, "run_sync_in_worker_thread", _run_sync)


async def _run_sync(wrapped: Any, backend: Any, args: Any, kwargs: Any) -> Any:
    if not args:
        return await wrapped(**kwargs)
    if kwargs.get("abandon_on_cancel") is False and not (once_cut := _OnceCut(current())):
        kwargs = {**kwargs, "abandon_on_cancel": once_cut}
    limiter = kwargs.get("limiter") or backend.current_default_thread_limiter()
    job = _job(partial(_call_and_linger, lambda: limiter.statistics().tasks_waiting, args[0]))
    ended = concurrent.futures.Future[None]()

    def call(*arguments: Any) -> Any:
        ended.set_running_or_notify_cancel()
        try:
            return job(*arguments)
        finally:
            ended.set_result(None)

    try:
        return await wrapped(call, *args[1:], **kwargs)
    except asyncio.CancelledError:
        if ended.running() and kwargs.get("limiter") is None:
            with contain_faults("threads"):
                _if_it_goes_on(ended, _add_token, limiter)
        raise


def _if_it_goes_on(job: _Job, make_room: Callable[[Any, _Job], None], pool: object) -> None:
    """A job that is given up while it runs may never end, so its pool gets one place more."""

    def look() -> None:
        with contain_faults("threads"):
            if (running := job_ref()) is not None and not running.done():
                make_room(pool, running)

    job_ref = ref(job)
    asyncio.get_running_loop().call_later(_CANCELS_ARRIVE_IN, look, context=Context())


def _add_token(limiter: Any, job: _Job) -> None:
    """From anyio 4.17, a job that was given up keeps its token until it ends."""

    def change(by: int) -> None:
        limiter.total_tokens += by

    loop, size = asyncio.get_running_loop(), _sizes.setdefault(limiter, limiter.total_tokens)
    if size == _ANYIO_TOKENS and limiter.total_tokens < size + _MOST_EXTRA_THREADS:
        change(1)
        job.add_done_callback(lambda _: post(loop, change, -1))


def _job(function: Any) -> Any:
    tracker = in_run()
    return tracker.bind(partial(_call, function)) if tracker else partial(as_no_runs_job, function)


class _OnceCut:
    """True once the caller has been cut. anyio asks again when a task is cancelled, and from 4.17
    on goes on waiting for the thread unless it may abandon it.
    """

    def __init__(self, tracker: Tracker) -> None:
        self._tracker = tracker

    def __bool__(self) -> bool:
        try:
            self._tracker.checkpoint()
        except (Interrupted, Stalled):
            return True
        return False


def _submit(wrapped: Any, pool: Any, args: Any, kwargs: Any) -> Any:
    if not args or _pickles_its_jobs(pool):
        return wrapped(*args, **kwargs)
    is_tasks = asyncio._get_running_loop() is not None  # A thread's wait cancels nothing.
    is_wanted = partial(_has_queued_jobs, ref(pool))
    job = _job(partial(_call_and_linger, is_wanted, args[0]) if is_tasks else args[0])
    # The pool may start a thread now, which must inherit nothing.
    future = outside_any_run(wrapped)(job, *args[1:], **kwargs)
    with contain_faults("threads"):
        current().started(future, f"job {_name_of(args[0])}", bound=job)
        if _is_loops_own(pool):
            future.cancel = partial(_cancel, ref(pool), ref(future))
    return future


def _has_queued_jobs(pool_ref: Any) -> bool:
    return (pool := pool_ref()) is not None and not pool._work_queue.empty()


def _submit_to_processes(wrapped: Any, pool: Any, args: Any, kwargs: Any) -> Any:
    future = outside_any_run(wrapped)(*args, **kwargs)
    if (tracker := in_run()) is not None and args:
        with contain_faults("threads"):
            tracker.started(future, f"job {_name_of(args[0])}")
    return future


def _name_of(function: Any) -> str:
    while isinstance(function, partial):  # `to_thread` submits the `run` of a context.
        is_in_context = isinstance(getattr(function.func, "__self__", None), Context)
        function = function.args[0] if is_in_context and function.args else function.func
    return getattr(function, "__qualname__", type(function).__name__)


def _is_loops_own(pool: Any) -> bool:
    """Whether an event loop made this pool for itself. uvloop shows that only by using it."""
    if not _wants_loops_pool.get():
        return False
    if isinstance(asyncio._get_running_loop(), asyncio.BaseEventLoop):
        return bool(pool._thread_name_prefix == "asyncio")
    return pool in _sizes or pool._max_workers == _default_size()


@cache
def _default_size() -> int:
    return concurrent.futures.ThreadPoolExecutor()._max_workers


def _cancel(pool_ref: Any, future_ref: Any) -> bool:
    future, pool = future_ref(), pool_ref()
    is_first = vars(future).pop("cancel", None) is not None
    if (is_cancelled := future.cancel()) or future.done() or pool is None or not is_first:
        return bool(is_cancelled)
    with contain_faults("threads"):
        _if_it_goes_on(future, _add_thread, pool)
    return False


def _add_thread(pool: Any, job: _Job) -> None:
    if pool._max_workers < _sizes.setdefault(pool, pool._max_workers) + _MOST_EXTRA_THREADS:
        _resize(pool, 1)
        job.add_done_callback(lambda _: _resize(pool, -1))


def _resize(pool: Any, change: int) -> None:
    with pool._shutdown_lock:
        pool._max_workers += change
        if change > 0 and not pool._shutdown and not pool._work_queue.empty():
            outside_any_run(pool._adjust_thread_count)()


def _call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A pool calls what it is given, even a coroutine function, and awaits nothing."""
    return function(*args, **kwargs)


def _call_and_linger(
    is_wanted: Callable[[], object], function: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """If a cut frees the job while its place `is_wanted`, it keeps that place for a moment."""
    was_cut = (tracker := current()).is_cleaning_up
    try:
        return function(*args, **kwargs)
    finally:
        with contain_faults("threads"):
            if not was_cut and tracker.is_cleaning_up and is_wanted():
                time.sleep(_CANCELS_ARRIVE_IN)


def _pickles_its_jobs(pool: object) -> bool:
    module = sys.modules.get("concurrent.futures.interpreter")  # From Python 3.14.
    return isinstance(pool, getattr(module, "InterpreterPoolExecutor", ()))


def _run_in_executor(wrapped: Any, loop: Any, args: Any, kwargs: Any) -> Any:
    """The loop's look-up of a name keeps no run live. It changes nothing, and may be shared."""
    look_ups = (socket.getaddrinfo, socket.getnameinfo, getattr(loop, "_getaddrinfo_debug", None))
    is_look_up = len(args) > 1 and args[1] in look_ups
    token = _wants_loops_pool.set(bool(args) and args[0] is None)
    try:
        return (current().bind(wrapped, shared=True) if is_look_up else wrapped)(*args, **kwargs)
    finally:
        _wants_loops_pool.reset(token)


def _start(wrapped: Any, thread: Any, args: Any, kwargs: Any) -> Any:
    if (tracker := in_run()) is None:
        return wrapped(*args, **kwargs)
    try:
        with contain_faults("threads"):
            context = _context_for(thread, tracker)
            if not serves_a_pool(thread):
                tracker.started(thread, f"thread {thread.name}")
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
    is_pools = serves_a_pool(thread)
    copy = outside_any_run(copy_context) if is_pools else tracker.bind(copy_context, shared=True)
    return context.run(copy)
