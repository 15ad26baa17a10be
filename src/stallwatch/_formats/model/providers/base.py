"""What a provider's rules say about one event, and helpers for JSON of any shape."""

import re
from collections.abc import Mapping, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

Event = dict[str, Any]

# These say what a piece of a reply is, or where it belongs. An empty piece has them too.
_LABELS = frozenset({"role", "type", "index", "id", "format", "expires_at"})
# JSON text from the end of a key to the first character of its value that is no blank.
_TEXT = rb'": ?"(?: |\\[nrt])*+[^"]'


class Content(IntEnum):
    NONE = 0
    BLANKS = 1
    REAL = 2


class Meaning(NamedTuple):
    """One event of a reply. With every field left out, it is known to say nothing."""

    # The model produced something, even if it is hidden.
    content: Content = Content.NONE
    # The model has stopped, and gives the reason.
    ended: bool = False
    failed: bool = False
    # Numbers that show work for as long as they rise. There are only a few names, all fixed.
    counts: Mapping[str, object] = {}
    # The names of the tools that the agent is asked to run.
    tools: Sequence[object] = ()
    # Whether the model is now inside a block of reasoning or a tool call, if the event shows that.
    in_block: bool | None = None
    # Finds more of the same in the raw bytes of later events, so that they need no parsing.
    # It must never match an event without real content, or one that changes `in_block`.
    shortcut: re.Pattern[bytes] | None = None
    # False for what any stream may send, such as a ping or an error.
    is_models: bool = True


def text_after(pattern: bytes) -> re.Pattern[bytes]:
    """A shortcut that finds real text under the key with which `pattern` ends."""
    return re.compile(pattern + _TEXT)


def dig(value: object, *keys: str) -> object:
    """What is under `keys`, or None if the value has another shape."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def objects(value: object) -> list[Event]:
    """The objects in a list, or none if the value is no list."""
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def content_of(*values: object) -> Content:
    """Whether any text or number is in there, other than a label."""
    found, pending = Content.NONE, list(values)
    while pending:
        value = pending.pop()
        if isinstance(value, dict):
            pending.extend(item for key, item in value.items() if key not in _LABELS)
        elif isinstance(value, list):
            pending.extend(value)
        elif value and isinstance(value, str) and not value.strip(" \n\r\t"):
            found = Content.BLANKS
        elif value and not isinstance(value, bool):  # A number may count tokens that are hidden.
            return Content.REAL
    return found
