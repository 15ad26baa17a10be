"""Which events of one reply are progress, given those that came before.

An event in a known format is judged by that format, and any other by whether it is new.
"""

import json
import re
from collections.abc import Callable

from stallwatch._formats.model.providers import meaning_of, parse_event
from stallwatch._formats.model.providers.base import Content, Event, Meaning
from stallwatch._formats.novelty import RecentMessages

# A stream that has failed may still send an ending or two. One that sends more is working.
_EVENTS_TO_RECOVER = 3
_MOST_BLANK_EVENTS = 8
# After so many events in no known format, a chunk that is full of them is part of a download.
_EVENTS_OF_A_DOWNLOAD = 1000
_EVENTS_OF_A_FULL_CHUNK = 32
_MOST_TOOLS = 16
_LONGEST_TOOL_NAME = 128
_DECODER = json.JSONDecoder()


def needs_parsing(data: bytes | bytearray) -> bool:
    """Whether these events may hold what a shortcut would miss.

    Every format has the word "error" in a failure, and gives a tool under the key "name". In
    OpenAI's Responses, only the events of an item show where a block begins and ends. Of the ways
    to look for them, `rfind` is the quickest.
    """
    return data.rfind(b"error") >= 0 or data.rfind(b'"name"') >= 0 or data.rfind(b"put_item.") >= 0


class Judge:
    """Is given a reply's events by its framing, in order, and keeps what they add up to."""

    def __init__(self, *, is_call: bool, listener: Callable[[Event], None] | None) -> None:
        self.is_call = is_call
        self.may_be_no_stream = False
        """Whether the next event may be all of an ordinary reply, which is no progress."""
        self.listener = listener
        self._shortcut: re.Pattern[bytes] | None = None
        self._events_to_recover = 0
        # These three start afresh at any real content in a known format. A shortcut does not see
        # the events that it skips, and so the result is the same with it as without.
        self._counts: dict[str, int] = {}
        self._recent = RecentMessages()
        self._blank_events = 0
        self.tools: list[str] = []
        self.has_content = self.has_stop_reason = self.said_done = self.in_block = False
        self.met_known_format = False
        self.unknown_events = self.events_in_chunk = 0

    @property
    def failed(self) -> bool:
        return self._events_to_recover > 0

    @property
    def shortcut(self) -> re.Pattern[bytes] | None:
        """The pattern of this stream's content, while more content would change nothing here."""
        if self._counts or self._blank_events or self.failed or self._recent:
            return None
        return self._shortcut

    def event(self, data: bytes, name: bytes = b"") -> bool:
        """Take a whole event, and say whether it is progress."""
        if name == b"error":
            return self._take(Meaning(failed=True))
        if self._shortcut and self._shortcut.search(data) and not needs_parsing(data):
            if self.listener is not None:
                self.tell_listener(data)
            return self._take_real_content()
        self.events_in_chunk += 1
        if self._is_download():
            return True
        text = data.decode(errors="replace")
        event = parse_event(text)
        if self.listener is not None and isinstance(event, dict):
            self.listener(event)
        self.said_done |= event == "[DONE]"
        meaning = meaning_of(event, name.decode(errors="replace"))
        self.unknown_events += meaning is None or not meaning.is_models
        may_be_all, self.may_be_no_stream = self.may_be_no_stream, False
        if meaning is None:
            return not may_be_all and self._recent.add(text) and self._take_content()
        return self._take(meaning) and not may_be_all

    def tell_listener(self, data: bytes) -> None:
        """Pass on the object in a line that a shortcut has judged, at the least cost."""
        text = data.decode(errors="replace")
        try:
            event, _ = _DECODER.raw_decode(text, text.index("{"))
        except (ValueError, RecursionError):
            return
        if self.listener is not None:
            self.listener(event)

    def fragment(self, data: bytes | bytearray) -> bool:
        """Take bytes that cannot be read as events, and say whether they are progress."""
        if not self.is_call or self.failed or not data or data.isspace():
            return False
        self.has_content = True
        return True

    def _is_download(self) -> bool:
        return (
            self.unknown_events >= _EVENTS_OF_A_DOWNLOAD
            and self.events_in_chunk > _EVENTS_OF_A_FULL_CHUNK
            and not (self.is_call or self.met_known_format)
        )

    def _take(self, meaning: Meaning) -> bool:
        if meaning.failed:
            self._events_to_recover = _EVENTS_TO_RECOVER
            return False
        self.met_known_format |= meaning.is_models
        self.has_stop_reason |= meaning.ended
        self._note_tools(meaning)
        in_block = False if meaning.ended else meaning.in_block
        if in_block is not None and in_block != self.in_block:
            self.in_block, self._shortcut = in_block, None
        if meaning.content is Content.REAL:
            self._shortcut = None if meaning.ended else meaning.shortcut
            return self._take_real_content()
        if meaning.content is Content.BLANKS:
            self._blank_events += 1
            # A count of tokens rises with each blank too, and must not make up for it.
            return self._blank_events <= _MOST_BLANK_EVENTS and not self.failed
        # An ending is a count that rises only once, so sending it over and over gains nothing.
        risen = {
            name: count
            for name, count in {**meaning.counts, "ended": meaning.ended}.items()
            if isinstance(count, int) and count > self._counts.get(name, 0)
        }
        self._counts |= risen
        return bool(risen) and not self.failed

    def _note_tools(self, meaning: Meaning) -> None:
        for tool in meaning.tools:
            if isinstance(tool, str) and tool and len(self.tools) < _MOST_TOOLS:
                tool = tool[:_LONGEST_TOOL_NAME]
                if tool not in self.tools:
                    self.tools.append(tool)

    def _take_real_content(self) -> bool:
        self._counts.clear()
        self._recent.clear()
        self._blank_events = 0
        return self._take_content()

    def _take_content(self) -> bool:
        self.has_content = True
        if self._events_to_recover:
            self._events_to_recover -= 1
        return not self._events_to_recover
