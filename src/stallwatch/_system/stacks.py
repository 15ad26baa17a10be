"""Where a thread or a task is, as text."""

import asyncio
import gc
import operator
import sys
import traceback
from collections.abc import Iterator
from contextvars import Context
from functools import lru_cache
from itertools import islice
from types import AsyncGeneratorType, CoroutineType, FrameType, GeneratorType
from typing import Any

from stallwatch._core.text import indented

_SHOWN = 40
_MOST_FUTURES = 1000
_MOST_BRANCHES = 8
_MOST_OTHER_TASKS = 4
_place_of = operator.attrgetter("f_code.co_filename", "f_lineno", "f_code.co_name")
_WAITERS = {"wait_for", "_wait", "TaskGroup.__aexit__", "TaskGroup._aexit"}


def thread_frames(thread_id: int) -> list[FrameType]:
    """The frames of a thread, outermost first."""
    if sys.version_info >= (3, 12) or not gc.isenabled():
        innermost = sys._current_frames().get(thread_id)
    else:
        # On Python 3.11 the collector can run inside `_current_frames`, which holds the lock on the
        # list of threads. If a thread starts or ends just then, the process freezes for good.
        # No bytecode runs between these three calls, so no other thread finds the collector off.
        calls: Any = (gc.disable, sys._current_frames, gc.enable)
        try:
            innermost = list(map(operator.call, calls))[1].get(thread_id)
        except BaseException:
            gc.enable()
            raise
    return [frame for frame, _ in traceback.walk_stack(innermost)][::-1] if innermost else []


def context_of(task: "asyncio.Task[Any] | None") -> Context:
    """The context variables of a task, seen from outside it."""
    # Before Python 3.12, only the collector can see them.
    return next((each for each in gc.get_referents(task) if isinstance(each, Context)), Context())


def task_stack(task: asyncio.Future[Any], skip: int = 0) -> str:
    """Where a task is, without its first `skip` frames, going on into the tasks that it awaits.

    The deepest of those comes first. Any may be the one that hangs, so a few others follow.
    """
    first, *others = sorted(_branches(task), key=len, reverse=True)
    stack = format_frames(first[skip:])
    if not others:
        return stack
    apart = ([frame for frame in branch if frame not in first] for branch in others)
    texts = (format_frames(frames) for frames in apart if not all(map(_is_asyncios, frames)))
    shown = list(dict.fromkeys(texts))[:_MOST_OTHER_TASKS]
    return "\n  In another task:\n".join([stack, *shown])


def _branches(task: asyncio.Future[Any]) -> list[list[FrameType]]:
    """The frames, outermost first, from a task to each place at which it is held up."""
    found: list[list[FrameType]] = []
    ahead: list[tuple[list[FrameType], object]] = [([], task)]
    seen: set[int] = set()  # Two tasks can await each other.
    while ahead:
        frames, future = ahead.pop()
        seen.add(id(future))
        if isinstance(future, asyncio.Task):
            frames = [*frames, *awaited_frames(future.get_coro())]
            awaited = _waited_for(frames) or [getattr(future, "_fut_waiter", None)]
        else:
            awaited = getattr(future, "_children", [])  # The future of `gather` has some.
        before = len(ahead)
        leads_nowhere = len(awaited) == 1 and type(awaited[0]) is asyncio.Future
        if not leads_nowhere and len(seen) < _MOST_FUTURES:
            left = (
                f for f in awaited if asyncio.isfuture(f) and not f.done() and id(f) not in seen
            )
            ahead += [(frames, each) for each in islice(left, _MOST_BRANCHES)][::-1]
        if len(ahead) == before:
            found.append(frames)
    return found


def _is_asyncios(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith("asyncio.")


def _waited_for(frames: list[FrameType]) -> list[object]:
    """The tasks behind `wait_for`, `wait` or a `TaskGroup`, which await a bare future."""
    if not frames or frames[-1].f_code.co_qualname not in _WAITERS or not _is_asyncios(frames[-1]):
        return []
    names = frames[-1].f_locals
    group = getattr(names.get("self"), "_tasks", ())
    return [each for each in (names.get("fut"), *names.get("fs", ()), *group) if each is not None]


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


def format_frames(frames: list[FrameType]) -> str:
    """Like a traceback, with no local variables."""
    shown = frames[-_SHOWN:]
    return format_places(tuple(map(_place_of, shown)))


@lru_cache(maxsize=128)  # When a provider goes down, thousands of runs stall on one line.
def format_places(places: tuple[tuple[str, int, str], ...]) -> str:
    """The same, from the file, line and function of each frame."""
    lines = traceback.format_list([traceback.FrameSummary(*place) for place in places])
    return indented("\n".join(line[2:] for line in "".join(lines).splitlines()))
