"""JSON objects, one after another: a reply that is not streamed, or Gemini's array.

A body that turns out to be anything else is passed on as fragments from there on.
"""

import re

from stallwatch._formats.model.framing.base import LONGEST_EVENT, Framing
from stallwatch._formats.model.judge import Judge

_BETWEEN_OBJECTS = re.compile(rb"[\s,\[\]]*")
_BRACE = re.compile(rb"[{}]")
# An array of this many objects in no known format is a download, and not worth parsing.
_MOST_UNKNOWN_ITEMS = 100
# Most requests that are no model calls get one object or array, so less is spent on those.
_LONGEST_OTHER_OBJECT = 1 << 14


class JsonObjects(Framing):
    def __init__(self, judge: Judge) -> None:
        super().__init__(judge)
        self._object = bytearray()
        self._longest = LONGEST_EVENT if judge.is_call else _LONGEST_OTHER_OBJECT
        self._most_unknown = _MOST_UNKNOWN_ITEMS if judge.is_call else 1
        self._depth = 0
        self._in_array = self._in_string = self._after_backslash = self._unreadable = False

    @property
    def is_between_events(self) -> bool:
        return not self._depth

    def feed(self, data: bytes) -> bool:
        if self._unreadable:
            return self.judge.fragment(data)
        masked = self._mask_escapes(data)
        progress, start = False, 0
        while start < len(data) and not self._unreadable:
            if not self._depth:
                start = self._find_start(data, start)
                if self._unreadable or start == len(data):
                    break
            end = self._find_end(masked, start)
            self._object += data[start:end]
            start = end
            if not self._depth:
                progress |= self.judge.event(bytes(self._object))
                self._object.clear()
            elif len(self._object) == self._longest:
                self._unreadable = True
                self._object.clear()
        return self.judge.fragment(data[start:]) or progress

    def _mask_escapes(self, data: bytes) -> bytes:
        """The chunk at the same length, in which every quote starts or ends a string."""
        if self._after_backslash and data.startswith((b"\\", b'"')):
            data = b"_" + data[1:]
        data = data.replace(b"\\\\", b"__").replace(b'\\"', b"__")
        self._after_backslash = data.endswith(b"\\")
        return data

    def _find_start(self, data: bytes, position: int) -> int:
        gap = _BETWEEN_OBJECTS.match(data, position)
        assert gap  # The pattern matches even nothing.
        self._in_array |= b"[" in gap[0]
        is_download = self._in_array and self.judge.unknown_events >= self._most_unknown
        self._unreadable = is_download or data[gap.end() : gap.end() + 1] not in (b"{", b"")
        return position if is_download else gap.end()

    def _find_end(self, masked: bytes, position: int) -> int:
        """Where the open object ends, or else where the chunk or the room for it does."""
        limit = min(len(masked), position + self._longest - len(self._object))
        for brace in _BRACE.finditer(masked, position, limit):
            self._pass_quotes(masked, position, brace.end())
            position = brace.end()
            if not self._in_string:
                self._depth += 1 if brace[0] == b"{" else -1
                if not self._depth:
                    return position
        self._pass_quotes(masked, position, limit)
        return limit

    def _pass_quotes(self, masked: bytes, start: int, end: int) -> None:
        self._in_string ^= masked.count(b'"', start, end) % 2 == 1
