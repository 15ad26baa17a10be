"""Whether a streamed reply has begun to repeat itself, in any format that a provider reads."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from stallwatch._core.repetition import ReplyTail
from stallwatch._formats.model.providers.base import Event, objects

_MOST_TEXTS = 64
# Where an event has what the model wrote, with None at each text. A list stands for its items.
# The output of a server's own tools, audio and signatures are not here, and may well repeat.
_DELTA: dict[str, Any] = {
    **dict.fromkeys(("content", "text", "refusal", "thinking", "reasoning", "reasoning_content")),
    "partial_json": None,
    "tool_calls": {"function": {"arguments": None}, "custom": {"input": None}},
    "function_call": {"arguments": None},
    "reasoning_details": {"text": None, "summary": None},
    "reasoningContent": {"text": None},
    "toolUse": {"input": None},
}
_PART = {"text": None, "functionCall": {"partialArgs": {"stringValue": None}}}
_WRITTEN: dict[str, Any] = {
    "choices": {"delta": _DELTA, "text": None},
    "delta": _DELTA,
    "contentBlockDelta": {"delta": _DELTA},
    "candidates": {"content": {"parts": _PART}},
    "message": {"content": None, "thinking": None},
    **dict.fromkeys(("response", "thinking", "content", "generation", "outputText")),
}
_RESPONSES_DELTAS = tuple(
    f"{subject}.delta"
    for subject in ("text", "refusal", "arguments", "call_input", "call_code", "reasoning")
)


class RunawayWatch:
    """Judges each text of one reply by itself: the answer, the reasoning, the tools' arguments."""

    def __init__(self) -> None:
        self._tails: defaultdict[str, ReplyTail] = defaultdict(ReplyTail)
        self.ran_away = False

    def add(self, which: str, text: object) -> bool:
        """Take more of the text called `which`, and say whether the reply has run away."""
        if isinstance(text, str) and (which in self._tails or len(self._tails) < _MOST_TEXTS):
            self.ran_away |= self._tails[which].add(text)
        return self.ran_away

    def hear(self, event: Event) -> None:
        kind = event.get("type")
        if isinstance(kind, str) and kind.endswith(_RESPONSES_DELTAS):
            self.add(kind, event.get("delta"))
        elif not (event.get("done") or event.get("stop")):  # A reply that has ended is left whole.
            for which, text in _texts(event, _WRITTEN, ""):
                self.add(which, text)


def _texts(value: Event, places: dict[str, Any], path: str) -> Iterator[tuple[str, object]]:
    for key in value.keys() & places.keys():
        if places[key] is None:
            yield f"{path}.{key}", value[key]
            continue
        for item in objects(value[key]) or objects([value[key]]):
            # Several answers to one prompt arrive interleaved.
            answer = item.get("index") or "" if key in ("choices", "candidates") else ""
            yield from _texts(item, places[key], f"{path}.{key}{answer}")
