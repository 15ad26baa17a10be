"""What a task, a thread or a queue's item has in hand, as far as frames and references show it.

No search goes far, and one that fails finds nothing.
"""

import asyncio
import concurrent.futures
import functools
import gc
import inspect
import queue
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from contextvars import Context
from types import (
    CellType,
    FrameType,
    FunctionType,
    ModuleType,
)
from typing import Any, ParamSpec, TypeGuard, TypeVar

from stallwatch._system.threads import is_thread

P = ParamSpec("P")
T = TypeVar("T")

_FUTURES = (asyncio.Future, concurrent.futures.Future)
_QUEUES = (asyncio.Queue, queue.Queue, queue.SimpleQueue)
WAITING_CODE = frozenset({"anyio", "asyncio", "concurrent", "queue", "threading", "uvloop"})
# These lead to all that a program has, so nothing is held through them.
_OPAQUE = (ModuleType, type, FrameType, Context, asyncio.AbstractEventLoop, *_FUTURES, *_QUEUES)
_TABLES = (dict, list, set, deque)
_MOST_HELD = 2000


def fails_safe(function: Callable[P, Iterable[T]]) -> Callable[P, list[T]]:
    @functools.wraps(function)
    def found(*args: P.args, **kwargs: P.kwargs) -> list[T]:
        try:
            return list(function(*args, **kwargs))
        except Exception:  # Or another thread has changed what was being read.
            return []

    return found


@fails_safe
def given_to(runner: object, frames: Sequence[FrameType], depth: int = 3) -> Iterator[object]:
    """What a task or a thread holds through the arguments and the closure that it began with."""
    own = _own_code(frames)
    # A thread that has only just been started has not yet called its target.
    roots: list[object] = list(vars(runner).values()) if is_thread(runner) and not own else []
    for root in own[:1]:
        arguments = inspect.getargvalues(root)
        names = (*arguments.args, arguments.varargs, arguments.keywords, *root.f_code.co_freevars)
        roots += [arguments.locals.get(name) for name in names if name]
    return held(roots, depth)


def serves_simple_queue(runner: object, frames: Sequence[FrameType]) -> bool:
    """Whether it is a thread that takes its work from the one queue which cannot be hooked."""
    takes = any("get" in frame.f_code.co_names for frame in _own_code(frames)[:1])
    given = given_to(runner, frames, depth=1) if takes and is_thread(runner) else []
    return any(type(each).__name__ == "SimpleQueue" for each in given)


def serves_deque(runner: object, frames: Sequence[FrameType]) -> bool:
    """Whether it takes its work from a deque that it was given, which cannot be hooked either."""
    takes = any("popleft" in frame.f_code.co_names for frame in _own_code(frames)[:1])
    return takes and deque in map(type, given_to(runner, frames, depth=1))


@fails_safe
def in_hand(frames: Sequence[FrameType]) -> Iterator[object]:
    """The local variables of these frames, and the items of those that are tuples."""
    for value in (value for frame in _own_code(frames) for value in frame.f_locals.values()):
        yield channel_of(value)
        yield from value if type(value) is tuple else ()


def is_in_batch(things: Sequence[object], frames: Sequence[FrameType]) -> bool:
    """Whether these frames have one of these in a list, beside others."""
    return any(len(items) > 1 for items in lists_with(things, _own_code(frames)))


@fails_safe
def lists_with(things: Sequence[object], frames: Sequence[FrameType]) -> Iterator[list[object]]:
    wanted = set(map(id, things))
    for value in (value for frame in frames for value in frame.f_locals.values()):
        if type(value) in (list, dict) and len(value) <= _MOST_HELD:
            items = [*value, *value.values()] if type(value) is dict else list(value)
            if not wanted.isdisjoint(map(id, items)):
                yield [each for each in items if type(each) in map(type, things)]


@fails_safe
def held_by(item: object) -> Iterator[object]:
    return held([item], 2)


def expects_reply(item: object) -> bool:
    """Whether an item of a queue comes with a place for its reply, and so is surely a request."""
    return any(is_queue(each) or (is_future(each) and not each.done()) for each in held_by(item))


def held(roots: list[object], depth: int) -> Iterator[object]:
    """These objects, and all that they refer to in so many steps.

    It does not look into a table that it comes to. That is where a host keeps every chat's things.
    """
    ahead, seen = [(each, depth) for each in roots], set[int]()
    for each, left in ahead:
        if id(each) in seen or isinstance(each, str | bytes | int | float):
            continue
        seen.add(id(each))
        yield channel_of(each)
        is_closed = isinstance(each, _OPAQUE) or (left < depth and isinstance(each, _TABLES))
        if left and len(ahead) < _MOST_HELD and not is_closed:
            ahead += [(part, left - 1) for part in parts_of(each)[:_MOST_HELD]]


def parts_of(value: object) -> list[object]:
    """A closure's cells and an instance's dictionary are no step of their own."""
    if type(value) is FunctionType:
        parts: list[object] = [*(value.__closure__ or ()), *(value.__defaults__ or ())]
    elif isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    else:
        parts = gc.get_referents(value)
        with suppress(AttributeError):
            parts += object.__getattribute__(value, "__dict__").values()
    return [
        v for part in parts for v in (gc.get_referents(part) if type(part) is CellType else (part,))
    ]


def is_called_by_a_pool() -> bool:
    """Whether a pool's own code has called the hooked function which this is called in."""
    frame: FrameType | None = sys._getframe()
    while frame and package_of(frame.f_globals.get("__name__")) == "stallwatch":
        frame = frame.f_back
    caller = frame and package_of(frame.f_globals.get("__name__"))
    return caller in ("anyio", "concurrent")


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
    return isinstance(value, kinds) or "MemoryObject" in type(value).__name__


def is_future(value: object) -> TypeGuard["asyncio.Future[Any] | concurrent.futures.Future[Any]"]:
    return isinstance(value, _FUTURES)


def can_be_waited_for(value: object) -> bool:
    """Whether it can be remembered by its identity, without being kept alive."""
    kind: Any = type(value)
    return bool(kind.__weakrefoffset__) and kind.__hash__ is object.__hash__


def _own_code(frames: Sequence[FrameType]) -> list[FrameType]:
    return [frame for frame in frames if not is_waiting_code(frame)]


def is_waiting_code(frame: FrameType) -> bool:
    """Whether it is of the code that does the waiting, or is one of our hooks around that."""
    package = package_of(frame.f_globals.get("__name__"))
    return package in WAITING_CODE or package in ("gevent", "stallwatch")


@functools.lru_cache(maxsize=1024)
def package_of(module: object) -> str:
    return str(module).partition(".")[0]
