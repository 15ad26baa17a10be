"""Working in a process that gevent has patched, where each thread is a greenlet.

Our threads and the event loop are greenlets there too. Real threads would not do: an agent shares
its host's pooled sockets, and gevent lets only one real thread wait on each. But asyncio and
`sys._current_frames` still know only of real threads, and this file makes up for that.
"""

import asyncio
import os
import sys
import threading
from collections.abc import Callable
from functools import cache
from types import FrameType
from typing import Any
from weakref import WeakValueDictionary

AFTER_PATCHING: list[Callable[[], object]] = []
"""What brings up to date all that was set up before gevent patched, as by `gunicorn --preload`."""

_LOOP = "_stallwatch_loop"
_seen: WeakValueDictionary[int, Any] = WeakValueDictionary()
"""The greenlets that have waited for anything, by the id that gevent gives them as threads."""


def has_patched(module: str) -> bool:
    monkey = sys.modules.get("gevent.monkey")
    return monkey is not None and bool(monkey.is_module_patched(module))


def new_loop() -> asyncio.AbstractEventLoop:
    """One that lets other greenlets run while it waits, which uvloop, for one, would not."""
    from gevent import get_hub
    from gevent.selectors import GeventSelector

    pid = os.getpid()

    class Selector(GeventSelector):  # type: ignore[misc]
        def select(self, timeout: float | None = None) -> Any:
            ready = super().select(timeout)
            if os.getpid() != pid:
                # A greenlet outlives a fork, and would read what is meant for the parent.
                self.close()
                threading.Event().wait()
            return ready

    _set_up(get_hub())
    return asyncio.SelectorEventLoop(Selector())


def run_as_thread(target: Callable[..., object], *args: object) -> None:
    """A greenlet outlives a fork, but `threading` forgets it there, and would fail at its end."""
    thread = threading.current_thread()
    target(*args)
    if threading.current_thread() is not thread:
        threading.Event().wait()


def innermost_frame(thread_id: int) -> FrameType | None:
    """Where a greenlet is. None if that is not the id of one."""
    if (greenlet := _seen.get(thread_id)) is None:
        return None
    return sys._getframe(1) if thread_id == threading.get_ident() else greenlet.gr_frame


@cache
def _set_up(hub: object) -> None:
    _follow_switches(hub)
    while AFTER_PATCHING:
        AFTER_PATCHING.pop()()


def _follow_switches(hub: object) -> None:
    """Have a running event loop be seen only by the greenlet that runs it.

    Only switches to and from gevent's hub count. A library such as SQLAlchemy switches between
    greenlets of its own inside one task, and those all need that task's loop.
    """
    import greenlet

    earlier = greenlet.gettrace()

    def on_switch(event: str, greenlets: tuple[Any, Any]) -> None:
        origin, target = greenlets
        if target is hub:
            if id(origin) not in _seen:
                _seen[id(origin)] = origin
            if (loop := asyncio._get_running_loop()) is not None:
                setattr(origin, _LOOP, (loop, _swap_task(loop, None)))
                asyncio._set_running_loop(None)
        elif (running := vars(target).pop(_LOOP, None)) is not None:
            asyncio._set_running_loop(running[0])
            _swap_task(*running)
        if earlier is not None:
            earlier(event, greenlets)

    greenlet.settrace(on_switch)


def _swap_task(loop: asyncio.AbstractEventLoop, task: object) -> object:
    """From Python 3.14 the current task is kept for each real thread, and not for each loop."""
    if sys.version_info >= (3, 14):
        return asyncio.tasks._swap_current_task(loop, task)  # type: ignore[attr-defined]
    return None
