"""What a model writes in one reply: whether it repeats itself, and what tells it from others."""

from collections import defaultdict
from hashlib import blake2b
from typing import Any

from stallwatch._core.repetition import ReplyTail
from stallwatch._formats.model.providers.base import Event

_MOST_TEXTS = 64
_ANSWER, _WHOLE_ANSWER, _TYPE, _CALL = "answer", "whole answer", "type", "call"
_CALL_TYPES = ("_call", "tool_use", "_request")

# Where an event has what the model wrote, with the name of each text. A list stands for its items,
# and the key "" for a text in place of an object. The output of a server's own tools, audio and
# signatures are not here, and may well repeat.
_FUNCTION = {"name": _CALL, "arguments": "arguments", "input": "arguments"}
_DELTA: dict[str, Any] = {
    "content": _ANSWER,
    "text": _ANSWER,
    "partial_json": "arguments",
    **{key: key for key in ("refusal", "thinking", "reasoning", "reasoning_content")},
    "tool_calls": {"function": _FUNCTION, "custom": _FUNCTION},
    "function_call": _FUNCTION,
    "reasoning_details": {"text": "details", "summary": "summary"},
    "reasoningContent": {"text": "reasoning"},
    "toolUse": _FUNCTION,
}
_PART = {
    "text": _ANSWER,
    "functionCall": {"name": _CALL, "partialArgs": {"stringValue": "arguments"}},
    "executableCode": {"code": _CALL},
}
_BLOCK = {"type": _TYPE, "text": _WHOLE_ANSWER, "toolUse": {"name": _CALL}}
_CALLS = {"function": {"name": _CALL}, "custom": {"name": _CALL}, "name": _CALL}
_MESSAGE = {"content": {"": _WHOLE_ANSWER, **_BLOCK}, "tool_calls": _CALLS, "function_call": _CALLS}
_WRITTEN: dict[str, Any] = {
    "choices": {"delta": _DELTA, "text": _ANSWER, "message": _MESSAGE},
    "delta": _DELTA,
    "contentBlockDelta": {"delta": _DELTA},
    "candidates": {"content": {"parts": _PART}},
    "message": {"content": _ANSWER, "thinking": "thinking", "tool_calls": _CALLS},
    "content": {"": _ANSWER, **_BLOCK},
    "output": {"type": _TYPE, "content": _BLOCK, "message": _MESSAGE},
    "thinking": "thinking",
    "response": {"": _ANSWER, "output": {"type": _TYPE}},
    **dict.fromkeys(("generation", "outputText"), _ANSWER),
    **dict.fromkeys(("content_block", "item", "step", "start"), _BLOCK),
    "contentBlockStart": {"start": _BLOCK},
}
_RESPONSES_DELTAS = tuple(
    f"{subject}.delta"
    for subject in ("text", "refusal", "arguments", "call_input", "call_code", "reasoning")
)


class RunawayWatch:
    """Judges each text of one reply by itself: the answer, the reasoning, the tools' arguments."""

    def __init__(self) -> None:
        self._tails: defaultdict[str, ReplyTail] = defaultdict(ReplyTail)
        self._answer = blake2b(digest_size=16)
        self._has_answer = self._has_call = self._has_ended = False
        self.ran_away = False

    @property
    def answer(self) -> bytes | None:
        """A hash of the text that `hear` has found, unless there was none or a tool was called."""
        return self._answer.digest() if self._has_answer and not self._has_call else None

    def add(self, which: str, text: object) -> bool:
        """Take more of the text called `which`, and say whether the reply has run away."""
        if isinstance(text, str) and (which in self._tails or len(self._tails) < _MOST_TEXTS):
            self.ran_away |= self._tails[which].add(text)
        return self.ran_away

    def hear(self, event: Event) -> None:
        kind = event.get("type")
        if isinstance(kind, str) and kind.endswith(_RESPONSES_DELTAS):
            self._take(_ANSWER if "output_text" in kind else kind, event.get("delta"), 0)
        else:
            self._has_ended = bool(event.get("done") or event.get("stop"))
            self._walk(event, _WRITTEN, 0)

    def _walk(self, value: Event, places: dict[str, Any], choice: object) -> None:
        for key in filter(places.__contains__, value):
            if not (inner := value[key]):
                continue
            place = places[key]
            if isinstance(place, str):
                self._take(place, inner, choice)
            elif isinstance(inner, dict):
                self._walk(inner, place, choice)
            elif isinstance(inner, list):
                for item in inner:
                    if isinstance(item, dict):
                        # Several answers to one prompt arrive interleaved.
                        is_choice = key in ("choices", "candidates")
                        self._walk(item, place, item.get("index") if is_choice else choice)
            elif "" in place:
                self._take(place[""], inner, choice)

    def _take(self, which: str, text: object, choice: object) -> None:
        if not (text and isinstance(text, str)):
            return
        if which in (_ANSWER, _WHOLE_ANSWER):
            self._has_answer = self._has_answer or not text.isspace()
            self._answer.update(text.encode(errors="surrogatepass"))
        if which in (_CALL, _TYPE):
            self._has_call |= which == _CALL or text.endswith(_CALL_TYPES)
        elif which != _WHOLE_ANSWER and not self._has_ended:  # A reply that has ended is not cut.
            self.add(f"{which} {choice}" if choice else which, text)
