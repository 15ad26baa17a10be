"""Who is waiting for whom, as far as tasks, futures and frames show it.

This is the one file that reads asyncio's private parts. Where they are not as expected, a function
here finds nothing. A stop then spares the work, as cancellation alone would.
"""

import asyncio
import concurrent.futures
import gc
import sys
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextvars import Context
from types import (
    AsyncGeneratorType,
    CoroutineType,
    FrameType,
    GeneratorType,
)
from typing import Any, TypeAlias

from stallwatch._system.holdings import (
    WAITING_CODE,
    can_be_waited_for,
    channel_of,
    fails_safe,
    held,
    in_hand,
    is_future,
    is_queue,
    is_waiting_code,
    lists_with,
    package_of,
    parts_of,
)
from stallwatch._system.threads import is_thread

Task: TypeAlias = "asyncio.Task[Any]"

_SHAREABLE = (concurrent.futures.Future, asyncio.Event, threading.Event)
# The names under which the code that does the waiting keeps what it waits for.
_ONE, _SEVERAL = ("self", "fut", "future", "task", "done"), "fs"
_TAKING = ("get", "receive", "_wait_for_one")


def awaited_frames(awaitable: object) -> Iterator[FrameType]:
    while awaitable is not None:
        frame = None
        if isinstance(awaitable, CoroutineType):
            frame, awaitable = awaitable.cr_frame, awaitable.cr_await
        elif isinstance(awaitable, AsyncGeneratorType):
            frame, awaitable = awaitable.ag_frame, awaitable.ag_await
        elif isinstance(awaitable, GeneratorType):
            frame, awaitable = awaitable.gi_frame, awaitable.gi_yieldfrom
        elif type(awaitable).__name__ == "async_generator_asend":
            # One step of an `async for`. Only the collector can see which generator it is of.
            awaitable = next(iter(gc.get_referents(awaitable)), None)
        else:
            return
        if frame is not None:
            yield frame


def context_of(task: "Task | None") -> Context:
    """The context variables of a task, seen from outside it."""
    if sys.version_info >= (3, 12) and task is not None:
        return task.get_context()
    for each in gc.get_referents(task):  # Only the collector can see them.
        if type(each) is Context:
            return each
    return Context()


def has_callbacks(task: Task) -> bool:
    return bool(_callbacks_of(task))


def contexts_of(task: Task) -> list[Context]:
    """Its own, and those of all who will hear of its end."""
    return [context_of(task), *(entry[-1] for entry in _callbacks_of(task))]


@fails_safe
def waited_for(frames: Sequence[FrameType], task: "Task | None" = None) -> list[Any]:
    """The futures, tasks, threads, queues, events and pools that a task or a thread is blocked on.

    It does not look behind `shield`. It gives a queue only to one who is waiting for an item.
    """
    ahead = [getattr(task, "_fut_waiter", None)]
    for frame in reversed(frames):
        if not is_waiting_code(frame):
            ahead += _next_in_line(frames[: frames.index(frame) + 1][-2:], ahead)
            ahead += _simple_queues(frame) if frame is frames[-1] and not task else ()
            break
        names, code = frame.f_locals, frame.f_code
        if code.co_qualname == "Thread.start":  # It waits for the thread to begin, not to end.
            return []
        for each in map(names.get, _ONE):
            if each is not None and (code.co_name in _TAKING or not is_queue(each)):
                ahead.append(channel_of(each))
        ahead += names.get(_SEVERAL) or ()
        if "TaskGroup." in code.co_qualname:
            ahead += getattr(names.get("self"), "_tasks", ())
    found: dict[object, None] = {}
    for each in ahead:
        if each is task or not can_be_waited_for(each) or each in found:
            continue
        if not is_future(each):
            found[each] = None
        elif not each.done():
            found[each] = None
            ahead += () if isinstance(each, asyncio.Task) else _behind(each)
    return list(found)


def _simple_queues(caller: FrameType) -> list[Any]:
    """A SimpleQueue is written in C, so the wait for it has no frame."""
    values = caller.f_locals.values() if "get" in caller.f_code.co_names else ()
    return [each for each in values if is_queue(each) and not isinstance(each, asyncio.Queue)]


def _next_in_line(callers: Sequence[FrameType], found: list[Any]) -> list[Any]:
    """Whoever waits for the work in a list one by one is waiting for all that no other is."""
    lists = lists_with([each for each in found if each is not None], callers)
    listed = (each for items in lists for each in items if _is_work(each))
    return [each for each in listed if not (count_waiters(each) or waiters_of(each))]


@fails_safe
def polled(frames: Sequence[FrameType]) -> Iterator[object]:
    """The work in hand of any code that both sleeps and asks whether something has ended."""
    for frame in frames:
        names = frame.f_code.co_names
        if ("done" in names or "is_alive" in names) and any("sleep" in name for name in names):
            for each in filter(_is_work, in_hand([frame])):
                yield from _behind(each) or [each]


