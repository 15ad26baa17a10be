"""Who is waiting for whom, as far as tasks, futures and frames show it.

This is the one file that reads asyncio's private parts. Where they are not as expected, a function
here finds nothing. A stop then spares the work, as cancellation alone would.
"""

import asyncio
import concurrent.futures
import functools
import gc
import inspect
import queue
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import Context
from types import AsyncGeneratorType, CellType, CoroutineType, FrameType, GeneratorType, ModuleType
from typing import Any, ParamSpec, TypeAlias, TypeVar

Task: TypeAlias = "asyncio.Task[Any]"
P = ParamSpec("P")
T = TypeVar("T")

_FUTURES = (asyncio.Future, concurrent.futures.Future)
_QUEUES = (asyncio.Queue, queue.Queue, queue.SimpleQueue)
_WAITING_CODE = ("asyncio.", "anyio.", "concurrent.futures.", "queue", "threading", "uvloop")
# The names under which that code keeps what it waits for: one thing, or several.
_ONE, _SEVERAL = ("self", "fut", "future", "task", "done"), ("fs",)
# These lead to all that a program has, so nothing is held through them.
_OPAQUE = (ModuleType, type, FrameType, Context, asyncio.AbstractEventLoop, *_FUTURES, *_QUEUES)
_MOST_HELD = 2000


def _fails_safe(function: Callable[P, Iterable[T]]) -> Callable[P, list[T]]:
    @functools.wraps(function)
    def found(*args: P.args, **kwargs: P.kwargs) -> list[T]:
        try:
            return list(function(*args, **kwargs))
        except Exception:  # Or another thread has changed what was being read.
            return []

    return found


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
    # Before Python 3.12, only the collector can see them.
    return next((each for each in gc.get_referents(task) if isinstance(each, Context)), Context())


@_fails_safe
def waited_for(frames: Sequence[FrameType], task: "Task | None" = None) -> Iterator[Any]:
    """The futures, tasks, threads, queues, events and pools that a task or a thread is blocked on.

    It does not look behind `shield`.
    """
    ahead = [getattr(task, "_fut_waiter", None)]
    for frame in reversed(frames):
        if not _is_waiting_code(frame):
            # A SimpleQueue is written in C, so the wait for it has no frame.
            may_get = frame is frames[-1] and task is None and "get" in frame.f_code.co_names
            ahead += filter(is_queue, frame.f_locals.values() if may_get else ())
            break
        names = frame.f_locals
        ahead += [names.get(name) for name in _ONE]
        ahead += [each for name in _SEVERAL for each in names.get(name) or ()]
        if "TaskGroup." in frame.f_code.co_qualname:
            ahead += getattr(names.get("self"), "_tasks", ())
    seen: set[int] = set()
    for each in ahead:
        if hasattr(type(each), "__weakref__") or isinstance(each, _FUTURES + _QUEUES):
            if id(each) in seen or each is task or (isinstance(each, _FUTURES) and each.done()):
                continue
            seen.add(id(each))
            yield channel_of(each)
            if isinstance(each, _FUTURES) and not isinstance(each, asyncio.Task):
                ahead += getattr(each, "_children", ())  # The future of `gather` has some.
                ahead += _chained_to(each, "cancel")


@_fails_safe
def loops_own_tasks(frames: Sequence[FrameType]) -> Iterator[Task]:
    """The tasks for which a thread is running an event loop, as under `asyncio.run`."""
    for frame in filter(_is_waiting_code, frames):
        if frame.f_code.co_name in ("run", "run_until_complete"):
            names = frame.f_locals
            yield from (
                t for t in map(names.get, ("task", "future")) if isinstance(t, asyncio.Task)
            )


@_fails_safe
def reports_to(task: Task) -> Iterator[object]:
    """Where `as_completed` will put this task when it is done."""
    for callback, _ in getattr(task, "_callbacks", None) or ():
        if getattr(callback, "__module__", None) == "asyncio.tasks":
            yield from filter(is_queue, _held([callback], 2))


