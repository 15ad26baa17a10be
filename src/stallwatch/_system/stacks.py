"""Where a thread or a task is, as text."""

import asyncio
import gc
import operator
import re
import sys
import sysconfig
import traceback
from functools import cache, lru_cache
from pathlib import Path
from types import FrameType
from typing import Any

from stallwatch._core.text import indented
from stallwatch._system import greenlets
from stallwatch._system.waits import awaited_frames, waited_for

_SHOWN = 40
_MOST_TASKS = 1000
_MOST_BRANCHES = 8
_MOST_OTHER_TASKS = 4
_FRAME = re.compile(r'^ *File "(.*)", line \d+, in (\w+)$', re.MULTILINE)
_OURS = str(Path(__file__).parent.parent)
_place_of = operator.attrgetter("f_code.co_filename", "f_lineno", "f_code.co_name")


def thread_frames(thread_id: int) -> list[FrameType]:
    """The frames of a thread, outermost first."""
    if greenlets.has_patched("threading"):
        innermost = greenlets.innermost_frame(thread_id)
    elif sys.version_info >= (3, 12) or not gc.isenabled():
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


def task_stack(task: "asyncio.Task[Any]", skip: int = 0) -> str:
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


def _branches(task: "asyncio.Task[Any]") -> list[list[FrameType]]:
    """The frames, outermost first, from a task to each place at which it is held up."""
    found: list[list[FrameType]] = []
    ahead: list[tuple[list[FrameType], Any]] = [([], task)]
    seen: set[int] = set()  # Two tasks can await each other.
    while ahead:
        above, task = ahead.pop()
        seen.add(id(task))
        frames = list(awaited_frames(task.get_coro()))
        awaited = waited_for(frames, task) if len(seen) < _MOST_TASKS else []
        tasks = [
            each for each in awaited if isinstance(each, asyncio.Task) and id(each) not in seen
        ]
        ahead += [(above + frames, each) for each in tasks[:_MOST_BRANCHES]][::-1]
        if not tasks:
            found.append(above + frames)
    return found


@lru_cache(maxsize=128)
def own_function(stack: str) -> str:
    """The innermost of the agent's own functions in a stack. Failing that, one of a library's."""
    # The tasks that come after the first are less deep, and any threads are what it waits for.
    stack = re.sub(
        r"\n  In another task:.*?(?=\n  In a(?:nother)? thread|$)", "", stack, flags=re.S
    )
    places = [(file, name) for file, name in _FRAME.findall(stack) if not file.startswith(_OURS)]
    installed = [name for file, name in places if re.search("(site|dist)-packages", file)]
    not_own = (_standard_library(), "<frozen")
    own = [n for file, n in places if "-packages" not in file and not file.startswith(not_own)]
    return str((own or installed or [""])[-1])


@cache
def _standard_library() -> str:
    return sysconfig.get_path("stdlib")


def _is_asyncios(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith("asyncio.")


def format_frames(frames: list[FrameType]) -> str:
    """Like a traceback, with no local variables."""
    shown = frames[-_SHOWN:]
    return format_places(tuple(map(_place_of, shown)))


@lru_cache(maxsize=128)  # When a provider goes down, thousands of runs stall on one line.
def format_places(places: tuple[tuple[str, int, str], ...]) -> str:
    """The same, from the file, line and function of each frame."""
    lines = traceback.format_list([traceback.FrameSummary(*place) for place in places])
    return indented("\n".join(line[2:] for line in "".join(lines).splitlines()))
