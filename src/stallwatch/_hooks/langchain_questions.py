"""The questions that a stopped LangGraph turn has left in its saved thread with no reply.

The next one follows at once, and some servers refuse a user message after another or after a
tool's result. An app may send those on purpose, so a reply is made up only where one was lost.
"""

import threading
from collections import OrderedDict
from collections.abc import Sequence
from contextvars import Context
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from stallwatch._patching import in_run
from stallwatch._tracking.tracker import Tracker, current

_MOST_KEPT = 10_000
_MARK = "stallwatch_unanswered"

_asked: WeakKeyDictionary[Tracker, set[str]] = WeakKeyDictionary()
_dropped: OrderedDict[str, None] = OrderedDict()  # Their ids, oldest first.
_lock = threading.RLock()


def note_state(state: object) -> None:
    """A node is starting. The turn may be stopped in it, before any model call."""
    messages = state.get("messages") if isinstance(state, dict) else getattr(state, "messages", 0)
    if isinstance(messages, list):
        note_question(messages)


def note_question(messages: Sequence[Any]) -> None:
    """If they end with a question, the current run is about to answer it."""
    if not messages or not (question := _question_id(messages[-1])) or not (tracker := in_run()):
        return
    if (asked := _asked.setdefault(tracker, new := set[str]())) is new:
        Context().run(tracker.on_interrupt, partial(_drop, asked))  # Outside any span.
    # If this turn has asked the one before too, the app has added this one on purpose.
    asked.discard(next(filter(None, map(_question_id, reversed(messages[:-1]))), ""))
    asked.add(question)


def graph_failed() -> None:
    _drop(_asked.get(current(), set()))


def with_all_replies(messages: Sequence[Any]) -> list[Any]:
    """No reply is added to the saved state, so this is needed for each later request too."""
    from langchain_core.messages import AIMessage

    whole: list[Any] = []
    asked, tracker = None, current()
    for message in messages:
        if _is_question(message):
            if whole and _ends_open(whole[-1], asked, tracker):
                whole.append(AIMessage(tracker.stopped_turn_note))
            asked = message
        whole.append(message)
    return whole


def _ends_open(last: Any, question: Any, tracker: Tracker) -> bool:
    """A result that had to be made up shows a stop, even one in an earlier process."""
    if hasattr(last, "tool_call_id"):
        return last.content == tracker.stopped_tool_note or _was_dropped(question)
    return _is_question(last) and _was_dropped(question)


def _is_question(message: object) -> bool:
    return getattr(message, "type", None) == "human"


def _question_id(message: Any) -> str:
    """LangGraph gives an id to each message that it saves."""
    return (_is_question(message) and getattr(message, "id", None)) or ""


def _drop(questions: set[str]) -> None:
    with _lock:
        _dropped.update(dict.fromkeys(questions.copy()))
        while len(_dropped) > _MOST_KEPT:
            _dropped.popitem(last=False)


def _was_dropped(question: Any) -> bool:
    """The mark is saved with this turn's state, and so outlives the process. No model gets it."""
    marks = getattr(question, "response_metadata", {})
    if _question_id(question) in _dropped:
        marks[_MARK] = True
    return _MARK in marks
