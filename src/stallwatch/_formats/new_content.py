"""Whether what arrives from a socket, a pipe or a stream of messages is progress."""

from collections import deque

from stallwatch._formats.model.providers import meaning_of, parse_event
from stallwatch._formats.model.providers.base import Content
from stallwatch._formats.novelty import RECENT, RecentMessages

_LONGEST_LINE = 1 << 16
# A spinner draws its next frame after a carriage return, a backspace or an escape.
_AS_LINES = bytes.maketrans(b"\r\b\x1b", b"\n\n\n")
_HEX_AS_ZERO = bytes.maketrans(b"123456789abcdef", b"0" * 15)
_FLOOD, _SAMPLE = 4096, 1024
_SLACK = 16
"""By how many bytes a counter and a time can lengthen a line."""
_REMEMBERED = 2 * RECENT
"""So many lines bear on the next: the recent ones, and those that they were compared with."""


class NewContent:
    """Judges one stream, which comes either as whole messages or as bytes that are cut anywhere.

    A message in a known model format is judged by that format, and any other by whether it is new.
    """

    def __init__(self) -> None:
        self._recent = RecentMessages()
        self._line = bytearray()
        self._length = 0
        self._shapes: deque[tuple[int, int]] = deque(maxlen=RECENT)
        """How each recent line began, and how long one like it can be. That is 0 if it was new."""
        self._longest_repeat = 0

    def message(self, message: str | bytes) -> bool:
        """Take a whole message, and say whether it is progress."""
        text = message if isinstance(message, str) else str(message, "utf-8", "backslashreplace")
        meaning = meaning_of(parse_event(text.removeprefix("data:")))
        # An error here is the program's own business, and may be news like any other line.
        if meaning is None or meaning.failed:
            return self._recent.add(text)
        counts = {
            name: count
            for name, count in meaning.counts.items()
            if isinstance(count, int) and count
        }
        if meaning.content is Content.NONE and (counts or meaning.ended):
            return self._recent.add(repr((counts, meaning.ended)))
        if meaning.content is Content.BLANKS:
            return self._recent.add("blanks")
        self._recent.add("")  # Each takes a place, so that only the last few bear on what follows.
        return meaning.content is Content.REAL

    def feed(self, data: bytes) -> bool:
        """Take the next bytes, and say whether any of them is progress, however they are split.

        Each line is a message. Dots, words and binary data may come for long with no line break,
        so a line is also progress as it grows, unless it looks like a line that has been repeating.
        """
        first, *lines = data.translate(_AS_LINES).split(b"\n")
        progress = self._extend_line(first)
        if not lines:
            return progress
        rest = lines.pop()
        progress |= self._end_line()
        lines = list(filter(bytes.strip, lines))
        for line in lines[:-_REMEMBERED]:
            if progress:  # The answer is known, and these lines will be forgotten.
                break
            progress = self._extend_line(line) | self._end_line()
        for line in lines[-_REMEMBERED:]:
            progress |= self._extend_line(line) | self._end_line()
        return self._extend_line(rest) or progress

    def skim(self, data: bytes) -> bool:
        """Like `feed`, but of a flood only the last lines are read, so that it is not slowed."""
        if len(data) > _FLOOD and (start := data.find(b"\n", -_SAMPLE) + 1):
            self._line.clear()
            self._length, data = 0, data[start:]
        return self.feed(data)

    def _extend_line(self, data: bytes) -> bool:
        if not self._line:
            if not (data := data.lstrip()):
                return False
            opening = _HEX_AS_ZERO[data[0]]
            alike = (length for began, length in self._shapes if began == opening)
            self._longest_repeat = max(alike, default=0)
        start, shown = self._length, len(data.rstrip())
        self._length += len(data)
        self._line += data[: _LONGEST_LINE - len(self._line)]
        return shown > 0 and start + shown > self._longest_repeat

    def _end_line(self) -> bool:
        if not self._line:
            return False
        line, length = bytes(self._line), self._length
        self._line.clear()
        self._length = 0
        is_new = self.message(line) or length > _LONGEST_LINE
        self._shapes.append((_HEX_AS_ZERO[line[0]], 0 if is_new else length + _SLACK))
        return is_new
