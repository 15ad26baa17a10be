"""The one way to start a thread, and the one way from a thread back to an event loop."""

import asyncio
import threading
from _thread import start_new_thread
from collections.abc import Callable
from contextvars import Context
from typing import TypeGuard

from stallwatch._system import greenlets

_OWN = "_stallwatch_own"
# gevent replaces `Thread` with a subclass, and not every thread is of that.
_ANY_THREAD = next(each for each in threading.Thread.__mro__ if each.__module__ == "threading")

# A thread whose class or target is from one of these modules serves a pool, and so every run.
_POOLS = {
    "anyio._backends._asyncio",
    "asyncio.unix_events",  # It waits for the end of any process.
    "concurrent.futures.process",
    "concurrent.futures.thread",
    "multiprocessing.pool",
    "multiprocessing.queues",
}


def start_thread(name: str, target: Callable[..., object], *args: object) -> threading.Thread:
    """Start a daemon thread with no context variables. Raises RuntimeError if there is none.

    A thread that is not a daemon would keep the interpreter from exiting for as long as it hung.
    """
    if greenlets.has_patched("threading"):
        target, args = greenlets.run_as_thread, (target, *args)
    # Not a subclass, which would keep to the class that gevent may have replaced since.
    thread = threading.Thread(target=target, args=args, name=f"stallwatch-{name}", daemon=True)
    vars(thread)[_OWN] = True
    # From Python 3.14 a thread may keep, for all its life, the context in which it was started.
    Context().run(thread.start)
    return thread


def start_real_thread(target: Callable[[], object]) -> None:
    """Like `start_thread`, but no greenlet, even if gevent has patched since this was imported."""

    def run() -> None:
        vars(threading.current_thread())[_OWN] = True
        target()

    start_new_thread(run, ())


def is_thread(value: object) -> TypeGuard[threading.Thread]:
    return isinstance(value, _ANY_THREAD)


def is_own(thread: threading.Thread) -> bool:
    """Whether it is stallwatch's, as opposed to one that an agent or its gateway started."""
    return _OWN in vars(thread)


def in_own_thread() -> bool:
    return is_own(threading.current_thread())


def serves_a_pool(thread: threading.Thread) -> bool:
    origins = (type(thread), getattr(thread, "_target", None))
    return any(getattr(each, "__module__", None) in _POOLS for each in origins)


def on_loop(loop: asyncio.AbstractEventLoop) -> bool:
    return asyncio._get_running_loop() is loop


def post(loop: asyncio.AbstractEventLoop, callback: Callable[..., object], *args: object) -> bool:
    """Have the loop call this soon, from any thread. False if the loop has been closed."""
    soon = loop.call_soon if on_loop(loop) else loop.call_soon_threadsafe
    try:
        soon(callback, *args, context=Context())
    except RuntimeError:
        return False
    return True
