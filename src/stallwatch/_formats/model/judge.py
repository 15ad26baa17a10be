"""Which events of one reply are progress, given those that came before.

Whatever is not known to be empty counts as content: a format that no provider here knows must not
get a working agent stopped.
"""

import json
import re
from collections.abc import Callable

from stallwatch._formats.model.providers import PROVIDERS
from stallwatch._formats.model.providers.base import Event, Meaning, has_value

_KEEPALIVES = frozenset({"ping", "pong", "heartbeat", "keepalive", "keep-alive", "keep_alive"})
# A stream that has failed may still send an ending or two. One that sends more is working.
_EVENTS_TO_RECOVER = 3
# A stream that begins with this many events in no known format is not a model's.
_MOST_UNKNOWN_EVENTS = 1000
_MOST_TOOLS = 16
_LONGEST_TOOL_NAME = 128


def needs_parsing(data: bytes | bytearray) -> bool:
    """Whether these events may hold a failure or a tool's name, which a shortcut would miss.

    Every format has the word "error" in a failure, and gives a tool under the key "name". Of the
    ways to look for them, `rfind` is the quickest.
    """
    return data.rfind(b"error") >= 0 or data.rfind(b'"name"') >= 0


class Judge:
    """Is given a reply's events by its framing, in order, and keeps what they add up to."""

    def __init__(
        self, *, known_only: bool, listener: Callable[[Event], None] | None = None
    ) -> None:
        self._listener = listener
        self._known_only = known_only
        self._counts: dict[str, int] = {}
        self._events_to_recover = 0
        self._shortcut: re.Pattern[bytes] | None = None
        self.tools: list[str] = []
        self.answered = False
        self.met_known_format = False
        self.unknown_events = 0
        self.has_given_up = False

    @property
    def failed(self) -> bool:
        return self._events_to_recover > 0

    @property
    def shortcut(self) -> re.Pattern[bytes] | None:
        """The pattern of this stream's content, while more content would change nothing here."""
        return None if self._counts or self.failed else self._shortcut

    def event(self, data: bytes, name: bytes = b"") -> bool:
        """Take a whole event, and say whether it is progress."""
        if self.has_given_up:
            return False
        if name == b"error":
            return self._take(Meaning(failed=True))
        if self._shortcut and self._shortcut.search(data) and not needs_parsing(data):
            return self._take_content()
        return self._take(self._read(data, name.decode(errors="replace")))

    def fragment(self, data: bytes | bytearray) -> bool:
        """Take bytes that cannot be read as events, and say whether they are progress."""
        if self._known_only or self.failed or not data or data.isspace():
            return False
        self.answered = True
        return True

    def _read(self, data: bytes, name: str) -> Meaning:
        text = data.decode(errors="replace").strip()
        try:
            event = json.loads(text)
        except (ValueError, RecursionError):
            event = text
        kind = event.get("type", name) if isinstance(event, dict) else event
        kind = kind if isinstance(kind, str) else name
        if kind == "error" or (isinstance(event, dict) and _is_error(event)):
            return Meaning(failed=True)
        if kind.lower() in _KEEPALIVES or name.lower() in _KEEPALIVES:
            return Meaning()
        if isinstance(event, dict):
            if self._listener is not None:
                self._listener(event)
            for read in PROVIDERS:
                if (meaning := read(kind, event)) is not None:
                    self.met_known_format = True
                    return meaning
        self.unknown_events += 1
        if self._known_only and not self.met_known_format:
            self.has_given_up = self.unknown_events >= _MOST_UNKNOWN_EVENTS
        return Meaning(content=not self._known_only and _says_something(event))

    def _take(self, meaning: Meaning) -> bool:
        if meaning.failed:
            self._events_to_recover = _EVENTS_TO_RECOVER
            return False
        for tool in meaning.tools:
            if isinstance(tool, str) and tool and len(self.tools) < _MOST_TOOLS:
                tool = tool[:_LONGEST_TOOL_NAME]
                if tool not in self.tools:
                    self.tools.append(tool)
        if meaning.content:
            if self._listener is None:  # A listener needs every event parsed.
                self._shortcut = self._shortcut or meaning.shortcut
            return self._take_content()
        self.answered |= meaning.ended
        # An ending is a count that rises only once, so sending it over and over gains nothing.
        risen = {
            name: count
            for name, count in {**meaning.counts, "ended": meaning.ended}.items()
            if isinstance(count, int) and count > self._counts.get(name, 0)
        }
        self._counts |= risen
        return bool(risen) and not self.failed

    def _take_content(self) -> bool:
        # A shortcut does not see the counts in the events that it skips. Counts therefore start
        # afresh after any content, and the result is the same with a shortcut as without.
        self._counts.clear()
        self.answered = True
        if self._events_to_recover:
            self._events_to_recover -= 1
        return not self._events_to_recover


def _is_error(event: dict[str, object]) -> bool:
    return bool(event.get("error")) or event.get("object") == "error"  # The latter is vLLM's.


def _says_something(event: object) -> bool:
    if isinstance(event, dict) and "delta" in event:
        return has_value(event["delta"])
    return event not in (None, "", "[DONE]", {}, [])