def _is_work(thing: object) -> bool:
    """A bare future of an event loop stands for no work that can be found."""
    is_runner = isinstance(thing, asyncio.Task | concurrent.futures.Future) or is_thread(thing)
    return is_runner or (is_future(thing) and bool(_behind(thing)))


def all_done(queue: object) -> object:
    """What those who `join` this queue are waiting for."""
    return getattr(queue, "_finished", None) or getattr(queue, "all_tasks_done", None)


def _behind(future: Any) -> list[Any]:
    """The futures for which this one stands: those of `gather`, or a pool's."""
    return getattr(future, "_children", None) or _chained_to(future, "cancel")


@fails_safe
def only_watched(frame: FrameType) -> Iterable[Task]:
    """The tasks that this frame of `asyncio.wait` is racing against a bare future.

    So a client waits for its reply, and notices if the connection's reader ends meanwhile.
    """
    names = frame.f_locals
    tasks = {each for each in names["fs"] if isinstance(each, asyncio.Task)}
    has_bare_future = any(not _behind(each) for each in set(names["fs"]) - tasks)
    return tasks if has_bare_future and names["return_when"] == asyncio.FIRST_COMPLETED else ()


def count_waiters(thing: object) -> int:
    """For an event or a pool's future, which does not show whose its waiters are."""
    return len(_waiting_on(thing)) if isinstance(thing, _SHAREABLE) else 0


@fails_safe
def _waiting_on(thing: Any) -> list[object]:
    if isinstance(thing, asyncio.Event):
        return list(thing._waiters)
    if isinstance(thing, threading.Event):
        return list(thing._cond._waiters)  # type: ignore[attr-defined]
    return [*thing._waiters, *thing._condition._waiters, *twins_of(thing)]


@fails_safe
def loops_own_tasks(frames: Sequence[FrameType]) -> Iterator[Task]:
    """The tasks for which a thread is running an event loop, as under `asyncio.run`."""
    for frame in filter(is_waiting_code, frames):
        if frame.f_code.co_name in ("run", "run_until_complete"):
            names = frame.f_locals
            yield from (
                t for t in map(names.get, ("task", "future")) if isinstance(t, asyncio.Task)
            )


@fails_safe
def reports_to(task: Task) -> Iterator[object]:
    """Where `as_completed` will put this task when it is done."""
    for callback, _ in _callbacks_of(task):
        if getattr(callback, "__module__", None) == "asyncio.tasks":
            yield from filter(is_queue, held([callback], 2))


@fails_safe
def waiters_of(task: object) -> Iterator[Task]:
    """The tasks that wait for this one, or hold the task group that it is in. Not past `shield`."""
    ahead: list[Any] = [task]
    for future in ahead:
        for callback, _ in _callbacks_of(future):
            if isinstance(waiter := getattr(callback, "__self__", None), asyncio.Task):
                yield waiter
                continue
            function = getattr(callback, "func", callback)
            is_asyncios = package_of(getattr(function, "__module__", "")) in WAITING_CODE
            if not is_asyncios or "shield" in getattr(function, "__qualname__", ""):
                continue
            for each in parts_of(callback):
                if isinstance(each, asyncio.Future):
                    ahead += () if isinstance(each, asyncio.Task) or each in ahead else [each]
                elif isinstance(each, asyncio.TaskGroup):
                    yield each._parent_task  # type: ignore[attr-defined]
                elif type(each).__name__ == "TaskGroup":  # That of anyio.
                    yield each.cancel_scope._host_task  # type: ignore[attr-defined]


def twins_of(job: object) -> list[Any]:
    """The futures of an event loop that stand for a pool's future."""
    return _chained_to(job, "set_state")


def _chained_to(future: Any, purpose: str) -> list[Any]:
    """Two futures are chained by callbacks that pass a cancellation one way and a result back."""
    found = []
    for entry in _callbacks_of(future) or list(getattr(future, "_done_callbacks", ())):
        callback = entry[0] if isinstance(entry, tuple) else entry
        if purpose in getattr(getattr(callback, "func", callback), "__name__", ""):
            found += [f for f in parts_of(callback) if is_future(f) and f is not future]
    return found


def _callbacks_of(future: object) -> Sequence[Any]:
    return getattr(future, "_callbacks", None) or ()


def may_be_job(thing: object) -> bool:
    """Whether a thread may be working for it. anyio's keeps a bare future until its job ends."""
    if isinstance(thing, concurrent.futures.Future):
        return not thing.done()
    if is_thread(thing):
        return thing in threading.enumerate()
    return is_future(thing) and not isinstance(thing, asyncio.Task)
