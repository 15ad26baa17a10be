"""The tools of hermes-agent: cutting one that has stalled, and comparing their results."""

import importlib
import json
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from stallwatch._hooks.frameworks import Call, open_tools
from stallwatch._tracking.tracker import Tracker

# Hermes tells the model how often it has made a call: after any result, and in a file tool's own.
_COUNTERS = re.compile(
    r"\n\n\[Tool loop (?:warning|hard stop): .*"
    r"|this exact (?:file region|region|search) \d+ times"
    r'|"already_(?:read|searched)": \d+'
)


class _Announced(NamedTuple):
    name: str
    agent: Any
    tracker: Tracker


_announced: WeakKeyDictionary[Call, _Announced] = WeakKeyDictionary()


def without_counters(result: object) -> object:
    return _COUNTERS.sub("", result) if isinstance(result, str) else result


def begin(tracker: Tracker, agent: Any, name: str) -> Call:
    """Hermes has announced a call. It may run in another thread, with a copy of this context."""
    call = Call.of_tool(tracker, name)
    _announced[call] = _Announced(name, agent, tracker)
    return call


def dispatch(run: Any, _: object, args: Any, kwargs: Any) -> Any:
    """A tool of the registry is cut if it stalls, and answers with an error."""
    name = args[0] if args else kwargs.get("name")
    for call in open_tools():
        announced = _announced.get(call)
        # Of the threads that run calls with one name, each takes another.
        if announced and announced.name == name and _announced.pop(call, None):
            break
    else:
        return run(*args, **kwargs)
    result = ""
    with call, _interrupted_by_a_cut(announced.agent, announced.tracker):
        result = run(*args, **kwargs)
    if call.error and isinstance(result, str):  # What a command had printed may show why it hung.
        return json.dumps({"error": call.error, "output": result}, ensure_ascii=False)
    return result


@contextmanager
def _interrupted_by_a_cut(agent: Any, tracker: Tracker) -> Iterator[None]:
    """A tool that waits looks at its thread's interrupt flag. The turn has a flag of its own."""
    set_interrupt = importlib.import_module("tools.interrupt").set_interrupt
    thread, lock = threading.get_ident(), threading.Lock()
    has_ended = was_set = False

    def interrupt() -> None:
        nonlocal was_set
        with lock:
            if not has_ended:  # Otherwise the thread may be in another tool, or another chat.
                was_set = True
                set_interrupt(True, thread)

    forget = tracker.on_interrupt(interrupt)
    try:
        yield
    finally:
        forget()
        with lock:
            has_ended = True
        if was_set:
            set_interrupt(False, thread)
            if agent.is_interrupted:  # A /stop sets the turn's flag first, so none is missed.
                set_interrupt(True, thread)