@_fails_safe
def waiters_of(task: Task) -> Iterator[Task]:
    """The tasks that wait for this one, or hold the task group that it is in. Not past `shield`."""
    ahead: list[Any] = [task]
    for future in ahead:
        for callback, _ in getattr(future, "_callbacks", None) or ():
            if isinstance(waiter := getattr(callback, "__self__", None), asyncio.Task):
                yield waiter
                continue
            function = getattr(callback, "func", callback)
            module, name = (str(getattr(function, a, "")) for a in ("__module__", "__qualname__"))
            if module.startswith(_WAITING_CODE) and "shield" not in name:
                for each in _held([callback], 1):
                    scope = getattr(each, "cancel_scope", None)
                    host = getattr(each, "_parent_task", getattr(scope, "_host_task", None))
                    yield from [host] if isinstance(host, asyncio.Task) else []
                    is_relay = asyncio.isfuture(each) and not isinstance(each, asyncio.Task)
                    ahead += [each] if is_relay and each not in ahead else []


@_fails_safe
def contexts_waiting_for(task: Task) -> Iterator[Context]:
    """Those of all who will hear of its end."""
    return (context for _, context in getattr(task, "_callbacks", None) or ())


def twins_of(job: object) -> list[Any]:
    """The futures of an event loop that stand for a pool's future."""
    return _chained_to(job, "set_state")


@_fails_safe
def _chained_to(future: Any, purpose: str) -> Iterator[Any]:
    """Two futures are chained by callbacks that pass a cancellation one way and a result back."""
    entries = getattr(future, "_callbacks", None) or getattr(future, "_done_callbacks", ())
    for entry in entries:
        callback = entry[0] if isinstance(entry, tuple) else entry
        name = getattr(getattr(callback, "func", callback), "__name__", "")
        if purpose in name:
            yield from (
                f for f in _held([callback], 1) if isinstance(f, _FUTURES) and f is not future
            )


@_fails_safe
def given_to(runner: "Task | threading.Thread", frames: Sequence[FrameType]) -> Iterator[object]:
    """What a task or a thread holds through the arguments and the closure that it began with."""
    root = next((frame for frame in frames if not _is_waiting_code(frame)), None)
    roots: list[object] = [] if isinstance(runner, asyncio.Task) else list(vars(runner).values())
    if root is not None:
        arguments = inspect.getargvalues(root)
        names = (*arguments.args, arguments.varargs, arguments.keywords, *root.f_code.co_freevars)
        roots += [arguments.locals.get(name) for name in names if name]
    return _held(roots, 3)


@_fails_safe
def in_hand(frames: Sequence[FrameType]) -> Iterator[object]:
    """The local variables of these frames, and the items of those that are tuples."""
    for value in (value for frame in frames for value in frame.f_locals.values()):
        yield from value if type(value) is tuple else (value,)


@_fails_safe
def held_by(item: object) -> Iterator[object]:
    return _held([item], 2)


def _held(roots: list[object], depth: int) -> Iterator[object]:
    """These objects, and all that they refer to in so many steps."""
    ahead, seen = [(each, depth) for each in roots], set[int]()
    for each, left in ahead:
        if id(each) in seen or isinstance(each, str | bytes | int | float):
            continue
        seen.add(id(each))
        yield channel_of(each)
        if left and len(ahead) < _MOST_HELD and not isinstance(each, _OPAQUE):
            ahead += [(part, left - 1) for part in _parts_of(each)[:_MOST_HELD]]


def _parts_of(value: object) -> list[object]:
    """A closure's cells and an instance's dictionary are no step of their own."""
    if inspect.isfunction(value):
        parts: list[object] = [*(value.__closure__ or ()), *(value.__defaults__ or ())]
    elif isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    else:
        parts = gc.get_referents(value)
    if type(value).__dictoffset__:
        parts += [v for part in parts if type(part) is dict for v in part.values()]
    return [
        v for part in parts for v in (gc.get_referents(part) if type(part) is CellType else (part,))
    ]


def channel_of(value: T) -> T:
    """The two ends of one of anyio's streams are one queue."""
    is_end = type(value).__name__ in ("MemoryObjectSendStream", "MemoryObjectReceiveStream")
    return getattr(value, "_state", value) if is_end else value


def size_of(channel: Any) -> int:
    if hasattr(channel, "qsize"):
        return int(channel.qsize())
    return len(channel.buffer) + len(channel.waiting_senders)


def is_queue(value: object) -> bool:
    kinds = (*_QUEUES, queue.Queue, queue.SimpleQueue)  # gevent may have replaced these since.
    return isinstance(value, kinds) or type(value).__name__.endswith("MemoryObjectStreamState")


def _is_waiting_code(frame: FrameType) -> bool:
    """Whether it is of the code that does the waiting, or is one of our hooks around that."""
    module = str(frame.f_globals.get("__name__"))
    return module.startswith((*_WAITING_CODE, "gevent.", "stallwatch."))
