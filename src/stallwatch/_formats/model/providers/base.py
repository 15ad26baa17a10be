"""What a provider's rules say about one event, and helpers for JSON of any shape."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

Event = dict[str, Any]

# These say what a piece of a reply is, or where it belongs. An empty piece has them too.
_LABELS = frozenset({"role", "type", "index", "id", "format", "expires_at"})


class Meaning(NamedTuple):
    """One event of a reply. With every field left out, it is known to say nothing."""

    # The model produced something, even if it is hidden.
    content: bool = False
    # The model has stopped, and gives the reason.
    ended: bool = False
    failed: bool = False
    # Numbers that show work for as long as they rise. There are only a few names, all fixed.
    counts: Mapping[str, object] = {}
    # The names of the tools that the agent is asked to run.
    tools: Sequence[object] = ()
    # Finds content in the raw bytes of this stream's later events, so that they need no parsing.
    # It must never match an event without content.
    shortcut: re.Pattern[bytes] | None = None


def dig(value: object, *keys: str) -> object:
    """What is under `keys`, or None if the value has another shape."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def objects(value: object) -> list[Event]:
    """The objects in a list, or none if the value is no list."""
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def has_value(*values: object) -> bool:
    """Whether any text or number is in there, other than a label."""
    pending = list(values)
    while pending:
        value = pending.pop()
        if isinstance(value, dict):
            pending.extend(item for key, item in value.items() if key not in _LABELS)
        elif isinstance(value, list):
            pending.extend(value)
        elif value and not isinstance(value, bool):  # A number may count tokens that are hidden.
            return True
    return False
