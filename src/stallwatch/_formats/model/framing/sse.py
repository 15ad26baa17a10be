"""Server-sent events, by WHATWG's rules, and with the liberties that real servers take.

Servers leave out the blank line between events, and send lines of bare text or JSON among them.
Gemini sends an error as bare JSON on several lines, and older llama.cpp as a field called "error".
"""

import re

from stallwatch._formats.model.framing.base import LONGEST_EVENT, is_cut_short
from stallwatch._formats.model.framing.lines import Lines
from stallwatch._formats.model.judge import Judge

# A comment, or a field that says nothing about the reply. WHATWG ignores those it does not know.
_IGNORED = re.compile(rb"\s*(?:[A-Za-z][\w-]*)?:|(?:id|retry)$")


class ServerSentEvents(Lines):
    opening = b"data:"
    endings = (b"\n\n", b"\r\n\r\n")

    def __init__(self, judge: Judge) -> None:
        super().__init__(judge)
        self._name = b""
        self._data = bytearray()

    @property
    def is_between_events(self) -> bool:
        return not (self._name or self._data) and super().is_between_events

    def finish(self) -> bool:
        # WHATWG drops an event that no blank line follows, but clients that read lines deliver it.
        progress = super().finish()
        return (not is_cut_short(self._data) and self._dispatch()) or progress

    def _take_line(self, line: bytes) -> bool:
        if not line:
            progress = self._dispatch()
            self._name = b""
            return progress
        field, _, value = line.partition(b":")
        if field == b"data":
            return self._add_data(value.strip())
        if field == b"event":
            progress = bool(self._name) and self._dispatch()
            self._name = value.strip()
            return progress
        if field == b"error":
            return self._dispatch() | self.judge.event(value, field)
        if _IGNORED.match(line):
            return False
        progress = self._add_data(line.strip())
        closes_object = line.startswith((b"{", b"}")) and line.endswith(b"}")
        if closes_object or not self._data.startswith(b"{"):
            progress |= self._dispatch()
        return progress

    def _add_data(self, line: bytes) -> bool:
        # Only a JSON object needs its lines joined. Any other data is judged line by line.
        continues = self._data.startswith(b"{") and not (
            self._data.endswith(b"}") and line.startswith(b"{")
        )
        progress = not continues and self._dispatch()
        room = LONGEST_EVENT - len(self._data)
        self._data += line[:room]
        return self.judge.fragment(line[room:]) or progress

    def _dispatch(self) -> bool:
        if not self._data and self._name != b"error":
            return False
        data = bytes(self._data)
        self._data.clear()
        return self.judge.event(data, self._name)
